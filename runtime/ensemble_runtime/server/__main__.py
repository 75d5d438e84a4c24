"""`python -m ensemble_runtime.server FILE` serves the pod that the file describes."""

import sys
from pathlib import Path

from ensemble_runtime.server.main import leave, main
from ensemble_runtime.spec.placement import PodConfig

if __name__ == "__main__":
    leave(main(PodConfig.model_validate_json(Path(sys.argv[1]).read_bytes())))
