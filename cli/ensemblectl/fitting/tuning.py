"""The search for faster settings. It has no I/O: its caller measures, and reads the clock.

Each change is tried on top of those kept so far. That is one load for each, where all their combinations
would take hours.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from ensemblectl.fitting.decide import LEAST_SAVING
from ensemblectl.fitting.settings import Change

Verdict: TypeAlias = Literal[
    "kept", "not 10% faster", "within noise", "answers differ", "failed", "out of time"
]

_STANDARD_ERRORS = 2


class Measurement(NamedTuple):
    change: Change  # less the models on which it had no effect
    rounds: Sequence[float]  # seconds a request, in each of several rounds
    differing: float = 0.0  # the share of rows


class Attempt(NamedTuple):
    change: Change
    verdict: Verdict
    speed: float | None = None  # how many times as fast it was
    differing: float | None = None
    error: str | None = None


# Gets the changes that were kept and one more. Gives a measurement, or why there is none.
Measure: TypeAlias = Callable[[Sequence[Change], Change], Measurement | str]


def tune(
    rounds: Sequence[float],
    changes: Iterable[Change],
    measure: Measure,
    has_time: Callable[[], bool],
    most_differing: float = 0.0,
) -> list[Attempt]:
    """`rounds` are the timings without any of the changes."""
    attempts: list[Attempt] = []
    waiting = list(changes)
    while waiting:
        change = waiting.pop(0)
        if not has_time():
            attempt = Attempt(change, "out of time")
        elif isinstance(found := measure(kept(attempts), change), str):
            attempt = Attempt(change, "failed", error=found)
        else:
            attempt = _judged(rounds, found, most_differing)
            rounds = found.rounds if attempt.verdict == "kept" else rounds
        attempts.append(attempt)
        if attempt.verdict in ("failed", "answers differ") and change.is_lossy and len(change.values) > 1:
            waiting[:0] = [
                change.only_for([name]) for name in change.values
            ]  # one may have spoiled it for all
    return attempts


def _judged(rounds: Sequence[float], found: Measurement, most_differing: float) -> Attempt:
    speed, least_speed = speedup(rounds, found.rounds)
    verdict: Verdict = "kept"
    if speed < LEAST_SAVING:
        verdict = "not 10% faster"
    elif found.differing > most_differing:
        verdict = "answers differ"
    elif least_speed < LEAST_SAVING:
        verdict = "within noise"
    return Attempt(found.change, verdict, speed, found.differing)


def kept(attempts: Iterable[Attempt]) -> list[Change]:
    return [attempt.change for attempt in attempts if attempt.verdict == "kept"]


def speedup(before: Sequence[float], after: Sequence[float]) -> tuple[float, float]:
    """The ratio of the rounds' geometric means, and the least that it may be, given how they scatter."""
    logs = [[math.log(seconds) for seconds in rounds] for rounds in (before, after)]
    gain = statistics.mean(logs[0]) - statistics.mean(logs[1])
    error = math.sqrt(sum(statistics.variance(each) / len(each) for each in logs))
    return math.exp(gain), math.exp(gain - _STANDARD_ERRORS * error)
