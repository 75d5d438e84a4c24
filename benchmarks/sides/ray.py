"""Ray Serve, with a deployment for each model. The load goes to the ingress replica's own port."""

from pathlib import Path

from benchmarks.harness import wire
from benchmarks.harness.workloads import Workload
from benchmarks.sides import ONE_THREAD, Config, Launch, Tuned, venv

TUNED: Tuned = {("tabular", "composed"): {"batch": 64, "delay_ms": 5}}


def endpoint(config: Config, binary: bool) -> tuple[str, wire.Codec]:
    return "/", wire.Json()


def launch(config: Config, work: Workload, scratch: Path) -> Launch:
    # Without this file in HOME, Ray queries cloud metadata addresses even with usage statistics off.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    return [venv("ray") / "bin/python", "-m", "benchmarks.sides.ray_app"], {
        **ONE_THREAD,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes loopback the node's address
        "RAY_SERVE_DEFAULT_HTTP_HOST": "127.0.0.1",
        "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
        "RAY_SERVE_ENABLE_DIRECT_INGRESS": "1",
        "RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT": str(config["port"]),
        "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
        "RAY_TMPDIR": str(scratch),
    }
