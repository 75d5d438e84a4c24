"""MLServer: its own XGBoost runtime on the same file, with adaptive batching."""

import json
from pathlib import Path

from benchmarks.harness import wire
from benchmarks.harness.workloads import Workload
from benchmarks.sides import ONE_THREAD, STATE, Config, Launch, Tuned, venv

# With no workers, the model runs in the server's own process.
TUNED: Tuned = {("trees", "single"): {"batch": 64, "delay_ms": 5, "workers": 0}}


def endpoint(config: Config, binary: bool) -> tuple[str, wire.Codec]:
    return "/v2/models/bench/infer", wire.Oip()


def launch(config: Config, work: Workload, scratch: Path) -> Launch:
    (file,) = work.exported(STATE / "models")
    server = {
        "host": "127.0.0.1",
        "http_port": config["port"],
        "grpc_port": config["port"] + 1,
        "parallel_workers": config["workers"],
        "metrics_port": config["port"] + 2,
    }
    if not config.get("observed"):
        server |= {"metrics_endpoint": None, "debug": False}  # the second turns the access log off
    model = {
        "name": "bench",
        "implementation": "mlserver_xgboost.XGBoostModel",
        "parameters": {"uri": str(file)},
        "max_batch_size": config["batch"],
        "max_batch_time": config["delay_ms"] / 1000,
    }
    (scratch / "settings.json").write_text(json.dumps(server))
    (scratch / "model-settings.json").write_text(json.dumps(model))
    return [f"{venv('mlserver')}/bin/mlserver", "start", scratch], ONE_THREAD
