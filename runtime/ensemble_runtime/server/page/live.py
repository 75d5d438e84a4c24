"""What each box of the page shows now: the change in the metrics over the last few seconds.

The router takes the differences itself, because a browser's next call may reach another router.
Nothing is measured unless someone is looking.
"""

import asyncio
import time
from collections import defaultdict, deque
from typing import Any, TypeAlias

from prometheus_client import REGISTRY

from ensemble_runtime.graph.nodes import AbsentNode
from ensemble_runtime.server.outline import Box
from ensemble_runtime.server.pod import Pod
from ensemble_runtime.server.scrape import scrape
from ensemble_runtime.spec.wiring import source_of

_FRESH_SECONDS, _WINDOW_SECONDS = 0.5, 10.0
_OF_MODELS = ("ensemble_batch_rows_sum", "ensemble_batch_rows_count", "ensemble_busy_seconds_total")
_FAILURES = ("model", "overloaded", "unavailable", "deadline")

Series: TypeAlias = tuple[str, ...]  # a sample's name, then the values of its labels in the order of theirs
Reading: TypeAlias = dict[str, dict[Series, float]]  # by replica's address; "" is this process


class Live:
    def __init__(self, pod: Pod, boxes: list[Box]) -> None:
        self._pod, self._boxes = pod, boxes
        self._history: deque[tuple[float, Reading]] = deque()
        self._turn = asyncio.Lock()

    async def figures(self) -> list[dict[str, Any]]:
        """For each box: `health` (ok, degraded or down), and its figures. Rates are a second."""
        history = self._history
        async with self._turn:  # however many look, the replicas are asked twice a second at most
            if not history or time.monotonic() - history[-1][0] >= _FRESH_SECONDS:
                reading = await self._read()
                history.append((time.monotonic(), reading))
            while history[-1][0] - history[0][0] > _WINDOW_SECONDS:
                history.popleft()
        rates = rates_of(list(history))
        return [self._box(box, rates) for box in self._boxes]

    async def _read(self) -> Reading:
        addresses = [replica.address for pool in self._pod.pools for replica in pool.active]
        found = await scrape(addresses, _OF_MODELS) | {"": list(REGISTRY.collect())}
        return {
            address: {
                (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
                for family in families
                for sample in family.samples
                if "le" not in sample.labels
            }
            for address, families in found.items()
        }

    def _box(self, box: Box, rates: dict[Series, float]) -> dict[str, Any]:
        def rate(name: str, *labels: str) -> float:
            return rates.get((f"ensemble_{name}", *labels), 0.0)

        def mean(name: str, label: str) -> float | None:
            count = rate(f"{name}_count", label)
            return rate(f"{name}_sum", label) / count if count else None

        service = self._pod.config.service
        if box.kind in ("request", "response"):
            failures = sum(rate("requests_total", service, outcome) for outcome in _FAILURES)
            health = "down" if service not in self._pod.endpoints else "degraded" if failures else "ok"
            if box.kind == "request":
                requests = sum(
                    v for key, v in rates.items() if key[:2] == ("ensemble_requests_total", service)
                )
                return {"health": health, "requests": requests}
            answers, seconds = (
                rate("requests_total", service, "ok"),
                mean("request_duration_seconds", service),
            )
            return {"health": health, "answers": answers, "failures": failures, "seconds": seconds}

        figures: dict[str, Any] = {"health": "ok" if self._is_planned(box) else "down"}
        if box.kind == "combine":
            figures["members"] = []
            for member in dict.fromkeys(source_of(reference).step for reference in box.references):
                compared = rate("compared_rows_total", member, box.name)
                differs = rate("disagreeing_rows_total", member, box.name) / compared if compared else None
                absent = rate("absent_members_total", member, box.name)
                figures["members"].append({"name": member, "differs": differs, "absent": absent})
                if absent and figures["health"] == "ok":
                    figures["health"] = "degraded"
            return figures
        figures["seconds"] = mean("step_duration_seconds", box.name)
        if box.model is None:
            return figures | {"calls": rate("step_duration_seconds_count", box.name)}
        replicas = REGISTRY.get_sample_value("ensemble_replicas", {"model": box.model}) or 0
        return figures | {
            "health": "ok" if replicas else "down",
            "rows": rate("batch_rows_sum", box.model),
            "batch": mean("batch_rows", box.model),
            "replicas": replicas,
            "busy": rate("busy_seconds_total", box.model) / replicas if replicas else None,
        }

    def _is_planned(self, box: Box) -> bool:
        endpoint = self._pod.endpoints.get(self._pod.config.service)
        nodes = endpoint.graph.plan.nodes if endpoint else ()
        return any(node.name == box.name and not isinstance(node, AbsentNode) for node in nodes)


def rates_of(history: list[tuple[float, Reading]]) -> dict[Series, float]:
    """Growth a second, summed over the processes, each between the first and last time that it answered."""
    first: dict[str, tuple[float, dict[Series, float]]] = {}
    last: dict[str, tuple[float, dict[Series, float]]] = {}
    for at, reading in history:
        for address, values in reading.items():
            first.setdefault(address, (at, values))
            last[address] = at, values
    rates: defaultdict[Series, float] = defaultdict(float)
    for address, (end, after) in last.items():
        start, before = first[address]
        for series, value in after.items() if end > start else ():
            earlier = before.get(series, 0.0)
            rates[series] += (value - earlier if value >= earlier else value) / (
                end - start
            )  # or it restarted
    return rates
