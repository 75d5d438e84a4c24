"""The run's settings and workload, as a peer's server processes see them."""

import gc
import json
import os

from benchmarks.harness import workloads

CONFIG = json.loads(os.environ["BENCH_CONFIG"])
WORK = workloads.get(CONFIG["workload"], CONFIG.get("bucket", 0))

gc.freeze()  # spare every peer full collections over torch's objects
