"""Hold the evidence of one step against the canary's limits."""

import math
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from ensemble_operator.canary.confidence import rank_bounds, share_bounds
from ensemble_operator.canary.place import Figures
from ensemble_runtime.spec.canary import Canary, CanaryStep
from ensemble_runtime.spec.split import LATENCY_BOUNDS, Evidence, Tally

_QUANTILES = {"median": 0.5, "95th percentile": 0.95}
_NEGLIGIBLE_SECONDS = 0.005  # a busy node makes a quick model this much slower, which is many times over
_EDGES = (0, *LATENCY_BOUNDS, LATENCY_BOUNDS[-1])


class Breach(NamedTuple):
    """A measured figure that is over its limit."""

    message: str
    is_significant: bool  # chance cannot explain it


class Comparison(NamedTuple):
    figures: Figures
    breaches: list[Breach]


def compare(canary: Canary, step: CanaryStep, evidence: Sequence[Evidence]) -> Comparison:
    """`evidence` has one entry for each serving router."""
    new = _total([each.candidate for each in evidence])
    # At a weight of 100 the serving revision gets only what the new one failed, which is no fair sample.
    old = None if step.weight == 100 else _total([each.serving for each in evidence])
    compared = sum(each.compared for each in evidence)
    disagreed = sum(each.disagreed for each in evidence)
    breaches = [*_errors(canary, new, old), *_disagreement(canary, disagreed, compared)]
    if old and old.overloads:  # the new revision has less load, so these would excuse as many real faults
        breaches += _errors(canary, _without_overloads(new), _without_overloads(old))
    if old and any(old.latencies) and any(new.latencies):
        slack = max(each.latency_slack for each in evidence)
        breaches += _latency(canary, new.latencies, old.latencies, slack)
    old = old or Tally()
    figures = Figures(
        requests=new.requests,
        serving_requests=old.requests,
        error_rate=_rounded(_error_rate(new)),
        serving_error_rate=_rounded(_error_rate(old)),
        compared=compared,
        disagreement=_rounded(disagreed / compared) if compared else None,
        median_seconds=_median(new),
        serving_median_seconds=_median(old),
    )
    return Comparison(figures, breaches)


def is_sound(evidence: Evidence) -> bool:
    """A router may run its owner's code, and so report anything."""
    tallies = (evidence.serving, evidence.candidate)
    parts = [(evidence.disagreed, evidence.compared), *((each.errors, each.requests) for each in tallies)]
    parts += [(each.overloads, each.errors) for each in tallies]
    parts += [(0, count) for each in tallies for count in each.latencies]
    fits = all(len(each.latencies) < len(_EDGES) for each in tallies)
    return fits and all(0 <= part <= whole < 2**50 for part, whole in parts)


def _errors(canary: Canary, new: Tally, old: Tally | None) -> Iterator[Breach]:
    own_rate = _error_rate(old) if old else 0
    if _error_rate(new) > own_rate + canary.max_error_rate:
        least, _ = share_bounds(new.errors, new.requests)
        _, own_most = share_bounds(old.errors, old.requests) if old else (0, 0)
        message = f"it failed {new.errors} of {new.requests} requests"
        if old:
            message += f", and the serving revision {old.errors} of {old.requests}"
        message += f" (maxErrorRate is {canary.max_error_rate:g})"
        yield Breach(message, is_significant=least > own_most + canary.max_error_rate)


def _disagreement(canary: Canary, disagreed: float, compared: int) -> Iterator[Breach]:
    if disagreed > canary.max_disagreement * compared:
        least, _ = share_bounds(disagreed, compared)
        message = f"{disagreed / compared:.1%} of {compared} compared answers differ"
        message += f" (maxDisagreement is {canary.max_disagreement:g})"
        yield Breach(message, is_significant=least > canary.max_disagreement)


def _latency(canary: Canary, new: list[int], old: list[int], slack: float) -> Iterator[Breach]:
    def limit(seconds: float) -> float:
        return max(seconds * canary.max_latency_ratio, seconds + _NEGLIGIBLE_SECONDS) + slack

    for name, quantile in _QUANTILES.items():
        seconds = _quantile(new, quantile)
        own_seconds = _quantile(old, quantile)
        if seconds > limit(own_seconds):
            lowest, _ = rank_bounds(quantile, sum(new))
            _, highest = rank_bounds(quantile, sum(old))
            least = _quantile(new, lowest) if lowest else 0
            own_most = _quantile(old, highest) if highest < 1 else math.inf
            message = f"its {name} latency is {_duration(seconds)} against {_duration(own_seconds)}"
            message += f" (maxLatencyRatio is {canary.max_latency_ratio:g})"
            yield Breach(message, is_significant=least > limit(own_most))


def _quantile(counts: list[int], quantile: float) -> float:
    """Interpolated within its bucket."""
    rank = quantile * sum(counts)
    for index, count in enumerate(counts):
        if count and rank <= count:
            return _EDGES[index] + (_EDGES[index + 1] - _EDGES[index]) * rank / count
        rank -= count
    return _EDGES[-1]


def _total(tallies: list[Tally]) -> Tally:
    return Tally(
        requests=sum(each.requests for each in tallies),
        errors=sum(each.errors for each in tallies),
        overloads=sum(each.overloads for each in tallies),
        latencies=list(map(sum, zip_longest(*(each.latencies for each in tallies), fillvalue=0))),
    )


def _without_overloads(tally: Tally) -> Tally:
    return Tally(requests=tally.requests - tally.overloads, errors=tally.errors - tally.overloads)


def _error_rate(tally: Tally) -> float:
    return tally.errors / tally.requests if tally.requests else 0


def _median(tally: Tally) -> float | None:
    return _rounded(_quantile(tally.latencies, 0.5)) if any(tally.latencies) else None


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.1f} s"
