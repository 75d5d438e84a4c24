"""The test that keeps the disagreement within its bound. All pure.

Each candidate gets an exact binomial test on held-out rows. The candidates are tested in an order that was
fixed without those rows, and testing stops at the first that fails. To accept a bad candidate, the test must
then have passed the first bad one in the order, so trying many costs no confidence. This is known as
fixed-sequence testing.
"""

import math
from collections.abc import Iterable

import numpy as np

from ensemble_runtime.tensors import Array

RISK = 0.05  # the chance that the bound is broken


def allowed_disagreements(rows: int, bound: float, risk: float) -> int:
    """The most disagreements among `rows` that show a rate of at most `bound`. -1 if even none would not."""
    log_chance = rows * math.log1p(-bound)  # of exactly `count`, if the rate were the bound itself
    total = 0.0
    for count in range(rows):
        total += math.exp(log_chance)
        if total > risk:
            return count - 1
        log_chance += math.log((rows - count) / (count + 1) * bound / (1 - bound))
    return rows - 1


def holds(differs: Array, keys: Array, bound: float, risk: float) -> bool:
    """Rows with equal `keys` count once as evidence, but one that differs counts as often as it came."""
    _, firsts = np.unique(keys, return_index=True)
    count = max(differs[firsts].sum(), differs.sum() * len(firsts) / len(differs))
    return bool(count <= allowed_disagreements(len(firsts), bound, risk))


def rows_needed(bound: float, risk: float) -> int:
    """The fewest held-out rows on which a candidate can pass."""
    return math.ceil(math.log(risk) / math.log1p(-bound))


def count_passing(disagreements: Iterable[float], allowed: float) -> int:
    """How many candidates pass before the first that fails."""
    passed = 0
    for count in disagreements:
        if count > allowed:
            break
        passed += 1
    return passed
