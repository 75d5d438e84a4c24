"""Checks a cascade on live traffic: a sample of its rows also goes through the stages that they skipped.

Every row is as likely to be sampled, and one that reached the fullest stage counts as agreeing. So the result
is the share of all rows whose answer differs, which is what `ensemblectl fit` bounds. For the same reason
rows are shed only as they arrive, whichever stage answered them. `audit_plan.py` says what a row needs.
"""

import asyncio
import time
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ensemble_runtime import limits
from ensemble_runtime.batching import rows
from ensemble_runtime.batching.batcher import Batcher
from ensemble_runtime.batching.waking import WakingBatcher
from ensemble_runtime.errors import InvalidError, ServingError
from ensemble_runtime.graph import steps
from ensemble_runtime.graph.audit_plan import AuditPlan
from ensemble_runtime.graph.nodes import CombineNode, ModelNode, Partial, Result
from ensemble_runtime.observability import metrics
from ensemble_runtime.servable import BACKGROUND, Call
from ensemble_runtime.spec.step import Audit
from ensemble_runtime.tensors import Array, Tensors

_OUTCOMES = ("agreed", "disagreed", "shed", "failed")
_TURN_SECONDS = 0.5
_BUSY_SHARE = 0.7  # above this load, any more work would delay the callers
_POLL_SECONDS = 0.01
_CALL_SECONDS = 60
# A pass cannot be interrupted, so a caller may have to wait for one. Batches are sized to take this long.
_PASS_SECONDS = 0.005


@dataclass(slots=True)
class _Sample:
    """One row. Its tensors are stacked, as those of a group of one."""

    answer: Array
    results: dict[str, Tensors]
    given: Collection[str]
    size: int
    has_failed: bool = False


class Auditor:
    def __init__(self, step: str, audit: Audit, plan: AuditPlan, models: Sequence[Batcher]) -> None:
        """`models` are all those of the graph."""
        self.plan = plan
        self._share = audit.share
        self._models = models
        self._random = np.random.default_rng()
        self._samples: deque[_Sample] = deque()
        self._bytes = 0
        self._batch_rows = 1
        self._max_rows = min(node.model.max_rows for node in plan.models) if plan.models else 1
        self._task: asyncio.Task[None] | None = None
        self._counts = {outcome: metrics.AUDITED.labels(step, outcome) for outcome in _OUTCOMES}
        metrics.AUDIT_BOUND.labels(step).set(audit.max_disagreement)

    def sample(self, results: Mapping[str, Result], outputs: Tensors, given: Collection[str]) -> None:
        """Keep some rows of a group that the cascade has just answered with these `outputs`."""
        answers = outputs[self.plan.output]
        rows_each = answers.shape[self.plan.axis + 1]
        total = len(answers) * rows_each
        wanted = self._random.binomial(total, self._share)
        if not wanted:
            return
        for place in self._random.choice(total, min(wanted, limits.AUDITED_ROWS), replace=False).tolist():
            if len(self._samples) >= limits.AUDITED_ROWS or self._bytes >= limits.AUDITED_BYTES:
                break
            wanted -= 1
            request, row = divmod(place, rows_each)
            try:
                known = self._results_of_row(results, request, row, rows_each)
            except InvalidError:  # the later stages could not have answered this request
                self._counts["failed"].inc()
                continue
            size = sum(size_of(array) for tensors in known.values() for array in tensors.values())
            self._samples.append(_Sample(_row_of(answers, request, row, self.plan.axis), known, given, size))
            self._bytes += size
        self._counts["shed"].inc(wanted)
        if self._task is None:
            self._task = asyncio.get_running_loop().create_task(self._work())

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    def _results_of_row(
        self, results: Mapping[str, Result], request: int, row: int, rows_each: int
    ) -> dict[str, Tensors]:
        """What the steps that have run on this row gave for it."""
        known: dict[str, Tensors] = {}
        for step, axes in self.plan.kept.items():
            tensors, place, count = results.get(step), row, rows_each
            if isinstance(tensors, Partial) and tensors.tensors and tensors.matched[row]:
                place = int(np.count_nonzero(tensors.matched[:row]))
                count = int(np.count_nonzero(tensors.matched))
                tensors = tensors.tensors
            if not isinstance(tensors, dict):
                if all(node.name != step for node in self.plan.nodes):
                    raise InvalidError(f"step {step!r} has no result")
                continue
            known[step] = {}
            for name, axis in axes.items():
                if (array := tensors.get(name)) is None:  # an input that the request left out
                    continue
                if axis is None or array.shape[axis + 1] == 1:  # it goes with every row
                    known[step][name] = array[request : request + 1].copy()
                elif array.shape[axis + 1] == count:
                    known[step][name] = _row_of(array, request, place, axis)
                else:
                    raise InvalidError(f"{step}.{name} does not have the cascade's rows")
        return known

    async def _work(self) -> None:
        """Measure and work in turns, which also lets a batch gather."""
        loop = asyncio.get_running_loop()
        try:
            while self._samples:
                if await measure_load(self._models) > _BUSY_SHARE:
                    continue
                until = loop.time() + _TURN_SECONDS
                left = len(self._samples)
                while left and loop.time() < until:
                    count = min(left, self._batch_rows)
                    left -= count
                    await self._check([self._samples.popleft() for _ in range(count)])
        finally:
            self._task = None

    async def _check(self, samples: list[_Sample]) -> None:
        """Run what these rows lack, one step at a time, and count them."""
        seconds_a_row = 0.0
        for node in self.plan.nodes:
            lacking = [s for s in samples if node.name not in s.results and not s.has_failed]
            if lacking and isinstance(node, ModelNode):
                if isinstance(node.model, WakingBatcher):  # to shed these rows would bias the sample
                    await node.model.until_awake()
                await self._idle()
            seconds = await asyncio.gather(*[_complete(node, sample) for sample in lacking])
            seconds_a_row = max(seconds_a_row, sum(seconds) / max(len(lacking), 1))
        if seconds_a_row:
            self._batch_rows = max(min(int(_PASS_SECONDS / seconds_a_row), self._max_rows), 1)
        for sample in samples:
            self._bytes -= sample.size
            self._counts[self._outcome_of(sample)].inc()

    async def _idle(self) -> None:
        """Wait until no caller is waiting for any model."""
        await asyncio.sleep(0)
        while not all(model.is_idle for model in self._models):
            await asyncio.sleep(_POLL_SECONDS)

    def _outcome_of(self, sample: _Sample) -> str:
        if sample.has_failed:
            return "failed"
        step, tensor = self.plan.fullest
        try:
            fullest = self.plan.align(sample.results[step][tensor])
        except ServingError:
            return "failed"
        if fullest.shape != sample.answer.shape or not fullest.size:
            return "failed"
        return "disagreed" if self.plan.rule.differs(sample.answer, fullest) else "agreed"


