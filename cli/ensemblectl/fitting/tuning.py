"""The search for faster settings. It has no I/O: its caller measures, and reads the clock.

Each change is tried on top of those kept so far. That is one load for each, or three
if it seems to help, where all their combinations would take hours.
"""

import math
import statistics
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from ensemble_runtime.errors import LoadError, ServingError
from ensemblectl.fitting.decide import LEAST_SAVING
from ensemblectl.fitting.settings import Change

Verdict: TypeAlias = Literal[
    "kept", "not 10% faster", "within noise", "answers differ", "no effect", "failed", "out of time"
]

_STANDARD_ERRORS = 2


class Measurement(NamedTuple):
    """Of one load of the models."""

    rounds: Sequence[float]  # seconds a request, in each of several rounds
    differing: float = 0.0  # the share of rows
    compiled: Collection[str] = ()  # the models on which `compile` took effect


class Attempt(NamedTuple):
    change: Change
    verdict: Verdict
    speed: float | None = None  # how many times as fast it was
    differing: float | None = None
    error: str | None = None


# Loads the manifest with these changes. Raises ServingError or LoadError if that fails.
Measure: TypeAlias = Callable[[Sequence[Change]], Measurement]


def tune(
    rounds: Sequence[float] | None,
    changes: Iterable[Change],
    measure: Measure,
    has_time: Callable[[], bool],
    most_differing: float = 0.0,
) -> list[Attempt]:
    """`rounds` are the timings without any of the changes, if they are known."""
    attempts: list[Attempt] = []
    waiting = list(changes)
    while waiting:
        change = waiting.pop(0)
        if not has_time():
            attempts.append(Attempt(change, "out of time"))
            continue
        try:
            rounds = rounds or measure([]).rounds
            attempt, rounds = _tried(change, kept(attempts), rounds, measure, most_differing)
        except (ServingError, LoadError) as error:
            attempt = Attempt(change, "failed", error=str(error))
        attempts.append(attempt)
        if change.group == "replicas" and attempt.verdict != "kept":
            break  # more of them would only take more memory
        if attempt.verdict in ("failed", "answers differ") and change.is_lossy and len(change.values) > 1:
            # One model may have spoiled it for all.
            waiting[:0] = [change.only_for([name]) for name in change.values]
    return attempts


def _tried(
    change: Change, earlier: list[Change], before: Sequence[float], measure: Measure, most_differing: float
) -> tuple[Attempt, Sequence[float]]:
    """The attempt, and the timings that the next change has to beat."""
    found = measure([*earlier, change])
    if change.group == "compile":
        if not change.values.keys() & found.compiled:
            return Attempt(change, "no effect"), before
        change = change.only_for(found.compiled)
    speed, least_speed = speedup(before, found.rounds)
    if speed < LEAST_SAVING:
        return Attempt(change, "not 10% faster", speed, found.differing), before
    if found.differing > most_differing:
        return Attempt(change, "answers differ", speed, found.differing), before
    if least_speed < LEAST_SAVING:
        return Attempt(change, "within noise", speed, found.differing), before

    # Other work on the machine slows all the rounds of a load alike, so only more loads can reveal it.
    before_again = measure(earlier).rounds
    after_again = measure([*earlier, change]).rounds
    speed, least_speed = speedup(
        [statistics.geometric_mean(rounds) for rounds in (before, before_again)],
        [statistics.geometric_mean(rounds) for rounds in (found.rounds, after_again)],
    )
    if least_speed < LEAST_SAVING:
        return Attempt(change, "within noise", speed, found.differing), before_again
    return Attempt(change, "kept", speed, found.differing), after_again


def kept(attempts: Iterable[Attempt]) -> list[Change]:
    return [attempt.change for attempt in attempts if attempt.verdict == "kept"]


def speedup(before: Sequence[float], after: Sequence[float]) -> tuple[float, float]:
    """The ratio of the timings' geometric means, and the least that it may be, given how they scatter."""
    logs = [[math.log(seconds) for seconds in rounds] for rounds in (before, after)]
    gain = statistics.mean(logs[0]) - statistics.mean(logs[1])
    error = math.sqrt(sum(statistics.variance(each) / len(each) for each in logs))
    return math.exp(gain), math.exp(gain - _STANDARD_ERRORS * error)
