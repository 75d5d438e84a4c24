"""When two answers to one request differ. The audit, a canary and `fit` all count by these rules. Pure."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from ensemble_runtime.graph.axes import has_columns
from ensemble_runtime.graph.combine import disagreements
from ensemble_runtime.graph.margins import is_second_class
from ensemble_runtime.json_values import decode_values
from ensemble_runtime.signature import TensorType
from ensemble_runtime.tensors import FLOATS, Array

# `class or vector` is for a list of floats that may be either, and so must pass as both.
Kind: TypeAlias = Literal["class", "vector", "class or vector", "number", "json", "exact"]
MIN_COSINE = 0.98
JSON_TOLERANCE = 0.05  # for a float inside JSON, such as an entity's score or the edge of a box


def kind_of(tensor: TensorType) -> Kind:
    """What an output's answers are, as far as its type shows."""
    if tensor.datatype not in FLOATS:
        return "json" if tensor.is_json else "exact"
    if tensor.name == "embedding":
        return "vector"
    if tensor.name == "prediction":  # a tabular regression
        return "number"
    if is_one_number(tensor):  # a reranker's `score` may be a probability, but callers sort by it
        return "class" if tensor.holds == "probabilities" and tensor.name != "score" else "number"
    return "class" if tensor.labels or tensor.holds in ("probabilities", "logits") else "class or vector"


@dataclass(frozen=True)
class Rule:
    """How the answers of one output are compared."""

    tensor: TensorType
    kind: Kind
    max_error: float | Array = 0.0  # by which a number may move, in its own units; or one for each column
    min_cosine: float = MIN_COSINE  # between two vectors
    # If given, a number, a float in JSON or a whole vector may also move by this share of its size.
    # A vector is then held to that and `max_error`, so that its length counts as well as its direction.
    max_share: float | None = None

    def differs(self, one: Array, other: Array) -> bool:
        """Whether any row of the two arrays differs."""
        return one.shape != other.shape or bool(one.size and self.differences(one, other).any())

    def differences(self, one: Array, other: Array) -> Array:
        """For two arrays of one shape, whether each value differs, or each vector along the last axis."""
        if self.kind == "json":
            share = JSON_TOLERANCE if self.max_share is None else self.max_share
            values, others = (decode_values(self.tensor.name, each).ravel() for each in (one, other))
            return np.array([not _is_close(*pair, share) for pair in zip(values, others, strict=True)])
        if self.kind == "exact" or self.tensor.datatype not in FLOATS:
            return np.asarray(one != other)
        one, other = one.astype(np.float64), other.astype(np.float64)
        if self.kind == "number" or is_one_number(self.tensor):
            one, other = one[..., None], other[..., None]
        found = ((np.isnan(one) != np.isnan(other)) | (np.isposinf(one) != np.isposinf(other))).any(-1)
        if self.kind in ("class", "class or vector"):
            found |= self._other_classes(one, other)
        if self.kind == "number" or (self.kind != "class" and self.max_share is not None):
            found |= self._far_apart(one, other)
        elif self.kind != "class":
            found |= cosines(one, other) < self.min_cosine
        return np.asarray(found)

    def _other_classes(self, one: Array, other: Array) -> Array:
        if is_one_number(self.tensor):
            one, other = (is_second_class(scores[..., 0], self.tensor) for scores in (one, other))
        return disagreements(one, other)

    def _far_apart(self, one: Array, other: Array) -> Array:
        with np.errstate(all="ignore"):
            is_same = (one == other) | (np.isnan(one) & np.isnan(other))
            distances = np.linalg.norm(np.where(is_same, 0, one - other), axis=-1)
            sizes = np.linalg.norm(np.where(np.isfinite(one), one, 0), axis=-1)
        return np.asarray(~(distances <= np.maximum(self.max_error, (self.max_share or 0) * sizes)))


def cosines(one: Array, other: Array) -> Array:
    """Along the last axis. Where a vector has no direction, it is 1 for an equal one and 0 for any other."""
    one, other = one.astype(np.float64), other.astype(np.float64)
    with np.errstate(all="ignore"):
        found = (one * other).sum(-1) / (np.linalg.norm(one, axis=-1) * np.linalg.norm(other, axis=-1))
    return np.where(np.isfinite(found), found, np.isclose(one, other, equal_nan=True).all(-1))


def is_one_number(tensor: TensorType) -> bool:
    return tensor.datatype in FLOATS and (not has_columns(tensor) or tensor.as_seen().shape[-1] == 1)


def _is_close(one: Any, other: Any, share: float) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_is_close(one[key], other[key], share) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(
            _is_close(*pair, share) for pair in zip(one, other, strict=True)
        )
    if {type(one), type(other)} in ({float}, {float, int}):  # as `max(0, score)` gives either
        return bool(abs(one - other) <= share * max(abs(one), abs(other), 1))
    return bool(one == other)
