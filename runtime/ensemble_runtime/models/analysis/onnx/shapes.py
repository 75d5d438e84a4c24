"""The shapes of a node's outputs. ONNX's own inference gives most, but cannot compute with symbolic sizes."""

import math
from collections.abc import Callable, Sequence

from ensemble_runtime.models.analysis.onnx.operation import Operation
from ensemble_runtime.models.analysis.sizes import Shape, Size, depends_on_rows, quotient, result_of
from ensemble_runtime.models.analysis.values import ROW_NUMBER, MixedError

_NO_END = 2**31 - 1  # exporters write a slice with no end as the largest 32-bit or 64-bit number


def broadcast(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    result: list[Size] = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        unlike = sorted(set(sizes) - {1}, key=repr) or [1]
        fixed = [size for size in unlike if isinstance(size, int)]
        if len(unlike) == 1:
            result.append(unlike[0])
        elif fixed and not any(map(depends_on_rows, unlike)):
            result.append(fixed[0])
        else:
            result.append(result_of("broadcast", *unlike))
    return tuple(result)


def slices(op: Operation) -> dict[int, tuple[Size, Size, Size]]:
    """The start, end and step along each axis of which a Slice does not take all."""
    starts = op.setting(1, "starts") or []
    ends = op.setting(2, "ends") or []
    axes = op.axes(3) or range(len(starts))
    steps = op.setting(4) or [1] * len(starts)
    found = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        to_the_end = end == op.first.shape[axis] or (isinstance(end, int) and end >= _NO_END)
        if not (start == 0 and to_the_end and step == 1):
            found[axis % op.first.rank] = start, end, step
    return found


def _slice(op: Operation) -> Shape:
    shape = list(op.first.shape)
    for axis, bounds in slices(op).items():
        size = shape[axis]
        fixed = [bound for bound in bounds if isinstance(bound, int)]
        if isinstance(size, int) and len(fixed) == len(bounds):
            shape[axis] = len(range(size)[slice(*fixed)])
        else:
            shape[axis] = result_of("slice", size, *bounds)
    return tuple(shape)


def _reshape(op: Operation) -> Shape:
    shape = op.setting(1) or []
    if not op.attributes.get("allowzero"):
        shape = [op.first.shape[axis] if size == 0 else size for axis, size in enumerate(shape)]
    if -1 in shape:
        total = math.prod(op.first.shape)
        others = math.prod(size for size in shape if size != -1)
        # Where both have the number of rows, it cancels even if the rest does not.
        if (a_row := quotient(total, op.count)) and (others_a_row := quotient(others, op.count)):
            total = a_row
            others = others_a_row
        shape[shape.index(-1)] = quotient(total, others) or result_of("divide", total, others)
    return tuple(shape)


def _flatten(op: Operation) -> Shape:
    axis = op.attributes.get("axis", 1)
    return math.prod(op.first.shape[:axis]), math.prod(op.first.shape[axis:])


def _squeeze(op: Operation) -> Shape:
    shape = op.first.shape
    if axes := op.axes(1):
        return tuple(size for axis, size in enumerate(shape) if not {axis, axis - len(shape)} & set(axes))
    if any(not isinstance(size, int) and size != op.count for size in shape):
        raise MixedError("may drop an axis of free size")
    return tuple(size for size in shape if size != 1)


def _range(op: Operation) -> Shape:
    if any(value.elements is None for value in op.tensors):
        raise MixedError("gives a size that depends on the values of a tensor")
    (start,), (end,), (step,) = (op.setting(place) or [] for place in range(3))
    if all(isinstance(bound, int) for bound in (start, end, step)):
        return (len(range(start, end, step)),)
    if start == 0 and isinstance(step, int | type(end)) and (size := quotient(end, step)):
        return (size,)
    if any(map(depends_on_rows, (start, end, step))):
        raise MixedError(ROW_NUMBER)
    return (result_of("range", start, end, step),)


def resized(op: Operation) -> dict[int, Size]:
    """The new size of each axis that a Resize changes."""
    shape = op.first.shape
    axes = op.attributes.get("axes", range(len(shape)))
    if sizes := op.setting(3):
        return {
            axis % len(shape): size for axis, size in zip(axes, sizes, strict=True) if size != shape[axis]
        }
    found: dict[int, Size] = {}
    for axis, scale in zip(axes, op.setting(2 if op.version > 10 else 1, "scales") or (), strict=True):
        whole = isinstance(scale, float) and scale.is_integer()
        if scale != 1:
            size = shape[axis] * int(scale) if whole else result_of("resize", shape[axis], scale)
            found[axis % len(shape)] = size
    return found


def _resize(op: Operation) -> Shape:
    sizes = resized(op)
    return tuple(sizes.get(axis, size) for axis, size in enumerate(op.first.shape))


def _features(op: Operation) -> Shape:
    table, index = op.tensors
    return (*(table.shape[:-1] or (1,)), math.prod(index.shape))


# Each gives the shape of the first output.
SHAPES: dict[str, Callable[[Operation], Shape]] = {
    "Slice": _slice,
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Range": _range,
    "Resize": _resize,
    "Upsample": _resize,
    "Expand": lambda op: broadcast([op.first.shape, tuple(op.setting(1) or ())]),
    "Tile": lambda op: tuple(a * b for a, b in zip(op.first.shape, op.setting(1) or (), strict=True)),
    "ConstantOfShape": lambda op: tuple(op.setting(0) or ()),
    "ai.onnx.ml.ArrayFeatureExtractor": _features,
}
