"""The measures of quality: each one's value on a record's labels, and how two answers differ. All pure."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ensemble_runtime.errors import InvalidError
from ensemble_runtime.tensors import Array
from ensemblectl.evaluation import intervals
from ensemblectl.evaluation.intervals import Estimate
from ensemblectl.evaluation.meaning import are_probabilities
from ensemblectl.evaluation.record import Record, Task, probabilities_of

_LEAST_PROBABILITY = 1e-7  # about FP32's precision. A probability of 0 would make the log loss infinite


class Score(NamedTuple):
    value: float
    rows: Array  # each row's influence on the value; for accuracy, whether the row is right


class Measure(NamedTuple):
    name: str
    task: Task
    higher_is_better: bool
    score: Callable[[Record, Array, Array], Score]  # from a record, some outputs and the right answers
    interval: Callable[[float, Array], Estimate]

    def estimate(self, score: Score) -> Estimate:
        return self.interval(*score)

    def difference(self, first: Score, second: Score) -> Estimate:
        """The first less the second. They are paired by row, so what both get right or wrong cancels."""
        if first.rows.dtype == bool:
            return intervals.share_difference(first.rows, second.rows)
        return intervals.normal(first.value - second.value, first.rows - second.rows)

    def verdict(self, difference: Estimate) -> str:
        """Whether the first is `better` or `worse`, or the rows leave that `unclear`."""
        gain = difference if self.higher_is_better else difference.negated()
        return "better" if gain.low > 0 else "worse" if gain.high < 0 else "unclear"


def _accuracy(record: Record, outputs: Array, labels: Array) -> Score:
    right = record.predictions(outputs) == labels
    return Score(float(right.mean()), right)


def _log_loss(record: Record, outputs: Array, labels: Array) -> Score:
    given = _probabilities(record, outputs, "log-loss")[np.arange(len(labels)), labels]
    losses = -np.log(np.maximum(given, _LEAST_PROBABILITY))
    return Score(float(losses.mean()), losses)


def _auc(record: Record, outputs: Array, labels: Array) -> Score:
    """The area under the ROC curve. A row's influence is DeLong's: how much of the other class it beats."""
    if len(record.classes) != 2:
        raise InvalidError(f"auc is for two classes, but the service has {len(record.classes)}")
    if min(np.bincount(labels, minlength=2)) < 2:
        raise InvalidError("auc needs at least two rows of each class")
    scores, is_positive = _probabilities(record, outputs, "auc")[:, 1], labels == 1
    positives, negatives = scores[is_positive], scores[~is_positive]
    beaten = np.empty(len(labels))
    beaten[is_positive] = _share_below(negatives, positives)
    beaten[~is_positive] = 1 - _share_below(positives, negatives)
    area = float(beaten[is_positive].mean())
    return Score(area, (beaten - area) * len(labels) / np.where(is_positive, len(positives), len(negatives)))


def _share_below(others: Array, scores: Array) -> Array:
    """For each score, the share of `others` below it. A tie counts as half."""
    ordered = np.sort(others)
    return (ordered.searchsorted(scores, "left") + ordered.searchsorted(scores, "right")) / (2 * len(others))


def _probabilities(record: Record, outputs: Array, measure: str) -> Array:
    """A column for each class."""
    if not record.has_scores:
        raise InvalidError(f"{measure} needs scores, but output {record.type.name!r} gives only a class")
    # A vote's members may give logits.
    return probabilities_of(outputs, record.has_logits or not are_probabilities(outputs.astype(np.float64)))


def _errors(record: Record, outputs: Array, labels: Array) -> Array:
    return np.asarray(record.predictions(outputs) - labels).reshape(len(labels), -1)


def _rmse(record: Record, outputs: Array, labels: Array) -> Score:
    squares = np.square(_errors(record, outputs, labels)).mean(1)
    root = float(np.sqrt(squares.mean()))
    return Score(root, squares / (2 * root or 1))


def _mae(record: Record, outputs: Array, labels: Array) -> Score:
    sizes = np.abs(_errors(record, outputs, labels)).mean(1)
    return Score(float(sizes.mean()), sizes)


# The first of each task is its default.
MEASURES = {
    measure.name: measure
    for measure in (
        Measure("accuracy", "classification", True, _accuracy, lambda _, right: intervals.share(right)),
        Measure("auc", "classification", True, _auc, intervals.fraction),
        Measure("log-loss", "classification", False, _log_loss, intervals.positive),
        Measure("rmse", "regression", False, _rmse, intervals.positive),
        Measure("mae", "regression", False, _mae, intervals.positive),
    )
}


def measure_for(record: Record, name: str | None = None) -> Measure:
    fitting = [measure.name for measure in MEASURES.values() if measure.task == record.task]
    if name and name not in fitting:
        raise InvalidError(f"{name} is no measure of a {record.task}; choose from {', '.join(fitting)}")
    if name in ("auc", "log-loss") and record.labels is None:
        raise InvalidError(f"{name} needs the right answers; name their column with --label")
    return MEASURES[name or fitting[0]]
