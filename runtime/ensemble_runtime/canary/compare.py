"""How much of a copy's answer disagrees. It picks each output's rule from `graph/differences.py`."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from ensemble_runtime.errors import ServingError
from ensemble_runtime.graph.differences import Kind, Rule, is_one_number, kind_of
from ensemble_runtime.graph.scales import known_scale
from ensemble_runtime.signature import Signature, TensorType
from ensemble_runtime.tensors import Array, Tensors

_ROUNDING = 1e-6  # floats this close agree, however small they are
_SUM_TOLERANCE = 0.01  # of probabilities in half precision
_WEIGHT = 0.05  # of the newest answers, in an output's typical size


class Comparison:
    def __init__(self, signature: Signature, tolerance: float) -> None:
        self._types = {t.name: replace(t, holds=known_scale(t) or t.holds) for t in signature.outputs}
        self._tolerance = tolerance
        self._typical: dict[str, Array] = {}  # the size of each output's vectors, or of each column's numbers

    def disagreed(self, serving: Tensors, candidate: Tensors, classified: Collection[str] = ()) -> float:
        """The sum, over the requests of these stacked answers, of the share of each that disagrees.

        The `classified` outputs have the texts of Triton's `classification` in place of their scores.
        """
        worst: Array | float = 0.0
        for name, ours in serving.items():
            theirs = candidate.get(name)
            if theirs is None or theirs.shape != ours.shape:
                return len(ours)
            if not ours.size:
                continue
            if name in classified:
                differences = _top_classes(ours) != _top_classes(theirs)
            else:
                try:
                    differences = self._differences(self._types[name], ours, theirs)
                except ServingError:  # what should be JSON is not
                    differences = ours != theirs
            worst = np.maximum(worst, differences.reshape(len(ours), -1).mean(1))
        return float(np.sum(worst))

    def _differences(self, tensor: TensorType, ours: Array, theirs: Array) -> Array:
        kind = _kind(tensor, ours)
        differences = self._rule(tensor, kind, ours).differences(ours, theirs)
        if kind == "class" and tensor.holds == "probabilities" and not is_one_number(tensor):
            # Several classes may be true at once, and then the top one is only part of the answer.
            differences |= ~_sums_to_one(ours) & ((ours > 0.5) != (theirs > 0.5)).any(-1)
        if _is_table(tensor, ours) and differences.size == ours.size:
            # By its share of the cells, one wrong column among many would always be within the limit.
            return np.asarray(differences.reshape(ours.shape).any(-1))
        return differences

    def _rule(self, tensor: TensorType, kind: Kind, ours: Array) -> Rule:
        if kind not in ("number", "vector"):
            return Rule(tensor, kind, max_share=self._tolerance)
        # A value that happens to be near zero is held to the typical one's tolerance.
        values = np.nan_to_num(ours.astype(np.float64), posinf=0, neginf=0)
        if kind == "vector" and not is_one_number(tensor):
            size = np.median(np.linalg.norm(values, axis=-1))
        else:  # each column may have its own unit
            size = np.median(np.abs(values), axis=(0, 1) if _is_table(tensor, ours) else None)
        typical = self._typical.get(tensor.name, size)
        self._typical[tensor.name] = typical + (size - typical) * _WEIGHT
        return Rule(tensor, kind, np.maximum(self._tolerance * typical, _ROUNDING), max_share=self._tolerance)


def _kind(tensor: TensorType, ours: Array) -> Kind:
    """A new model is not expected to give the old one's values, so an output is never held to two rules."""
    kind = kind_of(tensor)
    if kind != "class or vector":
        return kind
    return "class" if ours.min() >= 0 and _sums_to_one(ours).all() else "vector"


def _sums_to_one(scores: Array) -> Array:
    return np.asarray(np.abs(scores.astype(np.float32, copy=False).sum(-1) - 1) < _SUM_TOLERANCE)


def _is_table(tensor: TensorType, stacked: Array) -> bool:
    """Whether it is rows with a fixed number of columns, such as a regression's targets."""
    shape = tensor.wire_shape
    return len(shape) == 2 and tensor.row_axis != 1 and stacked.shape[2:] == (shape[1],)


def _top_classes(texts: Array) -> Array:
    """Each text is `value:index[:label]`, and the best is first."""
    return np.array([int(text.split(b":")[1]) for text in texts[..., 0].flat])
