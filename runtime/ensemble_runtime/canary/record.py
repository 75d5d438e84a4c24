"""Counts what happens in one step, for the operator and for Prometheus."""

import secrets
from collections import defaultdict
from typing import Literal

from ensemble_runtime.canary import finite
from ensemble_runtime.canary.work import Outcome
from ensemble_runtime.errors import DeadlineError, OverloadedError, ServingError, UnavailableError
from ensemble_runtime.observability import metrics
from ensemble_runtime.observability.histogram import Series
from ensemble_runtime.spec.split import LATENCY_BOUNDS, Evidence, Obstacle, Split, Tally

_DECAY = 0.99  # of the longest recent answer, with each group
_OVERLOADS = (DeadlineError.kind, OverloadedError.kind, UnavailableError.kind)

Event = Literal["compared", "disagreed", "shed", "unsent", "fallbacks"]

_COUNTERS = {
    "compared": metrics.CANARY_COMPARED,
    "disagreed": metrics.CANARY_DISAGREED,
    "shed": metrics.CANARY_SHED,
    "unsent": metrics.CANARY_UNSENT,
    "fallbacks": metrics.CANARY_FALLBACKS,
}


class Side:
    """One revision's requests."""

    def __init__(self, name: str) -> None:
        self.requests = 0
        self.errors = 0
        self.overloads = 0
        self.last_error = ""
        self.longest = 0.0  # of its recent answers, in seconds
        self.latencies = Series(LATENCY_BOUNDS)
        self._seconds = metrics.CANARY_SECONDS.labels(name)
        self._ok = metrics.CANARY_REQUESTS.labels(name, "ok")
        self._failed = metrics.CANARY_REQUESTS.labels(name, "error")

    def add(self, outcome: Outcome, samples: int | None = None) -> None:
        """Its time is counted for each of its requests, or as so many `samples`."""
        count = len(outcome.places)
        samples = count if samples is None else samples
        if isinstance(outcome.result, ServingError):
            self.fail(count, outcome.result.kind)
        elif outcome.missing:  # a quorum would otherwise hide a broken member
            self.fail(count, "missing member")
        else:
            self.requests += count
            self._ok.inc(count)
            if samples:
                self.longest = max(outcome.seconds, self.longest * _DECAY)
                self.latencies.observe(outcome.seconds, samples)
                self._seconds.observe(outcome.seconds, samples)

    def add_unrepeated(self, outcome: Outcome) -> None:
        """Only one revision may be asked, so whether the request is to blame shows only in their rates."""
        for part, has_numbers in finite.by_having_numbers(outcome):
            if has_numbers:
                self.add(part)
            else:
                self.fail(len(part.places), finite.KIND)

    def fail(self, count: int, kind: str) -> None:
        if count:
            self.requests += count
            self.errors += count
            self.overloads += count if kind in _OVERLOADS else 0
            self.last_error = kind
            self._failed.inc(count)

    def tally(self) -> Tally:
        return Tally(
            requests=self.requests,
            errors=self.errors,
            overloads=self.overloads,
            latencies=list(self.latencies.counts),
        )


class Record:
    def __init__(self, service: str) -> None:
        self.serving = Side("serving")
        self.candidate = Side("candidate")
        self._epoch = secrets.token_hex(8)
        self._events: defaultdict[Event, float] = defaultdict(float)
        self._counters = {event: counter.labels(service) for event, counter in _COUNTERS.items()}

    def count(self, event: Event, requests: float) -> None:
        self._events[event] += requests
        self._counters[event].inc(requests)

    def evidence(self, split: Split, slack: float, obstacle: Obstacle | None, message: str) -> Evidence:
        events = self._events
        return Evidence(
            step=split.step,
            revision=split.revision,
            epoch=self._epoch,
            serving=self.serving.tally(),
            candidate=self.candidate.tally(),
            latency_slack=slack,
            compared=int(events["compared"]),
            disagreed=events["disagreed"],
            shed=int(events["shed"]),
            unsent=int(events["unsent"]),
            fallbacks=int(events["fallbacks"]),
            last_error=self.candidate.last_error,
            obstacle=obstacle,
            message=message,
        )
