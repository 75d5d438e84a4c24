"""Follows the split that the operator gives a serving router.

It swaps the router's endpoints for the length of a step. Without a split, a request runs none of this code.
"""

import asyncio
import logging
from pathlib import Path

from pydantic import ValidationError

from ensemble_runtime.canary.candidate import Candidate
from ensemble_runtime.canary.endpoint import SplitEndpoint
from ensemble_runtime.canary.shadow import Shadow
from ensemble_runtime.canary.step import CanaryStep
from ensemble_runtime.graph.nodes import ModelNode
from ensemble_runtime.observability import metrics
from ensemble_runtime.requests.endpoint import Endpoint
from ensemble_runtime.requests.keys import Keys
from ensemble_runtime.spec.placement import PodConfig
from ensemble_runtime.spec.split import SPLIT_FILE, Split

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


class Splitter:
    def __init__(self, config: PodConfig, endpoints: dict[str, Endpoint], keys: Keys, timeout: float) -> None:
        self.step: CanaryStep | None = None
        self._config = config
        self._endpoints = endpoints
        self._keys = keys
        self._timeout = timeout
        self._text = b""
        self._split: Split | None = None

    async def run(self, folder: Path) -> None:
        file = folder / SPLIT_FILE
        candidate: Candidate | None = None
        async with asyncio.TaskGroup() as group:
            while True:
                split = self._read(file)
                target = split and (split.revision, split.addresses)
                if candidate and target != (candidate.revision, candidate.addresses):
                    candidate.is_wanted = False
                    candidate = None
                if split is None:
                    await asyncio.sleep(_POLL_SECONDS)
                    continue
                if candidate is None:  # otherwise its links stay open from one step to the next
                    candidate = Candidate(self._config.service, split, self._keys)
                    group.create_task(candidate.run())
                await self._follow(CanaryStep(self._config.service, split, candidate), file)

    async def _follow(self, step: CanaryStep, file: Path) -> None:
        """Until the split changes."""
        split, shadow = step.split, Shadow(step)
        log.info(
            "canary step %s: revision %s answers %g%% of the requests, and gets copies of %g%%",
            *(split.step, split.revision, split.weight, split.shadow),
        )
        metrics.CANARY_PERCENT.labels("weight").set(split.weight)
        metrics.CANARY_PERCENT.labels("shadow").set(split.shadow)
        self.step = step
        watching: asyncio.Task[None] | None = None
        try:
            while self._read(file) == split:
                # The pod makes new endpoints whenever one of its models appears.
                if self._swap_in(step, shadow) and split.shadow:
                    if watching:
                        watching.cancel()
                    nodes = [node for endpoint in self._endpoints.values() for node in endpoint.plan.nodes]
                    models = [node.model for node in nodes if isinstance(node, ModelNode)]
                    watching = asyncio.create_task(shadow.watch(models))
                step.review(self._endpoints)
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            step.is_over = True
            self.step = None
            if watching:
                watching.cancel()
            metrics.CANARY_PERCENT.clear()
            for name, endpoint in self._endpoints.items():
                if isinstance(endpoint, SplitEndpoint):
                    self._endpoints[name] = endpoint.plain
        log.info("canary step %s has ended", split.step)

    def _swap_in(self, step: CanaryStep, shadow: Shadow) -> bool:
        """Returns whether any endpoint was a plain one."""
        plain = {name: own for name, own in self._endpoints.items() if not isinstance(own, SplitEndpoint)}
        for name, endpoint in plain.items():
            self._endpoints[name] = SplitEndpoint(
                endpoint, self._config.revision, self._timeout, step, shadow
            )
        return bool(plain)

    def _read(self, file: Path) -> Split | None:
        try:
            text = file.read_bytes().strip()
        except OSError:
            text = b""
        if text != self._text:
            self._text = text
            self._split = self._parse(text) if text else None
        return self._split

    def _parse(self, text: bytes) -> Split | None:
        try:
            split = Split.model_validate_json(text)
        except ValidationError as error:
            log.warning("the canary's split cannot be read, so this revision serves alone: %s", error)
            return None
        return None if split.revision == self._config.revision else split