async def measure_load(models: Sequence[Batcher]) -> float:
    """For one turn, the share of the time that the event loop is busy, or the models if that is more."""
    loop = asyncio.get_running_loop()
    started, computed = loop.time(), time.thread_time()
    polls, busy = round(_TURN_SECONDS / _POLL_SECONDS), 0
    for _ in range(polls):
        await asyncio.sleep(_POLL_SECONDS)
        busy += not all(model.is_idle for model in models)
    return max((time.thread_time() - computed) / (loop.time() - started), busy / polls)


async def _complete(node: ModelNode | CombineNode, sample: _Sample) -> float:
    """Add this step's result to the sample's. Returns the time that a model spent on it."""
    call = Call(asyncio.get_running_loop().time() + _CALL_SECONDS, BACKGROUND)
    try:
        if isinstance(node, CombineNode):
            sample.results[node.name] = _joined(node, sample.results)
        else:
            inputs = steps.model_inputs(node, sample.results, sample.given, 1)
            assert isinstance(inputs, steps.ModelInputs)
            async with asyncio.timeout_at(call.deadline):
                outputs = await node.model.infer(rows.of_request(inputs.tensors, 0), call)
            sample.results[node.name] = rows.stack((), outputs, 1)
    except (ServingError, TimeoutError):
        sample.has_failed = True
    return call.seconds


def _joined(node: CombineNode, results: Mapping[str, Tensors]) -> Tensors:
    """Unlike a request, an audit goes without no member, and counts in no other metric."""
    outputs = {}
    for joint in node.joints:
        sources = enumerate(zip(node.members, joint.tensors, strict=True))
        arrays = {index: results[step][name] for index, (step, name) in sources if name is not None}
        outputs[joint.type.name] = joint.join(arrays)
    return outputs


def _row_of(stacked: Array, request: int, row: int, axis: int) -> Array:
    """A copy, so that a sample does not keep the rest of its group in memory."""
    return stacked[request : request + 1].take([row], axis + 1)


def size_of(array: Array) -> int:
    return array.nbytes + (sum(map(len, array.flat)) if array.dtype.hasobject else 0)
