"""The `combine` methods: what each needs of its members' types, and its arithmetic. All pure.

The arrays are stacked: their first axis, which no type mentions, has a place for each request of a group.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ensemble_runtime.errors import LoadError, ModelError, UnavailableError
from ensemble_runtime.graph.axes import has_columns
from ensemble_runtime.graph.labels import align_labels
from ensemble_runtime.graph.nodes import Joint
from ensemble_runtime.graph.scales import common_scale
from ensemble_runtime.signature import ANY, Dim, TensorType
from ensemble_runtime.tensors import DATATYPES, DTYPES, FLOATS, Array

Arrays = dict[int, Array]

_BLOCK_ELEMENTS = 2**16


def joint_of(
    method: str, names: Sequence[str], types: Mapping[int, TensorType], weights: list[float], name: str = ""
) -> Joint:
    """How to join one tensor of each member. `types` is by position in `names`, less any absent member."""
    first = next(iter(types.values()))
    described = "; ".join(f"{names[index]!r} gives {tensor.as_seen()}" for index, tensor in types.items())
    compared = slice(-1 if method == "concat" else None)
    shape = common_shape([tensor.shape[compared] for tensor in types.values()])
    seen = common_shape([tensor.as_seen().shape[compared] for tensor in types.values()])
    axes = {tensor.row_axis for tensor in types.values()} - {None}
    if shape is None or seen is None or len(axes) > 1:
        raise LoadError(f"the members must match in shape, but {described}")
    datatype = _datatype(method, {tensor.datatype for tensor in types.values()})
    if datatype is None:
        raise LoadError(f"`{method}` cannot join these datatypes: {described}")
    on_last_axis = method == "concat" or (method == "vote" and datatype in FLOATS)
    if on_last_axis and not all(map(has_columns, types.values())):
        raise LoadError(f"`{method}` works along a last axis that is not `batch`, but {described}")
    if method == "vote" and on_last_axis and shape[-1] == 1:
        raise LoadError(f"`vote` needs labels, or scores for two classes or more, but {described}")

    aligners: dict[int, Callable[[Array], Array]] = {}
    if method == "concat":
        shape = (*shape, _joined_width(types.values()))
        seen = (*seen, _joined_width(tensor.as_seen() for tensor in types.values()))
        lists = [tensor.labels or () for tensor in types.values()]
        labels = sum(lists, ()) if all(lists) else None
    else:
        labels, aligners = align_labels(names, types)
    name = name or (first.name if len({tensor.name for tensor in types.values()}) == 1 else "output")
    holds = common_scale(method, {names[index]: tensor for index, tensor in types.items()})
    is_json = all(tensor.is_json for tensor in types.values())
    result = TensorType(name, datatype, shape, labels=labels, is_json=is_json, holds=holds, seen_shape=seen)
    axis = axes.pop() if axes else 0 if shape else None
    dtype, ignored = DTYPES[datatype], 1 if method == "concat" else 0
    compute = _vote_shares if method == "vote" and on_last_axis else _METHODS[method]

    def align(index: int, array: Array) -> Array:
        return np.asarray(aligners[index](array) if index in aligners else array, dtype)

    def join(arrays: Arrays) -> Array:
        if len({a.shape[: a.ndim - ignored] for a in arrays.values()}) > 1:
            arrays = _alike_if_empty(arrays, names, axis, ignored)
        some = next(iter(arrays.values()))
        if some.size > _BLOCK_ELEMENTS and method in ("mean", "median", "vote"):
            return _in_blocks(join_block, arrays, dtype, whole_rows=on_last_axis or bool(aligners))
        return join_block(arrays)

    def join_block(arrays: Arrays) -> Array:
        if aligners:
            arrays = {index: align(index, array) for index, array in arrays.items()}
        return np.asarray(compute(arrays, weights), dtype)

    tensors = [types[index].name if index in types else None for index in range(len(names))]
    has_classes = method in ("mean", "median", "vote") and (datatype not in FLOATS or has_columns(result))
    return Joint(result, axis, tensors, join, align, has_classes)


def disagreements(one: Array, other: Array) -> Array:
    """Where two answers name different classes. Floats are scores, with the classes along the last axis."""
    if DATATYPES[one.dtype] in FLOATS:
        one, other = one.argmax(-1), other.argmax(-1)
    return np.asarray(one != other)


def _in_blocks(
    join: Callable[[Arrays], Array], arrays: Arrays, dtype: np.dtype[Any], whole_rows: bool
) -> Array:
    """A block at a time, which bounds the temporary arrays and how long NumPy holds the GIL for strings."""
    shape = next(iter(arrays.values())).shape
    flat = {index: a.reshape(-1, shape[-1]) if whole_rows else a.ravel() for index, a in arrays.items()}
    count = max(_BLOCK_ELEMENTS // shape[-1], 1) if whole_rows else _BLOCK_ELEMENTS
    result = np.empty(next(iter(flat.values())).shape, dtype)
    for start in range(0, len(result), count):
        block = slice(start, start + count)
        result[block] = join({index: array[block] for index, array in flat.items()})
    return result.reshape(shape)


def _joined_width(types: Iterable[TensorType]) -> int:
    widths = [tensor.wire_shape[-1] for tensor in types]
    return ANY if ANY in widths else sum(widths)


def _alike_if_empty(arrays: Arrays, names: Sequence[str], axis: int | None, ignored: int) -> Arrays:
    """With no rows, a model that was not called gives 0 for a size that it would have chosen."""
    if axis is None or any(array.shape[axis + 1] for array in arrays.values()):
        shapes = "; ".join(
            f"{names[index]!r} gave {list(array.shape[1:])}" for index, array in arrays.items()
        )
        raise ModelError(f"the members must match in shape, but {shapes}")
    common = np.max([array.shape for array in arrays.values()], 0)
    return {
        i: a.reshape(*common[: a.ndim - ignored], *a.shape[a.ndim - ignored :]) for i, a in arrays.items()
    }


def common_shape(shapes: Sequence[tuple[Dim, ...]]) -> tuple[Dim, ...] | None:
    """The one shape that all of these can be, or None. A size is more exact than a name, and that than -1."""
    if len({len(shape) for shape in shapes}) > 1:
        return None
    common: list[Dim] = []
    for dims in zip(*shapes, strict=True):
        sizes = {dim for dim in dims if isinstance(dim, int) and dim != ANY}
        if len(sizes) > 1:
            return None
        common.append(sizes.pop() if sizes else next((dim for dim in dims if dim != ANY), ANY))
    return tuple(common)


def _datatype(method: str, datatypes: set[str]) -> str | None:
    if datatypes <= FLOATS:
        return next(iter(datatypes)) if len(datatypes) == 1 else "FP64" if "FP64" in datatypes else "FP32"
    if method in ("mean", "median"):
        return None if "BYTES" in datatypes else "FP64"
    if all("INT" in datatype for datatype in datatypes):
        widest = DATATYPES[np.result_type(*(DTYPES[datatype] for datatype in datatypes))]
        return None if widest in FLOATS else widest
    return next(iter(datatypes)) if len(datatypes) == 1 else None


def _shares(arrays: Arrays, weights: list[float]) -> dict[int, float]:
    total = sum([weights[index] for index in arrays])
    if not total:
        raise UnavailableError("only members with a weight of zero answered")
    return {index: weights[index] / total for index in arrays if weights[index]}


def _wide(array: Array) -> Array:
    """Half floats would lose digits in a sum, and integers would overflow."""
    return array if array.dtype.char in "fd" else array.astype(np.float64)


def _mean(arrays: Arrays, weights: list[float]) -> Array:
    first, *rest = [_wide(arrays[index]) * share for index, share in _shares(arrays, weights).items()]
    return sum(rest, first)


def _median(arrays: Arrays, _: list[float]) -> Array:
    ordered = np.sort(np.stack([_wide(array) for array in arrays.values()]), axis=0)
    middle = ordered[(len(arrays) - 1) // 2] / 2 + ordered[len(arrays) // 2] / 2
    return np.where(np.isnan(ordered[-1]), np.nan, middle)


def _vote_shares(arrays: Arrays, weights: list[float]) -> Array:
    first = next(iter(arrays.values()))
    votes, classes = np.zeros(first.shape), np.arange(first.shape[-1])
    if first.size:
        for index, share in _shares(arrays, weights).items():
            scores = _wide(arrays[index])
            votes += share * (scores.argmax(-1)[..., None] == classes)
            votes[np.isnan(scores).any(-1)] = np.nan  # argmax would count it as a vote
    return votes


def _vote_winner(arrays: Arrays, weights: list[float]) -> Array:
    shares = _shares(arrays, weights)
    labels = np.stack([arrays[index] for index in shares])
    support = sum(share * (labels == arrays[index]) for index, share in shares.items())
    # Rounded, or 0.1 + 0.2 would beat 0.3 and the tie would not go to the earliest member.
    winner = np.round(support, 9).argmax(0, keepdims=True)
    return np.take_along_axis(labels, winner, 0)[0, ...]


def _concat(arrays: Arrays, _: list[float]) -> Array:
    mixed = len({array.dtype for array in arrays.values()}) > 1
    return np.concatenate(
        [_wide(a) if mixed and DATATYPES[a.dtype] in FLOATS else a for a in arrays.values()], -1
    )


def _first(arrays: Arrays, _: list[float]) -> Array:
    return next(iter(arrays.values()))


_METHODS: dict[str, Callable[[Arrays, list[float]], Array]] = {
    "mean": _mean,
    "median": _median,
    "vote": _vote_winner,
    "concat": _concat,
    "fallback": _first,  # between members that have every row; `cascade.py` joins the others
    "all": _first,  # each joint has one member
}
