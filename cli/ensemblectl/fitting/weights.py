"""Fit the members' weights to the labels, and judge them on held-out rows. All pure.

The weights minimise the squared error: of the value in a regression, and of the class probabilities (the
Brier score) in a classification. Then the members are dropped, dearest first, that the others can replace.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ensemble_runtime.tensors import Array
from ensemblectl.evaluation.record import Record, probabilities_of
from ensemblectl.fitting.cascade import used

_STANDARD_ERRORS = 1.645  # one-sided, 95%
# A member that lowers the squared error by less than this share adds nothing, however sure that gain is.
_LEAST_GAIN = 0.002
# The share by which held-out rows must show the squared error not to rise, if members are to be dropped.
_TOLERANCE = 0.02
_LEAST_SAVED_SHARE = 0.25  # of the members' compute, for which answers may change and be no better


def fit_weights(record: Record, costs: Mapping[str, float]) -> dict[str, float]:
    """A weight for every member, in hundredths. 0 drops a member, and a median's others all have 1."""
    names = [member.name for member in record.members]
    problem = _LeastSquares(record)
    kept = [index for index in range(len(names)) if problem.is_finite[index]]
    if not kept:
        return record.weights
    for index in sorted(kept, key=lambda index: (-costs[names[index]], -index)):
        others = [other for other in kept if other != index]
        if others and not _is_clearly_lower(problem.losses(kept), problem.losses(others)):
            kept = others
    shares = problem.solve(kept)
    if not shares.any():
        return record.weights
    rounded = (shares / shares.sum()).round(2)
    return dict(zip(names, map(float, rounded > 0 if record.method == "median" else rounded), strict=True))


def is_improvement(
    held_out: Record, weights: Mapping[str, float], costs: Mapping[str, float], max_disagreement: float
) -> bool:
    """Whether these rows show the weights to be better than today's, or no worse with fewer members.

    To be no worse is not reason enough to change many answers. That must also save much.
    """
    old = held_out.combined(used(held_out.weights))
    new = held_out.combined(used(weights))
    old_losses = _losses(held_out, old)
    rise, error = _mean_and_error(_losses(held_out, new) - old_losses)
    has_fewer = len(used(weights)) < len(used(held_out.weights))
    old_cost, new_cost = (sum(costs[name] for name in used(each)) for each in (held_out.weights, weights))
    is_worth_it = (
        held_out.task == "regression"
        or new_cost <= (1 - _LEAST_SAVED_SHARE) * old_cost
        or np.mean(held_out.predictions(new) != held_out.predictions(old)) <= max_disagreement
    )
    allowed_rise = _TOLERANCE * old_losses.mean() if has_fewer and is_worth_it else 0
    if not rise + _STANDARD_ERRORS * error < allowed_rise:
        return False
    if held_out.task == "regression":
        return True
    was_right = held_out.predictions(old) == held_out.labels
    is_right = held_out.predictions(new) == held_out.labels
    gain, error = _mean_and_error(is_right.astype(float) - was_right)
    return gain >= -error


def _mean_and_error(values: Array) -> tuple[float, float]:
    return float(values.mean()), float(values.std() / math.sqrt(len(values)))


def _is_clearly_lower(losses: Array, others: Array) -> bool:
    gain, error = _mean_and_error(others - losses)
    return gain > max(_STANDARD_ERRORS * error, _LEAST_GAIN * others.mean(), 1e-9 * others.max())


class _LeastSquares:
    """In a regression the weights sum to 1. In a classification their sum is free, as `_losses` explains."""

    def __init__(self, record: Record) -> None:
        self._is_regression = record.task == "regression"
        self._targets = _targets(record)
        voting = record.method == "vote"
        values = np.stack([_values(record, member.outputs, voting) for member in record.members])
        self.is_finite = np.isfinite(values).all((1, 2))
        values[~self.is_finite] = 0
        if self._is_regression:  # with a sum of 1, only the members' errors matter, and those are small
            values -= self._targets
            self._targets = np.zeros_like(self._targets)
        self._values = values.reshape(len(values), -1)
        products = self._values @ self._values.T
        # The ridge lets two equal members share a weight, where the system would have no single solution.
        self._products = products + np.diag(products.diagonal() * 1e-9 + 1e-30)
        self._right = np.ones(len(values)) if self._is_regression else self._values @ self._targets.ravel()

    def solve(self, members: Sequence[int]) -> Array:
        """A weight for every member. The one with the most negative weight is left out, until none is."""
        weights = np.zeros(len(self._values))
        active = list(members)
        while active:
            solved = np.linalg.solve(self._products[np.ix_(active, active)], self._right[active])
            if solved.min() >= 0:
                weights[active] = solved / solved.sum() if self._is_regression else solved
                break
            del active[solved.argmin()]
        return weights

    def losses(self, members: Sequence[int]) -> Array:
        joined = (self.solve(members) @ self._values).reshape(self._targets.shape)
        return np.asarray(np.square(joined - self._targets).sum(1))


def _losses(record: Record, outputs: Array) -> Array:
    """Each row's squared error.

    Probabilities are first scaled towards or away from an even guess, by the factor that suits them best.
    That changes no top class. Without it, a member that only guesses would seem to help overconfident ones.
    """
    values = _values(record, outputs, voting=False)
    targets = _targets(record)
    if record.task == "classification":
        values *= max(float(np.vdot(values, targets)), 0) / (float(np.vdot(values, values)) or 1)
    return np.asarray(np.square(values - targets).sum(1))


def _targets(record: Record) -> Array:
    assert record.labels is not None
    if record.task == "regression":
        return record.labels.reshape(len(record), -1).astype(np.float64)
    return _centred_votes(record, record.labels)


def _values(record: Record, outputs: Array, voting: bool) -> Array:
    """A row of numbers for each row: its values, or its class probabilities less those of an even guess."""
    if record.task == "regression":
        return outputs.reshape(len(record), -1).astype(np.float64)
    if voting or not record.has_scores:
        return _centred_votes(record, record.predictions(outputs))
    scores = probabilities_of(outputs, record.has_logits)
    return np.asarray(scores - scores.mean(1, keepdims=True))


def _centred_votes(record: Record, classes: Array) -> Array:
    count = len(record.classes)
    return np.asarray((classes[:, None] == np.arange(count)) - 1 / count)
