"""BentoML, with a service for each model. Its batcher picks its own delay."""

from pathlib import Path

from benchmarks.harness import wire
from benchmarks.harness.workloads import Workload
from benchmarks.sides import ONE_THREAD, Config, Launch, Tuned, venv

TUNED: Tuned = {("tabular", "composed"): {"batch": 16, "workers": 1}}


def endpoint(config: Config, binary: bool) -> tuple[str, wire.Codec]:
    return "/predict", wire.Json()


def launch(config: Config, work: Workload, scratch: Path) -> Launch:
    command = [f"{venv('bentoml')}/bin/bentoml", "serve", "benchmarks.sides.bentoml_app:Ensemble"]
    command += ["--host", "127.0.0.1", "--port", str(config["port"])]
    return command, {**ONE_THREAD, "BENTOML_DO_NOT_TRACK": "True", "BENTOML_HOME": str(scratch / "home")}
