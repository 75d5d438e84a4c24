"""The benchmarks. README.md says how to run them."""

import os

# Before any benchmark imports a framework. The peers' processes run this too, and they cannot import
# `ensemble_runtime.telemetry`.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
