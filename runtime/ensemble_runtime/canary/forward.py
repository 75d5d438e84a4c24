"""A group of requests that the candidate is to answer, and the serving revision if the candidate does not."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from ensemble_runtime.canary.step import CanaryStep
from ensemble_runtime.canary.work import Outcome, ReportingEndpoint, Work, select
from ensemble_runtime.errors import DeadlineError, InvalidError, OverloadedError, ServingError
from ensemble_runtime.graph.run import Run
from ensemble_runtime.requests.endpoint import Pending
from ensemble_runtime.tensors import DATATYPES, FLOATS, Tensors

_LEAST_WAIT = 0.05  # a caller that leaves sooner than this says nothing about the candidate


class Forward:
    def __init__(
        self, step: CanaryStep, serving: ReportingEndpoint, work: Work, callers: list[Pending]
    ) -> None:
        self._step = step
        self._serving = serving
        self._work = work
        self._tally = step.record.candidate
        self._may_repeat = not step.candidate.terms[work.name].side_effects
        self._loop = asyncio.get_running_loop()
        self._started = self._loop.time()
        self._waiting = dict(enumerate(callers))  # by place
        self._second_tries: dict[int, Pending] = {}  # those that the serving revision is working on
        # Requests whose failure counts against the candidate only if the serving revision does better.
        self._disputed: dict[int, str] = {}
        self._timer: asyncio.TimerHandle | None = None
        for caller in callers:
            caller.run = cast(Run[Any], self)  # of which a caller uses only `leave`
        self._sent = step.candidate.send(work)
        self._sent.add_done_callback(self._candidate_ended)
        if self._may_repeat:
            self._after(min(step.patience, (work.deadline - self._started) / 2), self._overdue)
        else:
            self._after(work.deadline - self._started, self._expired)

    def leave(self, caller: Pending) -> None:
        caller.run = None
        self._release(next(place for place, own in self._waiting.items() if own is caller))
        if not self._waiting:
            # Callers with short timeouts of their own would otherwise hide a candidate that hangs.
            is_late = self._loop.time() - self._started > max(self._step.slowest_allowed, _LEAST_WAIT)
            self._give_up(is_late and self._step.record.serving.longest > 0)

    def _candidate_ended(self, sent: asyncio.Future[list[Outcome]]) -> None:
        if sent.cancelled():
            return
        self._stop_timer()
        again: list[int] = []
        for whole in sent.result():
            for outcome, is_finite in _by_finiteness(whole) if self._may_repeat else [(whole, True)]:
                result = outcome.result
                if self._may_repeat and (isinstance(result, InvalidError) or not is_finite):
                    kind = InvalidError.kind if is_finite else "not a number"
                    self._disputed |= dict.fromkeys(outcome.places, kind)
                    again += outcome.places
                    continue
                self._tally.add(outcome)
                # A refusal promises that nothing was computed.
                if isinstance(result, ServingError if self._may_repeat else OverloadedError):
                    again += outcome.places
                else:
                    self._answer(outcome, self._step.candidate.revision)
        self._try_serving(again)

    def _overdue(self) -> None:
        self._after(self._work.deadline - self._loop.time(), self._expired)
        self._try_serving(list(self._waiting))

    def _expired(self) -> None:
        self._give_up(is_late=True)
        timeout = self._work.timeout
        error = DeadlineError(f"no answer within {timeout.setting} (now {timeout.seconds:.3g}s)")
        self._answer(Outcome(list(self._waiting), error), self._serving.revision)

    def _try_serving(self, wanted: Sequence[int]) -> None:
        places = sorted(p for p in wanted if p in self._waiting and p not in self._second_tries)
        if not places:
            return

        def ended(outcome: Outcome) -> None:
            self._serving_ended(outcome._replace(places=[places[index] for index in outcome.places]))

        stand_ins = self._serving.attempt(self._work.select(places), ended)
        # Some may have ended already.
        self._second_tries |= {p: own for p, own in zip(places, stand_ins, strict=True) if own.run}

    def _serving_ended(self, outcome: Outcome) -> None:
        for place in outcome.places:
            self._second_tries.pop(place, None)
        if isinstance(outcome.result, OverloadedError) and not self._sent.done():
            return  # the candidate may still answer
        if not isinstance(outcome.result, ServingError):
            self._step.record.count("fallbacks", len(outcome.places))
        if not isinstance(outcome.result, InvalidError):
            for own, is_finite in _by_finiteness(outcome):
                for place in own.places:
                    if is_finite and place in self._disputed:
                        self._tally.fail(1, self._disputed[place])
        self._answer(outcome, self._serving.revision)
        if not self._waiting and not self._sent.done():
            # These may be long requests for either revision, so the candidate gets all of its allowed time.
            allowed = self._step.split.max_latency_ratio * outcome.seconds + self._step.slack
            until = min(self._started + allowed, self._work.deadline)
            self._after(until - self._loop.time(), self._expired)

    def _answer(self, outcome: Outcome, revision: str) -> None:
        response = self._serving.response(outcome, revision)
        for index, place in enumerate(outcome.places):
            if caller := self._release(place):
                caller.run = None
                if isinstance(response, ServingError):  # each caller raises its own
                    error = type(response)(*response.args)
                    error.is_of_step = response.is_of_step
                    caller.reply(error, 0)
                else:
                    caller.reply(response, index)

    def _release(self, place: int) -> Pending | None:
        if second_try := self._second_tries.pop(place, None):
            second_try.leave()
        return self._waiting.pop(place, None)

    def _give_up(self, is_late: bool) -> None:
        self._stop_timer()
        if self._sent.cancel() and is_late:
            self._tally.fail(self._work.requests, DeadlineError.kind)

    def _after(self, seconds: float, callback: Callable[[], None]) -> None:
        self._stop_timer()
        self._timer = self._loop.call_later(max(seconds, 0), callback)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None


def _by_finiteness(outcome: Outcome) -> list[tuple[Outcome, bool]]:
    """Set apart the answers with NaN or +inf, which JSON cannot carry. A masked logit may well be -inf."""
    result = outcome.result
    if isinstance(result, ServingError):
        return [(outcome, True)]
    finite = np.ones(len(outcome.places), bool)
    with np.errstate(invalid="ignore"):
        for array in result.values():
            if array.size and DATATYPES[array.dtype] in FLOATS and not array.max() < np.inf:
                finite &= (array < np.inf).reshape(len(array), -1).all(1)
    if finite.all():
        return [(outcome, True)]
    parts = [(np.flatnonzero(finite == kind).tolist(), kind) for kind in (True, False)]
    return [(_some(outcome, result, indices), kind) for indices, kind in parts if indices]


def _some(outcome: Outcome, result: Tensors, indices: list[int]) -> Outcome:
    return outcome._replace(
        places=[outcome.places[index] for index in indices],
        result=select(result, indices),
        tokens=outcome.tokens and [outcome.tokens[index] for index in indices],
    )
