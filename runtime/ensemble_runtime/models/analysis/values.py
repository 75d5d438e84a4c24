"""What is known of each tensor of a graph, and what that says of the whole model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ensemble_runtime.models.analysis.sizes import Shape, Size, depends_on_rows
from ensemble_runtime.signature import TensorType
from ensemble_runtime.tensors import Array


class MixedError(Exception):
    """An operation does not keep rows apart. The message completes a sentence that starts with its name."""


ALONG_ROWS = "works along the axis of the rows"
ROW_PLACE = "depends on a row's place in the batch"
ROW_NUMBER = "depends on the number of rows"
SHARED_DRAW = "draws random numbers that all rows share"
SQUEEZED = "follows a squeeze that drops the axis of the rows if there is only one row"
TRAINING = "normalises by the statistics of the whole batch, as in training"
UNKNOWN = "is not known to keep rows apart"


@dataclass(frozen=True)
class Rows:
    """Position `i` along `axis` belongs to row `i // stride % count`.

    A stride or repeats come from merging axes: `[batch, heads]` has a stride, and `[time, batch]` repeats.
    """

    axis: int
    count: Size
    stride: Size = 1
    repeats: Size = 1

    @property
    def size(self) -> Size:
        return self.repeats * self.count * self.stride

    def on(self, axis: int) -> "Rows":
        return replace(self, axis=axis)


@dataclass(frozen=True)
class Indices:
    """Each element is `step` times its row's place in the batch, plus an offset from 0 to under `below`.

    With a step, the tensor may only be used to pick from the same row, as in `x[arange(len(x)), last]`.
    """

    step: Size = 0
    below: Size = 1
    first_column: bool = False  # it holds coordinates, and only the first is described here


@dataclass(frozen=True, eq=False)
class Value:
    shape: Shape  # a mixed value's may be unknown, and is then empty
    rows: Rows | None = None
    mixed: str | None = None  # which operation mixed rows on the way here, and how
    indices: Indices | None = None
    elements: Array | None = None  # of a small shared tensor; symbolic sizes make it an array of objects
    squeezed: bool = False  # it would lack the axis of the rows if there were only one row

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def holds_places(self) -> bool:
        return self.indices is not None and self.indices.step != 0


def checked(value: Value) -> Value:
    """Whatever a rule says, the number of rows must show in the axis of the rows and nowhere else."""
    rows = value.rows
    if rows and (rows.axis >= value.rank or value.shape[rows.axis] != rows.size):
        raise MixedError(ALONG_ROWS)
    others = [size for axis, size in enumerate(value.shape) if not rows or axis != rows.axis]
    if any(map(depends_on_rows, [*others, *((rows.stride, rows.repeats) if rows else ())])):
        raise MixedError(ROW_NUMBER)
    return value


def input_value(tensor: TensorType, shape: Shape) -> Value:
    axis = tensor.batch_axis
    try:
        return checked(Value(shape, None if axis is None else Rows(axis, shape[axis])))
    except MixedError as error:
        return Value(shape, mixed=f"another size of input {tensor.name!r} {error}")


@dataclass(frozen=True)
class Finding:
    """What a graph shows about the rows of a signature."""

    obstacle: str | None = None  # why they are not shown to be independent; None if they are
    least_rows: int = 1  # a pass with fewer would lose the axis of the rows


def finding_for(outputs: Sequence[TensorType], values: Sequence[Value]) -> Finding:
    for tensor, value in zip(outputs, values, strict=True):
        rows = value.rows
        if value.mixed:
            return Finding(value.mixed)
        if value.holds_places:
            return Finding(f"output {tensor.name!r} {ROW_PLACE}")
        if rows is None or (rows.axis, rows.size) != (tensor.batch_axis, rows.count):
            return Finding(f"output {tensor.name!r} does not have one row for each row of the inputs")
    return Finding(least_rows=2 if any(value.squeezed for value in values) else 1)
