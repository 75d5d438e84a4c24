"""What a server looks like from outside while a scenario runs: its memory, and how soon it answers."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import httpx
import psutil

from tests.serving import Served

MIB = 2**20


def processes(served: Served) -> list[psutil.Process]:
    """Those that serve: the members under --split, and else the one."""
    top = psutil.Process(served.process.pid)
    return top.children() if served.replicas else [top]


def resident_mib(served: Served) -> float:
    return sum(process.memory_info().rss for process in processes(served)) / MIB


@dataclass
class Vitals:
    mib: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)  # of each probe and scrape
    failures: list[object] = field(default_factory=list)


@contextlib.contextmanager
def watching(served: Served, every: float = 0.1) -> Iterator[Vitals]:
    vitals, stop = Vitals(), threading.Event()

    def watch() -> None:
        # A new connection each time, as the kubelet makes.
        with httpx.Client(timeout=60, trust_env=False, verify=False, headers={"Connection": "close"}) as http:
            while not stop.wait(every) or not vitals.mib:
                for path in ("/v2/health/live", "/v2/health/ready", "/metrics"):
                    started = time.perf_counter()
                    try:
                        http.get(served.url + path).raise_for_status()
                    except httpx.HTTPError as error:
                        vitals.failures.append(error)
                    vitals.seconds.append(time.perf_counter() - started)
                vitals.mib.append(resident_mib(served))

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield vitals
    finally:
        stop.set()
        thread.join()
    assert not vitals.failures
