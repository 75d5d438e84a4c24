"""mosec: a Rust front end, and one batched Python worker that runs all the members."""

from pathlib import Path

from benchmarks.harness import wire
from benchmarks.harness.workloads import Workload
from benchmarks.sides import ONE_THREAD, Config, Launch, Tuned, venv

TUNED: Tuned = {("tabular", "single"): {"batch": 32, "delay_ms": 1, "workers": 1}}


def endpoint(config: Config, binary: bool) -> tuple[str, wire.Codec]:
    return "/predict", wire.Json()


def launch(config: Config, work: Workload, scratch: Path) -> Launch:
    return [
        *(f"{venv('mosec')}/bin/python", "-m", "benchmarks.sides.mosec_app"),
        *("--address", "127.0.0.1", "--port", str(config["port"]), "--path", f"{scratch}/sockets"),
        *("--log-level", "error", "--timeout", "30000"),
    ], ONE_THREAD
