"""What each box of the page shows now: the change in the metrics over the last few seconds.

The router takes the differences itself, because a browser's next call may reach another router.
Nothing is measured unless someone is looking.
"""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, TypeAlias

from prometheus_client import REGISTRY

from ensemble_runtime.graph.nodes import AbsentNode
from ensemble_runtime.requests.admission import OUTCOMES
from ensemble_runtime.server.metadata.outline import Box
from ensemble_runtime.server.metadata.scrape import scrape
from ensemble_runtime.server.pod import Pod
from ensemble_runtime.spec.wiring import source_of

_FRESH_SECONDS, _WINDOW_SECONDS = 0.5, 10.0
_OF_MODELS = ("ensemble_batch_rows_sum", "ensemble_batch_rows_count", "ensemble_busy_seconds_total")
_FAILURES = ("model", "overloaded", "unavailable", "deadline")  # an invalid request is its sender's fault
_HERE = ""

Series: TypeAlias = tuple[str, frozenset[tuple[str, str]]]  # a sample's name and labels
Reading: TypeAlias = tuple[float, dict[str, dict[Series, float]]]  # when, and the samples by address
Figures: TypeAlias = dict[str, Any]  # `health` (ok, degraded or down), and what graph.js lists


class Live:
    def __init__(self, pod: Pod, boxes: list[Box]) -> None:
        self._pod = pod
        self._boxes = boxes
        self._history: deque[Reading] = deque()
        self._turn = asyncio.Lock()

    async def figures(self) -> list[Figures]:
        history, service = self._history, self._pod.config.service
        async with self._turn:  # however many look, the replicas are asked twice a second at most
            if not history or time.monotonic() - history[-1][0] >= _FRESH_SECONDS:
                history.append(await self._read())
            while history[-1][0] - history[0][0] > _WINDOW_SECONDS:
                history.popleft()
        window, endpoint = Window(history), self._pod.endpoints.get(service)
        nodes = endpoint.plan.nodes if endpoint else ()
        planned = {node.name for node in nodes if not isinstance(node, AbsentNode)}
        names = [service] if service in self._pod.names else self._pod.names
        request, response = _ends(names, window, up=self._pod.endpoints.keys() >= set(names))
        steps = [
            (_combine if box.kind == "combine" else _call)(box, window, box.name in planned)
            for box in self._boxes[1:-1]
        ]
        return [request, *steps, response]

    async def _read(self) -> Reading:
        addresses = [replica.address for pool in self._pod.pools for replica in pool.active]
        found = await scrape(addresses, _OF_MODELS) | {_HERE: list(REGISTRY.collect())}
        return time.monotonic(), {
            address: {
                (sample.name, frozenset(sample.labels.items())): sample.value
                for family in families
                for sample in family.samples
                if "le" not in sample.labels
            }
            for address, families in found.items()
        }


class Window:
    """Some readings, as rates. Each process counts from the first to the last time that it answered."""

    def __init__(self, readings: Sequence[Reading]) -> None:
        self._newest = readings[-1][1][_HERE]
        self._rates: defaultdict[Series, float] = defaultdict(float)
        for address in {address for _, found in readings for address in found}:
            answers = [(at, found[address]) for at, found in readings if address in found]
            (start, before), (end, after) = answers[0], answers[-1]
            for series, value in after.items() if end > start else ():
                grown = value - before.get(series, 0.0)
                self._rates[series] += (grown if grown >= 0 else value) / (end - start)  # or it restarted

    def now(self, name: str, **labels: str) -> float:
        return self._newest.get(_series(name, labels), 0.0)

    def rate(self, name: str, **labels: str) -> float:
        return self._rates.get(_series(name, labels), 0.0)

    def ratio(self, part: str, whole: str, **labels: str) -> float | None:
        return self.rate(part, **labels) / total if (total := self.rate(whole, **labels)) else None

    def mean(self, histogram: str, **labels: str) -> float | None:
        return self.ratio(f"{histogram}_sum", f"{histogram}_count", **labels)

    def failures(self, name: str, **labels: str) -> float:
        return sum(self.rate(name, outcome=outcome, **labels) for outcome in _FAILURES)


def _series(name: str, labels: dict[str, str]) -> Series:
    return f"ensemble_{name}", frozenset(labels.items())


def _health(up: bool, trouble: float) -> str:
    return "down" if not up else "degraded" if trouble else "ok"


def _ends(names: list[str], window: Window, up: bool) -> tuple[Figures, Figures]:
    """`names` is the ensemble's, or where there is none, those of all the models."""

    def rate(metric: str, **labels: str) -> float:
        return sum(window.rate(metric, model=name, **labels) for name in names)

    failures = sum(window.failures("requests_total", model=name) for name in names)
    timed = rate("request_duration_seconds_count")
    request = {
        "health": _health(up, rate("requests_total", outcome="overloaded")),
        "requests": sum(rate("requests_total", outcome=outcome) for outcome in OUTCOMES),
    }
    return request, {
        "health": _health(up, failures),
        "answers": rate("requests_total", outcome="ok"),
        "failures": failures,
        "seconds": rate("request_duration_seconds_sum") / timed if timed else None,
    }


def _call(box: Box, window: Window, planned: bool) -> Figures:
    failures = window.failures("step_failures_total", step=box.name)
    seconds = window.mean("step_duration_seconds", step=box.name)
    if box.model is None:
        requests = window.rate("step_duration_seconds_count", step=box.name)
        return {"health": _health(planned, failures), "requests": requests, "seconds": seconds}
    replicas = window.now("replicas", model=box.model)
    return {
        "health": _health(replicas > 0, failures),
        "rows": window.rate("batch_rows_sum", model=box.model),
        "seconds": seconds,
        "batch": window.mean("batch_rows", model=box.model),
        "busy": window.rate("busy_seconds_total", model=box.model) / replicas if replicas else None,
        "replicas": replicas,
    }


def _combine(box: Box, window: Window, planned: bool) -> Figures:
    names = list(dict.fromkeys(source_of(reference).step for reference in box.references))
    absent = {name: window.rate("absent_members_total", step=box.name, member=name) for name in names}
    members = [
        {
            "name": name,
            "absent": absent[name],
            "differs": window.ratio(
                "disagreeing_rows_total", "compared_rows_total", step=box.name, member=name
            ),
        }
        for name in names
    ]
    return {"health": _health(planned, sum(absent.values())), "members": members}
