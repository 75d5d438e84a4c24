"""From output tensors to answers, which are dicts with a value for each output. See also `records.py`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import orjson

from ensemble_runtime import limits
from ensemble_runtime.errors import ModelError, TooLargeError
from ensemble_runtime.json_values import decode_values
from ensemble_runtime.protocol.classification import best_places
from ensemble_runtime.protocol.files import data_url
from ensemble_runtime.protocol.records import Part
from ensemble_runtime.signature import Signature, TensorType
from ensemble_runtime.spec.labels import holds_class_numbers
from ensemble_runtime.tensors import DATATYPES, FLOATS, Array, Tensors

Answer: TypeAlias = dict[str, Any]

TOP = 5
_STEP_ANSWERS = 256
_STEP_SCORES = 2**16  # are ranked at a time, which lets another thread have the GIL in between


def encode_records(
    signature: Signature, parts: Sequence[Part], outputs: Sequence[Tensors], top: int = TOP
) -> list[Answer]:
    """An answer for each record, in plain Python values, from the outputs of each of their parts."""
    plain: list[Answer] = orjson.loads(dumps(answers_of(signature, parts, outputs, top)))
    return plain


def answers_of(
    signature: Signature, parts: Sequence[Part], outputs: Sequence[Tensors], top: int = TOP
) -> list[Answer]:
    """As `encode_records`, but only for `dumps`: arrays of numbers are left as they are."""
    for tensor in signature.outputs:
        if tensor.labels and len(parts) > 1:  # the limit is for the request, however many calls it took
            arrays = [own[tensor.name] for own in outputs if tensor.name in own]
            scores = sum(array.size for array in arrays if holds_scores(tensor, array))
            _check_top(tensor.name, scores // len(tensor.labels), min(top, len(tensor.labels)))
    answers: list[Answer] = [{}] * sum(len(part.places) for part in parts)
    for part, own in zip(parts, outputs, strict=True):
        stacked = {name: array[None] for name, array in own.items()}
        rows = stacked_answers(
            signature.outputs, stacked, 1, None if part.is_whole else len(part.places), top
        )
        for place, answer in zip(part.places, rows, strict=True):
            answers[place] = answer
    return answers


def stacked_answers(
    types: Iterable[TensorType], stacked: Tensors, calls: int, rows_each: int | None, top: int
) -> list[Answer]:
    """From the outputs of like calls, on a new first axis. Without rows, a call has one answer."""
    answers: list[Answer] = [{} for _ in range(calls if rows_each is None else calls * rows_each)]
    for tensor in types:
        array = stacked.get(tensor.name)
        if array is None:  # it was not asked for, or a quorum went without it
            continue
        if rows_each is not None:
            array = _by_row(tensor, array, rows_each)
        for answer, value in zip(answers, _values(tensor, array, top), strict=True):
            answer[tensor.name] = value
    return answers


def dumps(value: Any) -> bytes:
    """A float has the fewest digits that its own datatype needs. NaN and the infinities become null."""
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def dumps_to_keep(value: Any) -> bytes:
    """For one of many values. Unlike this copy, orjson's result holds kilobytes however short it is."""
    return memoryview(dumps(value)).tobytes()


def dumps_list(values: Sequence[Any]) -> bytes:
    """In steps, which lets another thread have the GIL. A step for each would cost kilobytes for each."""
    steps = range(0, len(values), _STEP_ANSWERS)
    return b"[%b]" % b",".join([dumps(values[start : start + _STEP_ANSWERS])[1:-1] for start in steps])


def holds_scores(tensor: TensorType, array: Array) -> bool:
    """By the declared shape, since there may happen to be as many rows or tokens as there are classes."""
    if not tensor.labels or tensor.datatype in ("BYTES", "BOOL"):
        return False
    if tensor.datatype not in FLOATS:
        return not holds_class_numbers(len(tensor.labels), datatype=tensor.datatype, shape=tensor.shape)
    has_columns = bool(tensor.shape) and tensor.row_axis != len(tensor.shape) - 1
    return has_columns and array.shape[-1:] == (len(tensor.labels),)


def _by_row(tensor: TensorType, stacked: Array, rows_each: int) -> Array:
    axis = tensor.row_axis
    if axis is None or stacked.shape[axis + 1 : axis + 2] != (rows_each,):
        raise ModelError(
            f"output {tensor.name!r} has the shape {list(stacked.shape[1:])} for {rows_each} rows"
        )
    array = np.moveaxis(stacked, axis + 1, 1) if axis else stacked
    return array.reshape(len(array) * rows_each, *array.shape[2:])


def _values(tensor: TensorType, array: Array, top: int) -> Iterable[Any]:
    """One for each place on the first axis."""
    labels = tensor.labels or ()
    if tensor.is_json:
        decode_values(tensor.name, array)  # a text that is not JSON must not break out of its place
        return _mapped(orjson.Fragment, array)
    if array.dtype.hasobject:
        return _mapped(data_url if tensor.media else _text, array)
    if DATATYPES[array.dtype] == "BF16":
        array = array.astype(np.float32)
    if array.ndim > 1 and holds_scores(tensor, array):
        return _nested(_ranked(tensor.name, labels, array.reshape(-1, len(labels)), top), array.shape[:-1])
    if labels and array.dtype.kind in "iu":
        return _mapped(lambda number: labels[number] if 0 <= number < len(labels) else number, array)
    return np.require(array, requirements=["C", "A"])  # orjson writes no other kind


def _mapped(function: Callable[[Any], Any], array: Array) -> list[Any]:
    return _nested(list(map(function, array.ravel().tolist())), array.shape)


def _nested(flat: list[Any], shape: tuple[int, ...]) -> list[Any]:
    return flat if len(shape) == 1 else np.fromiter(flat, object, len(flat)).reshape(shape).tolist()


def _text(value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return data_url(value)


def _ranked(name: str, labels: Sequence[str], rows: Array, top: int) -> list[dict[str, Any]]:
    top = min(top, len(labels))
    _check_top(name, len(rows), top)
    ranked = []
    step = max(_STEP_SCORES // len(labels), 1)
    for start in range(0, len(rows), step):
        scores = rows[start : start + step]
        places = best_places(scores, top)
        # Through JSON, a float keeps the digits of its own datatype, and NaN becomes None.
        best = orjson.loads(dumps(scores[np.arange(len(scores))[:, None], places]))
        has_label = (scores == scores).any(axis=1).tolist()
        for own, values, is_known in zip(places.tolist(), best, has_label, strict=True):
            names = [labels[place] for place in own]
            by_name = dict(zip(names, values, strict=True))
            if len(by_name) < top:
                by_name = _with_repeats(names, own, values)
            ranked.append({"label": names[0] if is_known else None, "scores": by_name})
    return ranked


def _check_top(name: str, rows: int, top: int) -> None:
    if rows * top > limits.RECORD_VALUES:
        raise TooLargeError(
            f"output {name!r}: the top {top:,} classes of {rows:,} rows are more than the limit of "
            f"{limits.RECORD_VALUES:,} values; lower `top`, or send fewer rows"
        )


def _with_repeats(names: list[str], places: list[int], values: list[Any]) -> dict[str, Any]:
    """Classes may share a name, as ImageNet's two cranes do. The later ones get their numbers too."""
    scores: dict[str, Any] = {}
    for name, place, value in zip(names, places, values, strict=True):
        scores[f"{name} ({place})" if name in scores else name] = value
    return scores
