"""The router's memory after load, and how long after the last of its models it becomes ready."""

import time

from benchmarks.harness import calls, table
from benchmarks.harness.load import Load, Sample
from benchmarks.harness.server import Server
from benchmarks.sides import Config


def measure(overrides: Config, seconds: int) -> Sample:
    server = Server(table.SPLIT, overrides)
    try:
        ready: dict[int, float] = {}  # by port
        while server.port not in ready:
            server.keep_waiting(0.02)
            ports = server.listeners().keys() - ready.keys() - {server.port + 1}  # that one is gRPC
            for port in sorted(ports, key=lambda port: port == server.port):
                if calls.get(port, "/v2/health/ready").status == 200:
                    ready[port] = time.monotonic()
        lag = ready.pop(server.port) - max(ready.values())
        server.measure(Load(), seconds)
        return {"ready_s": lag, "rss_mb": server.listeners()[server.port].memory_info().rss / 1e6}
    finally:
        server.stop()


def lines(samples: list[Sample]) -> str:
    """The worst of the starts counts."""
    rows = []
    for name, key, limit, unit in (
        ("router-memory", "rss_mb", table.ROUTER_MB, "MB"),
        ("router-ready", "ready_s", table.ROUTER_READY_SECONDS, "s"),
    ):
        worst = max(sample[key] for sample in samples)
        verdict = "met" if worst < limit else "MISS"
        rows.append(f"| {name} | {worst:.3g} {unit} | - | - | - | under {limit} {unit} | {verdict} |")
    return "\n".join(rows)
