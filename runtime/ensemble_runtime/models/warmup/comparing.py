"""Whether two answers are the same but for rounding, or for the model's own randomness."""

import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ensemble_runtime.signature import Signature, TensorType
from ensemble_runtime.tensors import FLOATS, Array

_ROUNDING = {"FP16": 2e-2, "BF16": 1e-1}
_SPREAD = 32  # a value may carry the rounding of terms this many times the typical one


def tolerance_of(signature: Signature, computed: float) -> float:
    """That of the type in which the model computes, or of a narrower input or output."""
    return max(computed, *(_ROUNDING.get(t.datatype, 0) for t in (*signature.inputs, *signature.outputs)))


def same(tensor: TensorType, ours: Array, theirs: Array, whole: Array, tolerance: float) -> bool:
    """Whether two answers differ only by rounding. `whole` is the answer for a batch, and gives the scale."""
    if tensor.is_json and (floats := _json_floats(ours, theirs)):
        return same(replace(tensor, datatype="FP64", is_json=False), *floats, floats[0], tolerance)
    if ours.shape != theirs.shape or tensor.datatype not in FLOATS:
        return bool(np.array_equal(ours, theirs))
    differ = _unequal(ours, theirs)
    ours = ours[differ].astype(np.float64)
    theirs = theirs[differ].astype(np.float64)
    sizes = np.maximum(np.abs(ours), np.abs(theirs))
    if not sizes.size or not np.isfinite(sizes).all():
        return not sizes.size
    # Each value is judged by its own size, so that a huge one excuses no other. The floor is for small
    # values, whose rounding comes from larger terms: the tail of a softmax, or a sum that cancels.
    largest = float(np.abs(whole[np.isfinite(whole)]).max(initial=0))
    floor = min(largest, max(1, _SPREAD * np.quantile(sizes, 0.5, method="lower")))
    return bool((np.abs(ours - theirs) <= tolerance * np.maximum(sizes, floor)).all())


def distance(tensor: TensorType, ours: Array, theirs: Array) -> float:
    """The largest difference of two elements. It is infinite where they differ and are not numbers."""
    if tensor.is_json and (floats := _json_floats(ours, theirs)):
        return distance(replace(tensor, datatype="FP64", is_json=False), *floats)
    if ours.shape != theirs.shape or tensor.datatype not in FLOATS:
        return 0.0 if np.array_equal(ours, theirs) else np.inf
    differ = _unequal(ours, theirs)
    gaps = np.abs(ours[differ].astype(np.float64) - theirs[differ].astype(np.float64))
    return float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0))


def noise(tensor: TensorType, answers: Sequence[Array], tolerance: float) -> float:
    """How far answers to the same inputs lie from the first; 0 if that is only rounding."""
    first = answers[0]
    others = [answer for answer in answers[1:] if not same(tensor, first, answer, first, tolerance)]
    return max((distance(tensor, first, answer) for answer in others), default=0.0)


def is_uniform(array: Array, axis: int | None) -> bool:
    """Whether all its rows are the same."""
    return axis is None or bool(np.all((array == array.take([0], axis)) | (array != array)))


def _json_floats(ours: Array, theirs: Array) -> tuple[Array, Array] | None:
    """The floats in two JSON tensors, if they are equal in all else."""

    def apart(texts: Array) -> tuple[object, Array]:
        floats: list[str] = []
        rest = [json.loads(text, parse_float=floats.append) for text in texts.flat]
        return (texts.shape, rest), np.array(floats, np.float64)

    our_rest, our_floats = apart(ours)
    their_rest, their_floats = apart(theirs)
    return (our_floats, their_floats) if our_rest == their_rest else None


def _unequal(ours: Array, theirs: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.asarray((ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs)))
