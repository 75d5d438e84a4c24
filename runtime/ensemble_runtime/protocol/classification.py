"""Triton's `classification` extension: the top classes of each row, as `value:index[:label]`."""

import asyncio
import math
from collections.abc import Iterable, Iterator

import numpy as np

from ensemble_runtime.errors import InvalidError, TooLargeError
from ensemble_runtime.limits import STRINGS
from ensemble_runtime.signature import ANY, TensorType
from ensemble_runtime.spec.labels import holds_class_numbers
from ensemble_runtime.tensors import FLOATS, Array, Tensors

# The most work in one step. More than one step's worth is done on a thread.
_STEP_SCORES, _STEP_TEXTS = 2**18, 2**10
_SORTED_SCORES = 2**10  # for fewer than this, a full sort is quicker than a selection


def check_classifiable(tensor: TensorType) -> None:
    if tensor.datatype in ("BYTES", "BOOL"):
        raise InvalidError(f"output {tensor.name!r}: `classification` needs scores, but it is {tensor}")
    if tensor.labels and holds_class_numbers(
        len(tensor.labels), datatype=tensor.datatype, shape=tensor.shape
    ):
        raise InvalidError(
            f"output {tensor.name!r}: `classification` needs scores, but {tensor} holds class numbers; "
            "ask for it as it is, and look them up in the metadata's `labels`"
        )


async def top_classes(wanted: Iterable[tuple[TensorType, int]], stacked: Tensors) -> Tensors:
    """The outputs of a group of requests, with so many classes in place of each of these."""
    classes = {t.name: await _classified(t, stacked[t.name], top) for t, top in wanted if t.name in stacked}
    return stacked | classes


async def _classified(tensor: TensorType, array: Array, top: int) -> Array:
    """A large tensor is done on a thread a step at a time, so that cancelling it stops the work."""
    axis = _row_axis(tensor)
    rows = array[:, None] if axis is None else np.moveaxis(array, axis + 1, 1)
    requests, count = rows.shape[:2]
    rows = rows.reshape(requests * count, *rows.shape[2:])
    top = min(top, math.prod(rows.shape[1:]))
    if count * top > STRINGS:
        raise TooLargeError(
            f"output {tensor.name!r}: the top {top:,} classes of {count:,} rows are more than the limit "
            f"of {STRINGS:,} BYTES elements in one message; ask for fewer classes, or send fewer rows"
        )
    texts = np.empty(len(rows) * top, object)
    steps = _steps(tensor, rows, top)
    is_long = array.size > _STEP_SCORES or texts.size > _STEP_TEXTS
    done = 0
    while done < texts.size:
        part = await asyncio.to_thread(next, steps) if is_long else next(steps)
        texts[done : done + len(part)] = part
        done += len(part)
    return texts.reshape(requests, top) if axis is None else texts.reshape(requests, count, top)


def _row_axis(tensor: TensorType) -> int | None:
    """Without `batch`, rows lie along the first axis. None means one row, as in [3], [1, 3] or [3, 1, 1]."""
    if tensor.batch_axis is not None or len(tensor.shape) < 2:
        return tensor.batch_axis
    if tensor.row_axis is not None:
        return tensor.row_axis
    first, *rest = tensor.wire_shape
    return 0 if first == ANY or (first != 1 and set(rest) != {1}) else None


def _steps(tensor: TensorType, rows: Array, top: int) -> Iterator[list[bytes]]:
    width = math.prod(rows.shape[1:])
    classes = rows.shape[-1] if rows.ndim > 1 else 1
    labels = tensor.labels or ()
    form = "{:f}:{}" if tensor.datatype in FLOATS else "{:d}:{}"

    def text(value: float, place: int) -> bytes:
        label = f":{labels[place % classes]}" if place % classes < len(labels) else ""
        return (form.format(value, place) + label).encode()

    count = max(min(_STEP_SCORES // width, _STEP_TEXTS // top), 1)
    for start in range(0, len(rows), count):
        scores = rows[start : start + count].reshape(-1, width)
        places = best_places(scores, top)
        values = np.take_along_axis(scores, places, 1).ravel()
        places = places.ravel()
        for at in range(0, len(places), _STEP_TEXTS):
            part = slice(at, at + _STEP_TEXTS)
            yield list(map(text, values[part].tolist(), places[part].tolist()))


def best_places(scores: Array, count: int) -> Array:
    """The places of each row's highest scores, in order."""
    if scores.dtype.kind in "iu":
        return _smallest(~scores, count)  # which reverses the order of integers of either sign
    # NumPy sorts 16-bit floats slowly, if at all.
    return _smallest(-(scores.astype(np.float32) if scores.itemsize == 2 else scores), count)


def _smallest(keys: Array, count: int) -> Array:
    """The places of each row's smallest keys, in order. Ties go to the lower index, and NaN comes last."""
    if keys.size < _SORTED_SCORES or 2 * count > keys.shape[1]:
        return np.argsort(keys, axis=1, kind="stable")[:, :count]
    bound = np.partition(keys, count - 1, axis=1)[:, count - 1 : count]
    chosen = keys <= bound
    # Where the bound is tied or is NaN, that chose too many or none.
    unsettled = np.count_nonzero(chosen, axis=1) != count
    if unsettled.any():
        chosen[unsettled] = _break_ties(keys[unsettled], bound[unsettled], count)
    places = np.flatnonzero(chosen).reshape(-1, count) % keys.shape[1]
    order = np.argsort(np.take_along_axis(keys, places, 1), axis=1, kind="stable")
    return np.take_along_axis(places, order, 1)


def _break_ties(keys: Array, bound: Array, count: int) -> Array:
    tied = (keys == bound) | (np.isnan(keys) & np.isnan(bound))
    smaller = (keys < bound) | (~np.isnan(keys) & np.isnan(bound))
    room = count - np.count_nonzero(smaller, axis=1, keepdims=True)
    return np.asarray(smaller | (tied & (tied.cumsum(1, np.int32) <= room)))
