"""What each box of the page shows now: its health, and the change in the metrics over the last few seconds.

The router takes the differences itself, because a browser's next call may reach another router.
Nothing is measured unless someone is looking.
"""

import asyncio
import time
from collections import defaultdict, deque
from typing import Any, TypeAlias

from prometheus_client import REGISTRY

from ensemble_runtime.graph.nodes import ModelNode
from ensemble_runtime.requests.admission import OUTCOMES
from ensemble_runtime.server.http.page.health import Health, along_graph, worst
from ensemble_runtime.server.http.page.window import Reading, Series, Window
from ensemble_runtime.server.metadata.outline import Box
from ensemble_runtime.server.metadata.scrape import scrape
from ensemble_runtime.server.pod import Pod

_FRESH_SECONDS = 0.5
_WINDOW_SECONDS = 10.0
_OF_MODELS = ("ensemble_batch_rows_sum", "ensemble_batch_rows_count", "ensemble_busy_seconds_total")

Figures: TypeAlias = dict[str, Any]  # `health`, and what graph.js shows


class Live:
    def __init__(self, pod: Pod, boxes: list[Box]) -> None:
        self._pod = pod
        self._boxes = boxes
        self._has_graph = pod.config.service in pod.names
        self._history: deque[Reading] = deque()
        self._turn = asyncio.Lock()

    async def now(self) -> dict[str, Any]:
        """The service's `health` and its `causes`, and the figures of all `boxes`."""
        window = await self._window()
        boxes = self._boxes
        figures = [self._figures(box, window) for box in boxes]
        resting = self._resting()
        own = {
            at: self._health(box, figures[at], window)
            for at, box in enumerate(boxes)
            if box.model not in resting
        }
        along = along_graph(boxes, own, self._has_graph)
        for at, box in enumerate(boxes):
            # A model that is well is not blamed for the step before it.
            health = along[at] if box.kind in ("combine", "response") else own.get(at, Health("ok"))
            figures[at]["health"] = resting.get(box.model or "", health.state)
            for member, share in _disagreement(box, boxes, window).items():
                figures[member]["differs"] = share
        service = along[-1]
        if not self._pod.started.is_set():
            service = worst(Health("loading"), *[h for h in own.values() if h.state == "loading"])
        state = "stopping" if self._pod.admission.draining else service.state
        causes = [*service.causes, *(f"{model} is {word}" for model, word in resting.items())]
        return {"health": state, "causes": causes, "boxes": figures}

    def _resting(self) -> dict[str, str]:
        """The models that have no replica, and yet are well."""
        return {
            model: "asleep" if sleep.is_asleep else "waking"
            for link, sleep in zip(self._pod.config.links, self._pod.sleeps, strict=False)
            for model in link.models
            if sleep.is_asleep or sleep.is_waking
        }

    async def _window(self) -> Window:
        history = self._history
        async with self._turn:  # however many look, the replicas are asked twice a second at most
            if not history or time.monotonic() - history[-1][0] >= _FRESH_SECONDS:
                history.append(await self._read())
            while history[-1][0] - history[0][0] > _WINDOW_SECONDS:
                history.popleft()
        return Window(history)

    async def _read(self) -> Reading:
        addresses = [replica.address for pool in self._pod.pools for replica in pool.active]
        found = await scrape(addresses, _OF_MODELS) | {"router": list(REGISTRY.collect())}
        processes: defaultdict[str, dict[Series, float]] = defaultdict(dict)
        for address, families in found.items():
            for sample in (s for family in families for s in family.samples if "le" not in s.labels):
                labels = dict(sample.labels)
                process = f"{address}/{labels.pop('worker', '')}"
                processes[process][sample.name, frozenset(labels.items())] = sample.value
        return time.monotonic(), processes

    def _figures(self, box: Box, window: Window) -> Figures:
        if box.kind in ("request", "response"):
            names = [self._pod.config.service] if self._has_graph else self._pod.names
            return _of_request(names, window) if box.kind == "request" else _of_response(names, window)
        if box.kind == "combine":
            members = dict.fromkeys(self._boxes[member].name for member in box.members)
            absent = [m for m in members if window.rate("absent_members_total", step=box.name, member=m)]
            return {"absent": absent}
        figures = {
            "seconds": window.mean("step_duration_seconds", step=box.name),
            "requests": window.rate("step_duration_seconds_count", step=box.name),
            "failures": window.failures("step_failures_total", step=box.name),
            "share": window.ratio("matched_rows_total", "tested_rows_total", step=box.name),
        }
        if box.model is None:
            return figures
        replicas, wanted = (0, 0) if self._resting().get(box.model) == "asleep" else self._replicas(box.model)
        busy = window.rate("busy_seconds_total", model=box.model)
        return figures | {
            "rows": window.rate("batch_rows_sum", model=box.model),
            "batch": window.mean("batch_rows", model=box.model),
            "mostRows": self._most_rows(box.model),
            "busy": min(1.0, busy / replicas) if replicas else None,
            "replicas": replicas,
            "wanted": wanted,
        }

    def _most_rows(self, model: str) -> int | None:
        nodes = (node for endpoint in self._pod.endpoints.values() for node in endpoint.plan.nodes)
        queues = (node.model for node in nodes if isinstance(node, ModelNode))
        return next((queue.max_rows for queue in queues if queue.name == model), None)

    def _replicas(self, model: str) -> tuple[int, int]:
        """How many can answer now, and how many there should be. One that is leaving counts as neither."""
        for link, pool in zip(self._pod.config.links, self._pod.pools, strict=False):
            if model in link.models:
                leaving = len(pool.replicas) - len(pool.active)
                healthy = sum(replica.is_healthy(model) for replica in pool.active)
                return healthy, max(1, len(pool.active), pool.addresses - leaving)
        return int(model in self._pod.loaded_models), 1

    def _health(self, box: Box, figures: Figures, window: Window) -> Health:
        """Its own, whatever the state of the steps that it reads."""
        name = box.name
        if box.kind == "model":
            replicas, wanted = figures["replicas"], figures["wanted"]
            if box.model not in self._pod.loaded_models:
                return Health("loading", (f"{name} is loading",))
            if not replicas:
                return Health("down", (f"{name} has no replica that answers",))
            if replicas < wanted:
                return Health("degraded", (f"{name} has {replicas} of {wanted} replicas",))
        if box.kind == "remote":
            if name not in self._pod.reached_remotes:
                return Health("loading", (f"{name} has not been reached yet",))
            unanswered = window.rate("step_failures_total", step=name, outcome="unavailable")
            if 0 < figures["requests"] <= unanswered:
                return Health("down", (f"{name} does not answer",))
        if figures.get("failures"):
            failing = "requests" if box.kind == "response" else f"calls to {name}"
            return Health("degraded", (f"some {failing} fail",))
        if figures.get("absent"):
            return Health("degraded", (f"{name} has answered without {', '.join(figures['absent'])}",))
        return Health("ok")


def _of_request(names: list[str], window: Window) -> Figures:
    rates = [window.rate("requests_total", model=name, outcome=o) for name in names for o in OUTCOMES]
    return {"requests": sum(rates)}


def _of_response(names: list[str], window: Window) -> Figures:
    def rate(metric: str, **labels: str) -> float:
        return sum(window.rate(metric, model=name, **labels) for name in names)

    timed = rate("request_duration_seconds_count")
    return {
        "answers": rate("requests_total", outcome="ok"),
        "failures": sum(window.failures("requests_total", model=name) for name in names),
        "seconds": rate("request_duration_seconds_sum") / timed if timed else None,
    }


def _disagreement(box: Box, boxes: list[Box], window: Window) -> dict[int, float]:
    """By position, how often each member's top class is not that of this combine step."""
    shares = {
        at: window.ratio(
            "disagreeing_rows_total", "compared_rows_total", step=box.name, member=boxes[at].name
        )
        for at in box.members
    }
    return {at: share for at, share in shares.items() if share is not None}
