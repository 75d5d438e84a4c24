"""The router's memory after load, and how long after the last of its models it becomes ready."""

import time
from contextlib import suppress

import psutil

from benchmarks.harness import table
from benchmarks.harness.server import Sample, Server, request
from benchmarks.sides import Config


def measure(overrides: Config, seconds: int) -> Sample:
    server = Server(table.SPLIT, overrides)
    try:
        ready: dict[int, float] = {}  # by port
        while server.port not in ready:
            server.keep_waiting(0.02)
            ports = _listeners(server).keys() - ready.keys() - {server.port + 1}  # that one is gRPC
            for port in sorted(ports, key=lambda port: port == server.port):
                if request(port, "/v2/health/ready")[0] == 200:
                    ready[port] = time.monotonic()
        lag = ready.pop(server.port) - max(ready.values())
        server.measure(64, False, seconds)
        return {"ready_s": lag, "rss_mb": _listeners(server)[server.port].memory_info().rss / 1e6}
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


def _listeners(server: Server) -> dict[int, psutil.Process]:
    """By port. A child comes after its parent, which may hold a socket only to hand it down."""
    found = {}
    for process in server.processes():
        with suppress(psutil.Error):
            found.update(
                {c.laddr.port: process for c in process.net_connections("tcp") if c.status == "LISTEN"}
            )
    return found
