"""Confidence bounds that hold however often they are looked at.

An ordinary interval is right for one look, and a canary looks every few seconds. These are confidence
sequences: a true share `p` is ruled out once `n * KL(seen, p)` exceeds `log(2 * sqrt(n) / RISK)`. The
Krichevsky-Trofimov mixture of likelihood ratios is then above `1 / RISK`. By Ville's inequality, the chance
that this ever happens to the true share of independent requests is at most `RISK`.
"""

import math
from collections.abc import Callable

RISK = 1e-4  # for each bound. A step rests on seven of them.


def share_bounds(hits: float, count: int) -> tuple[float, float]:
    """The lowest and highest true share that `hits` in `count` leave plausible."""
    if not count:
        return 0, 1
    seen = hits / count
    return _interval(seen, lambda share: _is_plausible(seen, share, count))


def rank_bounds(quantile: float, count: int) -> tuple[float, float]:
    """The quantiles of a sample between which the true `quantile` lies. 0 and 1 mean that it has no bound."""
    return _interval(quantile, lambda seen: _is_plausible(seen, quantile, count))


def _is_plausible(seen: float, share: float, count: int) -> bool:
    divergence = _term(seen, share) + _term(1 - seen, 1 - share)
    return count * divergence <= math.log(2 * math.sqrt(count) / RISK)


def _term(seen: float, share: float) -> float:
    if not seen:
        return 0
    return seen * math.log(seen / share) if share else math.inf


def _interval(centre: float, holds: Callable[[float], bool]) -> tuple[float, float]:
    return _edge(centre, 0, holds), _edge(centre, 1, holds)


def _edge(inside: float, outside: float, holds: Callable[[float], bool]) -> float:
    if holds(outside):
        return outside
    for _ in range(24):
        middle = (inside + outside) / 2
        inside, outside = (middle, outside) if holds(middle) else (inside, middle)
    return outside
