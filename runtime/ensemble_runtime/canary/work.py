"""A group of requests as either revision takes it, and an endpoint that reports how each of them ended."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

from ensemble_runtime.errors import ServingError
from ensemble_runtime.graph.run import Run
from ensemble_runtime.protocol.messages import GroupResponse
from ensemble_runtime.requests.endpoint import Endpoint, Group, Pending
from ensemble_runtime.requests.options import Options, Timeout
from ensemble_runtime.tensors import Tensors, is_long


class Work(NamedTuple):
    name: str  # under which it was called
    inputs: Tensors  # stacked
    requests: int
    options: Options
    timeout: Timeout
    deadline: float  # the latest of its requests', on the event loop's clock
    span: Any

    def select(self, places: Sequence[int]) -> Self:
        return self._replace(inputs=select(self.inputs, places), requests=len(places))


class Outcome(NamedTuple):
    """How some requests of a group ended in one revision."""

    places: Sequence[int]
    result: Tensors | ServingError  # the tensors are stacked, in the order of `places`
    seconds: float = 0.0  # inside that revision's router
    missing: Sequence[str] = ()  # the members that a quorum went without
    tokens: list[int | None] | None = None

    def select(self, indices: Sequence[int]) -> Self:
        """Some of its requests, by their indices in `places`."""
        result = self.result
        return self._replace(
            places=[self.places[index] for index in indices],
            result=result if isinstance(result, ServingError) else select(result, indices),
            tokens=self.tokens and [self.tokens[index] for index in indices],
        )


def select(stacked: Tensors, places: Sequence[int]) -> Tensors:
    """`places` are in order. Adjacent ones are not copied."""
    is_range = places[-1] - places[0] < len(places)
    index = slice(places[0], places[-1] + 1) if is_range else list(places)
    return {name: array[index] for name, array in stacked.items()}


class ReportingEndpoint(Endpoint):
    """Serves the graph of a plain endpoint, with the same queues."""

    def __init__(self, plain: Endpoint, revision: str, timeout: float) -> None:
        super().__init__(plain.name, plain.plan, revision, timeout, plain.explains)
        self.plain = plain
        self.revision = revision

    def attempt(self, work: Work, ended: Callable[[Outcome], None]) -> list[Pending]:
        """Run it in this revision, for no caller. Leaving what this returns drops those requests."""

        def failed(place: int, error: GroupResponse | ServingError, _: int) -> None:
            assert isinstance(error, ServingError)
            ended(Outcome([place], error))

        def finish(run: Run[Pending], result: Tensors | ServingError) -> None:
            if isinstance(result, ServingError):
                self._finish(run, result)  # which explains the error, and hands it to `failed`
                return
            for caller in run.callers:
                caller.run = None
            ended(self._outcome(places, started, run, result))

        stand_ins = [
            Pending(
                work.deadline, None if place else work.span, None, None, work.timeout, partial(failed, place)
            )
            for place in range(work.requests)
        ]
        places = {caller: place for place, caller in enumerate(stand_ins)}
        started = time.perf_counter()
        group = Group(work.options, rows_each=0, capacity=0, opened=0, callers=[])
        Endpoint._run(self, group, stand_ins, work.inputs, finish)
        return stand_ins

    def serve(
        self, group: Group, callers: list[Pending], inputs: Tensors, ended: Callable[[Outcome], None]
    ) -> None:
        """Answer these callers from this revision, and report afterwards."""

        def finish(run: Run[Pending], result: Tensors | ServingError) -> None:
            outcome = self._outcome(places, started, run, result)
            self._finish(run, result)
            ended(outcome)

        places = {caller: place for place, caller in enumerate(callers)}
        started = time.perf_counter()
        Endpoint._run(self, group, callers, inputs, finish)

    def response(self, outcome: Outcome, revision: str) -> GroupResponse | ServingError:
        if isinstance(outcome.result, ServingError):
            return outcome.result
        parameters = {**self._parameters, "revision": revision}
        if outcome.missing:
            parameters["missing_members"] = ",".join(outcome.missing)
        return GroupResponse(
            self.name, outcome.result, parameters, is_long(outcome.result), tokens=outcome.tokens
        )

    def work_of(self, group: Group, callers: list[Pending], inputs: Tensors) -> Work:
        latest = max(callers, key=lambda caller: caller.deadline)
        span = next((caller.span for caller in callers if caller.span is not None), None)
        return Work(self.name, inputs, len(callers), group.options, latest.timeout, latest.deadline, span)

    def within_timeout(self, work: Work) -> Work:
        """A candidate's own `spec.timeout` holds too, as it will once the candidate serves."""
        deadline = asyncio.get_running_loop().time() + self._default_timeout.seconds
        if deadline >= work.deadline:
            return work
        return work._replace(timeout=self._default_timeout, deadline=deadline)

    def _outcome(
        self, places: dict[Pending, int], started: float, run: Run[Pending], result: Tensors | ServingError
    ) -> Outcome:
        return Outcome(
            places=[places[caller] for caller in run.callers],
            result=result,
            seconds=time.perf_counter() - started,
            missing=sorted(run.missing),
            tokens=[caller.tokens for caller in run.callers] if self._counts_tokens else None,
        )
