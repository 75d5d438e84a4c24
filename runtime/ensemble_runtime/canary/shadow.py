"""Copies of requests that the serving revision has answered: which to send, and what their answers show.

Most copies run at background priority, where their time says nothing about the candidate. A *probe* is a copy
at its request's own priority, sent when no other is in flight. Probes are timed, and go on under any load.
"""

import asyncio
import math
from collections.abc import Sequence

from ensemble_runtime import limits
from ensemble_runtime.batching.batcher import Batcher
from ensemble_runtime.canary.compare import Comparison
from ensemble_runtime.canary.step import CanaryStep
from ensemble_runtime.canary.work import Outcome, Work, select
from ensemble_runtime.errors import DeadlineError, OverloadedError, ServingError, UnavailableError
from ensemble_runtime.graph.audit import measure_load, size_of
from ensemble_runtime.requests.options import Timeout
from ensemble_runtime.servable import BACKGROUND
from ensemble_runtime.tensors import Tensors

_BUSY_SHARE = 0.5  # copies double the work, so above this load there is no room for them
_LEAST_PAUSE = 0.1  # between probes
_PAUSE_FACTOR = 9  # times the serving revision's time, so that probes take a tenth of a shared model at most
_LATE_PROBE_SECONDS = 1.0  # after this, copies are shed until none is in flight
_LEAST_SECONDS = 5.0  # that a copy is given, unless its request had less
_LONG_BYTES = 2**18  # more than this is compared on a thread
_BYTES_PER_STRING = 256  # a string takes as long to compare as so many bytes of numbers


class Shadow:
    def __init__(self, step: CanaryStep) -> None:
        self._step = step
        self._record = step.record
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._requests = 0  # in flight
        self._bytes = 0
        self._probe_at = self._loop.time()
        self._is_busy = False
        self._probe_has_failed = False

    async def watch(self, models: Sequence[Batcher]) -> None:
        """Measure the serving revision's load, until this is cancelled. That drops the copies in flight."""
        try:
            while True:
                self._is_busy = await measure_load(models) > _BUSY_SHARE
        finally:
            for task in self._tasks:
                task.cancel()

    def copy(self, work: Work, served: Outcome, comparison: Comparison) -> None:
        """`work` is the whole group, of which the serving revision has just answered some."""
        count = len(served.places)
        if not self._step.can_send or self._step.side_effects:
            self._record.count("unsent", count)
            return
        now = self._loop.time()
        is_probe = now >= self._probe_at and not self._tasks
        must_wait = self._is_busy or now >= self._probe_at + _LATE_PROBE_SECONDS
        if not is_probe and (must_wait or self._requests + count > limits.SHADOWED_REQUESTS):
            self._record.count("shed", count)
            return
        work = work.select(served.places)
        size = _size(work.inputs) + (0 if isinstance(served.result, ServingError) else _size(served.result))
        if not is_probe and self._bytes + size > limits.SHADOWED_BYTES:
            self._record.count("shed", count)
            return
        self._requests += count
        self._bytes += size
        if is_probe:
            self._probe_at = math.inf
        else:
            work = work._replace(options=work.options._replace(priority=BACKGROUND))
        timeout = min(work.timeout, Timeout(max(self._step.patience, _LEAST_SECONDS), "a copy's time"))
        work = work._replace(timeout=timeout, deadline=now + timeout.seconds)
        sent = self._step.candidate.send(work)

        def forget(task: asyncio.Task[None]) -> None:
            sent.cancel()
            self._tasks.discard(task)
            self._requests -= count
            self._bytes -= size
            if is_probe:
                self._probe_at = self._loop.time() + max(_PAUSE_FACTOR * served.seconds, _LEAST_PAUSE)

        task = self._loop.create_task(self._follow(work, sent, served, comparison, is_probe))
        self._tasks.add(task)
        task.add_done_callback(forget)

    async def _follow(
        self,
        work: Work,
        sent: asyncio.Future[list[Outcome]],
        served: Outcome,
        comparison: Comparison,
        is_probe: bool,
    ) -> None:
        try:
            async with asyncio.timeout_at(work.deadline):
                outcomes = await sent
        except TimeoutError:
            outcomes = [Outcome(range(work.requests), DeadlineError("the copy was not answered in time"))]
        classified = [name for name, _ in work.options.classes]
        for outcome in outcomes:
            if self._count(outcome, is_probe):
                await self._compare(served, outcome, comparison, classified)

    def _count(self, outcome: Outcome, is_probe: bool) -> bool:
        """Returns whether it has a whole answer to compare."""
        # Load is what delays or refuses a background copy, unless the last probe fared no better.
        may_be_load = bool(outcome.missing) or isinstance(
            outcome.result, DeadlineError | OverloadedError | UnavailableError
        )
        if is_probe:
            self._probe_has_failed = may_be_load
        if may_be_load and not self._probe_has_failed:
            self._record.count("shed", len(outcome.places))
        else:
            # A group has one time. Counting it for each request would make a few probes look like many.
            self._record.candidate.add(outcome, samples=int(is_probe))
        return not may_be_load

    async def _compare(
        self, served: Outcome, copied: Outcome, comparison: Comparison, classified: list[str]
    ) -> None:
        ours, theirs = served.result, copied.result
        if isinstance(ours, ServingError) or isinstance(theirs, ServingError) or served.missing:
            return
        ours = select(ours, copied.places)
        strings = sum(array.size for array in ours.values() if array.dtype.hasobject)
        if strings * _BYTES_PER_STRING > _LONG_BYTES or _size(ours) > _LONG_BYTES:
            disagreed = await asyncio.to_thread(comparison.disagreed, ours, theirs, classified)
        else:
            disagreed = comparison.disagreed(ours, theirs, classified)
        self._record.count("compared", len(copied.places))
        self._record.count("disagreed", disagreed)


def _size(tensors: Tensors) -> int:
    return sum(map(size_of, tensors.values()))
