"""Which rows a manifest answers otherwise than it should, by the user's tolerances. All pure."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from ensemble_runtime.errors import ServingError
from ensemble_runtime.graph.differences import Kind, Rule, cosines, kind_of
from ensemble_runtime.signature import TensorType
from ensemble_runtime.tensors import Array, Tensors

Answers: TypeAlias = Mapping[int, Tensors | ServingError]  # by row


class MaxError(NamedTuple):
    """By how much a number may move."""

    size: float
    is_relative: bool  # to the standard deviation of the original's answers


@dataclass(frozen=True)
class Tolerances:
    max_disagreement: float
    min_cosine: float
    max_error: MaxError


class Evidence(NamedTuple):
    differs: Array  # for each row
    extremes: Sequence[float | None]  # for each rule: a vector's least cosine, or a number's furthest move

    @property
    def share(self) -> float:
        return float(self.differs.mean())


def rule_for(
    tensor: TensorType, kind: Kind | None, answers: Iterable[Tensors], tolerances: Tolerances
) -> Rule:
    """`answers` are the original's, on rows that are not held out."""
    kind = kind or kind_of(tensor)
    max_error = tolerances.max_error.size
    if kind == "number" and tolerances.max_error.is_relative:
        max_error *= _spread([answer[tensor.name] for answer in answers])
    return Rule(tensor, kind, max_error, tolerances.min_cosine)


def differing(rules: Sequence[Rule], expected: Mapping[int, Tensors], answers: Answers) -> Array:
    """For each of the answers, whether it is an error or any output differs."""

    def differs(answer: Tensors | ServingError, other: Tensors) -> bool:
        if isinstance(answer, ServingError):
            return True
        return any(rule.differs(answer[rule.tensor.name], other[rule.tensor.name]) for rule in rules)

    return np.array([differs(answer, expected[row]) for row, answer in answers.items()], bool)


def evidence_of(rules: Sequence[Rule], expected: Mapping[int, Tensors], answers: Answers) -> Evidence:
    return Evidence(
        differing(rules, expected, answers), [_extreme(rule, expected, answers) for rule in rules]
    )


def _extreme(rule: Rule, expected: Mapping[int, Tensors], answers: Answers) -> float | None:
    name = rule.tensor.name
    pairs = [
        (answer[name], expected[row][name]) for row, answer in answers.items() if isinstance(answer, dict)
    ]
    pairs = [(one, other) for one, other in pairs if one.shape == other.shape and one.size]
    if pairs and rule.kind == "vector":
        return min(float(cosines(*pair).min()) for pair in pairs)
    if pairs and rule.kind == "number":
        return max(float(np.nan_to_num(np.abs(one.astype(np.float64) - other)).max()) for one, other in pairs)
    return None


def _spread(arrays: Sequence[Array]) -> float:
    """Where a row has several numbers, each in units of its own, the least of their standard deviations."""
    if len({array.shape for array in arrays}) > 1:
        arrays = [np.concatenate([array.ravel() for array in arrays])[:, None]]
    else:
        arrays = [array.reshape(1, -1) for array in arrays]
    spreads = np.ma.masked_invalid(np.concatenate(arrays).astype(np.float64)).std(0).compressed()
    return float(min(spreads[spreads > 0], default=0.0))
