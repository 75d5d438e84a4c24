"""A group of requests that the candidate is to answer, and the serving revision if the candidate does not."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, cast

from ensemble_runtime.canary import finite
from ensemble_runtime.canary.step import CanaryStep
from ensemble_runtime.canary.work import Outcome, ReportingEndpoint, Work
from ensemble_runtime.errors import DeadlineError, InvalidError, ModelError, OverloadedError, ServingError
from ensemble_runtime.graph.run import Run
from ensemble_runtime.requests.endpoint import Pending
from ensemble_runtime.tensors import Tensors

_LEAST_WAIT = 0.05  # a caller that leaves sooner than this says nothing about the candidate


class Forward:
    def __init__(
        self, step: CanaryStep, serving: ReportingEndpoint, work: Work, callers: list[Pending]
    ) -> None:
        self._step = step
        self._serving = serving
        self._work = work
        self._tally = step.record.candidate
        self._may_repeat = step.may_repeat(work.name)
        self._masked = step.masked[work.name]
        self._loop = asyncio.get_running_loop()
        self._started = self._loop.time()
        self._waiting = dict(enumerate(callers))  # by place
        self._second_tries: dict[int, Pending] = {}  # those that the serving revision is working on
        # What the candidate made of requests that may be at fault themselves, as the second try will show.
        self._disputed: dict[int, Outcome] = {}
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
        take = self._take if self._may_repeat else self._take_unrepeated
        self._try_serving([place for outcome in sent.result() for place in take(outcome)])

    def _take(self, whole: Outcome) -> list[int]:
        """Count and hand out what the candidate has answered. Returns the places that need a second try."""
        again: list[int] = []
        for outcome, is_finite in finite.by_finiteness(whole, self._masked):
            if is_finite and not isinstance(outcome.result, ServingError):
                self._tally.add(outcome)
                self._answer(outcome, self._step.candidate.revision)
                continue
            again += outcome.places
            if is_finite and not isinstance(outcome.result, InvalidError | ModelError):
                self._tally.add(outcome)
                continue
            for index, place in enumerate(outcome.places):
                self._disputed[place] = outcome.select([index])
                if place not in self._waiting:
                    self._judge(place, None)
        return again

    def _take_unrepeated(self, outcome: Outcome) -> Sequence[int]:
        self._tally.add_unrepeated(outcome)
        if isinstance(outcome.result, OverloadedError):  # which promises that nothing was computed
            return outcome.places
        self._answer(outcome, self._step.candidate.revision)
        return []

    def _judge(self, place: int, serving: Tensors | ServingError | None, is_finite: bool = True) -> None:
        """Count a disputed request by what the serving revision made of it. None if that is unknown."""
        outcome = self._disputed.pop(place, None)
        if outcome is None or isinstance(serving, InvalidError):
            return
        if isinstance(serving, ModelError):
            # Both fail it. At a weight of 100, the serving revision has no error rate to offset that.
            counts = self._step.split.weight < 100
        else:
            counts = isinstance(serving, dict) or isinstance(outcome.result, ModelError)
        if not counts:
            return
        ((_, is_candidate_finite),) = finite.by_finiteness(outcome, self._masked)
        if is_finite and not is_candidate_finite:
            self._tally.fail(1, finite.KIND)
        else:
            self._tally.add(outcome)  # its error, or an answer that is no worse than the serving revision's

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
        if self._disputed:
            self._masked |= finite.masked_outputs(outcome)
            for own, is_finite in finite.by_finiteness(outcome, self._masked):
                for place in own.places:
                    self._judge(place, own.result, is_finite)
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
        self._judge(place, None)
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
