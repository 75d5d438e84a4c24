"""The endpoint that stands in for the plain one during a canary, and picks a revision for each request.

Every transport and API goes through an endpoint, so the shares hold whatever the connection.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ensemble_runtime.canary.compare import Comparison
from ensemble_runtime.canary.forward import Forward
from ensemble_runtime.canary.shadow import Shadow
from ensemble_runtime.canary.step import CanaryStep
from ensemble_runtime.canary.streams import Slices, sliced
from ensemble_runtime.canary.work import Outcome, ReportingEndpoint, Work
from ensemble_runtime.errors import (
    DeadlineError,
    InvalidError,
    ModelError,
    OverloadedError,
    ServingError,
    UnavailableError,
)
from ensemble_runtime.graph.route import Route
from ensemble_runtime.protocol.messages import Request, Response
from ensemble_runtime.requests.endpoint import Endpoint, Finish, Group, Pending
from ensemble_runtime.requests.options import options_of
from ensemble_runtime.requests.parts import infer_parts
from ensemble_runtime.tensors import Tensors


class _CanaryEndpoint(ReportingEndpoint):
    """Sends to the candidate the groups that `forwards` picks, given their numbers of requests."""

    def __init__(
        self,
        plain: Endpoint,
        revision: str,
        timeout: float,
        step: CanaryStep,
        shadow: Shadow,
        forwards: Callable[[int], bool],
    ) -> None:
        super().__init__(plain, revision, timeout)
        self.step = step
        self._shadow = shadow
        self._forwards = forwards
        self._comparison = Comparison(plain.signature, step.split.tolerance)

    def for_repeated_rows(self) -> Endpoint | None:
        """They are no new requests, so they are neither split nor counted."""
        return self.plain.for_repeated_rows() if self.step.may_repeat(self.name) else None

    def _admitted(self, group: Group, route: Route, callers: list[Pending]) -> list[Pending]:
        admitted = super()._admitted(group, route, callers)
        self.step.record.serving.fail(len(callers) - len(admitted), OverloadedError.kind)
        return admitted

    def _run(self, group: Group, callers: list[Pending], inputs: Tensors, finish: Finish) -> None:
        step = self.step
        if group.options.explain:  # it asks for the steps of this revision's graph
            super()._run(group, callers, inputs, finish)
            return
        if self._forwards(len(callers)):
            if step.can_send:
                self._forward(self.work_of(group, callers, inputs), callers)
                return
            step.record.count("unsent", len(callers))
        copied, slices = None, None
        if step.shadow.picks(len(callers)):
            copied = self.work_of(group, callers, inputs)
            if group.emit:
                slices = Slices(self.signature, group.options, group.emit)
                group.emit = slices.emit
        self.serve(group, callers, inputs, partial(self._served, copied, slices))

    def _forward(self, work: Work, callers: list[Pending]) -> None:
        if self.step.candidate.terms[self.name].ends_together:
            Forward(self.step, self, work, callers)
            return
        for place, caller in enumerate(callers):
            own = work.select([place])._replace(deadline=caller.deadline, span=caller.span)
            Forward(self.step, self, own, [caller])

    def _served(self, copied: Work | None, slices: Slices | None, outcome: Outcome) -> None:
        step, result = self.step, outcome.result
        if not step.may_repeat(self.name):
            step.record.serving.add_unrepeated(outcome)
        elif not isinstance(result, InvalidError):
            step.record.serving.add(outcome)
        # What a model raised on is copied too, so that both error rates are of the same requests.
        if copied is None or (isinstance(result, ServingError) and not isinstance(result, ModelError)):
            return
        if slices and not isinstance(result, ServingError):
            if (streamed := slices.joined()) is None:
                step.record.count("shed", 1)
                return
            outcome = outcome._replace(result=result | streamed)
        self._shadow.copy(copied, outcome, self._comparison)


class SplitEndpoint(_CanaryEndpoint):
    """A request that is more than one call, or more than one response, picks its revision first."""

    def __init__(
        self, plain: Endpoint, revision: str, timeout: float, step: CanaryStep, shadow: Shadow
    ) -> None:
        super().__init__(plain, revision, timeout, step, shadow, step.weight.picks)
        self._to_serving = _CanaryEndpoint(plain, revision, timeout, step, shadow, lambda _: False)
        self._to_candidate = _CanaryEndpoint(plain, revision, timeout, step, shadow, lambda _: True)

    async def infer_parts(self, request: Request, span: Any) -> Response:
        assert request.parts is not None
        if not request.parts or not self._picks_candidate():
            return await infer_parts(self._to_serving, request, span)
        deadline = self._loop.time() + self.seconds_for(request.parts[0])
        response = await infer_parts(self._to_candidate, request, span)
        parts = list(response.parts or ())
        theirs = [index for index, part in enumerate(parts) if part.parameters["revision"] != self.revision]
        if len(theirs) in (0, len(parts)):
            return response
        # The serving revision has answered some parts, so it must answer all.
        if not self.step.may_repeat(self.name):
            raise UnavailableError("the new revision answered only part of the request, and cannot go on")
        again = Request({}, {}, parts=[request.parts[index] for index in theirs])
        try:
            async with asyncio.timeout_at(deadline):
                answered = await infer_parts(self.plain, again, span)
        except TimeoutError:
            raise DeadlineError("the deadline passed after the new revision failed the request") from None
        for index, part in zip(theirs, answered.parts or (), strict=True):
            parts[index] = part
        return replace(response, parts=parts)

    async def stream(
        self, request: Request, span: Any = None, seconds: float | None = None
    ) -> AsyncGenerator[tuple[Response, bool]]:
        if request.explain or not self._picks_candidate():
            async with contextlib.aclosing(self._to_serving.stream(request, span, seconds)) as responses:
                async for response in responses:
                    yield response
            return
        whole = await self._to_candidate.infer(request, span, seconds)
        options = options_of(request, self.signature, None)
        for response in sliced(whole, self.signature, self._route(options.outputs), options):
            yield response

    def _picks_candidate(self) -> bool:
        if not self.step.weight.picks(1):
            return False
        if not self.step.can_send:
            self.step.record.count("unsent", 1)
        return self.step.can_send
