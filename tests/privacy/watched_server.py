"""Runs inside the closed network: serves a manifest, calls its models, and records each attempt to leave.

Usage: python -m tests.privacy.watched_server FOLDER. It reads service.json and requests.json there, and
writes attempts.json: what was attempted at the start, in the request to each model, and at the stop.
"""

import json
import sys
from pathlib import Path

from ensemble_runtime import Client
from tests.privacy.closed_network import Attempts
from tests.serving import serve


def main(folder):
    attempts = Attempts()
    with serve(folder / "service.json") as served, Client(served.url) as client:
        seen = {"start": attempts.take()}
        for model, inputs in json.loads((folder / "requests.json").read_text()).items():
            client.infer(model, inputs)
            seen[model] = attempts.take()
    seen["stop"] = attempts.take()
    ours = f"tcp 127.0.0.1 {served.url.rpartition(':')[2]}"
    outside = {phase: sorted(found - {ours}) for phase, found in seen.items()}
    (folder / "attempts.json").write_text(json.dumps(outside))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
