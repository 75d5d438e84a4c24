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
    max_error: float = 0.0  # by which a number may move, in its own units
    min_cosine: float = MIN_COSINE  # between two vectors

    def differs(self, one: Array, other: Array) -> bool:
        """Whether any row of the two arrays differs."""
        if one.shape != other.shape:
            return True
        if not one.size:
            return False
        if self.kind == "json":
            values, others = (decode_values(self.tensor.name, each).ravel() for each in (one, other))
            return not all(map(_is_close, values, others))
        if self.kind == "exact" or self.tensor.datatype not in FLOATS:
            return bool((one != other).any())
        one, other = one.astype(np.float64), other.astype(np.float64)
        if self.kind == "number":
            return not np.allclose(one, other, rtol=0, atol=self.max_error, equal_nan=True)
        if (np.isnan(one) != np.isnan(other)).any():
            return True
        if self.kind != "vector" and self._has_other_class(one, other):
            return True
        return self.kind != "class" and bool((cosines(one, other) < self.min_cosine).any())

    def _has_other_class(self, one: Array, other: Array) -> bool:
        if is_one_number(self.tensor):
            one, other = is_second_class(one, self.tensor), is_second_class(other, self.tensor)
        return bool(disagreements(one, other).any())


def cosines(one: Array, other: Array) -> Array:
    """Along the last axis. Where a vector has no direction, it is 1 for an equal one and 0 for any other."""
    one, other = one.astype(np.float64), other.astype(np.float64)
    with np.errstate(all="ignore"):
        found = (one * other).sum(-1) / (np.linalg.norm(one, axis=-1) * np.linalg.norm(other, axis=-1))
    return np.where(np.isfinite(found), found, np.isclose(one, other, equal_nan=True).all(-1))


def is_one_number(tensor: TensorType) -> bool:
    return tensor.datatype in FLOATS and (not has_columns(tensor) or tensor.as_seen().shape[-1] == 1)


def _is_close(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_is_close(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_is_close, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return abs(one - other) <= JSON_TOLERANCE * max(abs(one), abs(other), 1)
    return bool(one == other)
