"""Where the rows of an operation's inputs end up in its output, for each kind of operation.

A rule gives None if the output is shared, and raises MixedError if it is mixed.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias, TypeVar

from ensemble_runtime.models.analysis.sizes import Shape, Size, quotient
from ensemble_runtime.models.analysis.values import ALONG_ROWS, ROW_PLACE, MixedError, Rows, Value

T = TypeVar("T")

# An input, and for each of its axes the output's axis that it becomes, position by position.
# None stands for an axis that the operation reduces, scans, shifts, indexes or contracts.
Operand: TypeAlias = tuple[Value, Sequence[int | None]]


def for_each(entry: T, names: str, domain: str = "") -> dict[str, T]:
    """A part of a table of operations, in which these all have the same entry."""
    return {f"{domain}.{name}" if domain else name: entry for name in names.split()}


def followed(operands: Iterable[Operand], broadcasts: bool = True) -> Rows | None:
    """The rule that most others are written in."""
    operands = list(operands)
    found = set()
    for value, axes in operands:
        if value.rows:
            if (axis := axes[value.rows.axis]) is None:
                raise MixedError(ALONG_ROWS)
            found.add(value.rows.on(axis))
    if len(found) > 1:
        raise MixedError("pairs a row with other rows")
    if not found:
        return None
    rows = found.pop()
    for value, axes in operands:
        spans_rows = not value.rows and rows.axis in axes
        if spans_rows and not (broadcasts and value.shape[axes.index(rows.axis)] == 1):
            raise MixedError(ROW_PLACE)
    return rows


def whole(value: Value) -> Operand:
    """An input of which any part may reach any part of the output, such as a weight."""
    return value, [None] * value.rank


def aligned(value: Value, rank: int, worked: Collection[int] = ()) -> Operand:
    """An input whose last axes are the last of an output of this rank, as in broadcasting."""
    return value, [None if axis in worked else axis for axis in range(rank - value.rank, rank)]


def leading(value: Value, kept: int) -> Operand:
    """An input whose first axes stay, while the others are worked on."""
    return value, [axis if axis < kept else None for axis in range(value.rank)]


def elementwise(values: Sequence[Value]) -> Rows | None:
    rank = max(value.rank for value in values)
    return followed(aligned(value, rank) for value in values)


def layer(values: Sequence[Value], kept: int, inputs: int = 1) -> Rows | None:
    """The first values are inputs that keep so many leading axes, and the others are weights."""
    operands = [leading(value, kept) for value in values[:inputs]]
    return followed([*operands, *map(whole, values[inputs:])], broadcasts=False)


def along(
    values: Sequence[Value], axes: Iterable[int], *, drops: bool = False, broadcasts: bool = False
) -> Rows | None:
    """An operation that works along these axes, and may drop them."""
    rank = max(value.rank for value in values)
    worked = {axis % max(rank, 1) for axis in axes}
    rows = followed((aligned(value, rank, worked) for value in values), broadcasts)
    if rows and drops:
        return rows.on(rows.axis - sum(axis < rows.axis for axis in worked))
    return rows


def permuted(value: Value, order: Sequence[int]) -> Rows | None:
    axes = [axis % max(value.rank, 1) for axis in order]
    return value.rows and value.rows.on(axes.index(value.rows.axis))


def reshaped(value: Value, shape: Shape) -> Rows | None:
    """Reshaping keeps the elements in order, so it is enough that the rows fall within one new axis."""
    rows = value.rows
    if rows is None:
        return None
    outer = math.prod(value.shape[: rows.axis], start=rows.repeats)
    inner = math.prod(value.shape[rows.axis + 1 :], start=rows.stride)
    for axis, size in enumerate(shape):
        if (rest := quotient(size, rows.count)) is None:
            continue
        # The totals are equal, so either side settles it. The other may hold symbols that only look unlike.
        repeats = quotient(outer, math.prod(shape[:axis]))
        if repeats and (stride := quotient(rest, repeats)):
            return Rows(axis, rows.count, stride, repeats)
        stride = quotient(inner, math.prod(shape[axis + 1 :]))
        if stride and (repeats := quotient(rest, stride)):
            return Rows(axis, rows.count, stride, repeats)
    raise MixedError("regroups the rows")


def expanded(value: Value, shape: Shape, count: Size) -> Rows | None:
    """Broadcasting or tiling up to a shape. A shared value that is copied for each row then has rows."""
    added = len(shape) - value.rank
    if rows := value.rows:
        copies = quotient(shape[rows.axis + added], rows.size)
        if not copies:
            raise MixedError(ALONG_ROWS)
        return replace(rows, axis=rows.axis + added, repeats=rows.repeats * copies)
    for axis, (before, after) in enumerate(zip((1,) * added + value.shape, shape, strict=True)):
        stride = quotient(after, count)
        # Where the batch has a fixed size, a multiple of it is more likely a coincidence.
        if stride and quotient(stride, before) and (stride == 1 or not isinstance(count, int)):
            return Rows(axis, count, stride)
    return None


def product_operands(left: Value, right: Value) -> list[Operand]:
    """Those of a matrix product, with NumPy's rules for vectors and for stacks of matrices."""
    stack = max(left.rank, right.rank, 2) - 2
    of_left: list[int | None] = [*range(stack + 2 - left.rank, stack + 1), None]
    of_right: list[int | None] = [None]
    if right.rank > 1:
        of_right = [*range(stack + 2 - right.rank, stack), None, stack + (left.rank > 1)]
    return [(left, of_left), (right, of_right)]


def einsum(equation: str, values: Sequence[Value]) -> Rows | None:
    given, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        once = sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1)
        result = "..." * ("..." in given) + "".join(once)
    terms = given.split(",")
    unnamed = [value.rank - len(term.replace("...", "")) for term, value in zip(terms, values, strict=True)]

    def labels(term: str, count: int) -> list[str]:
        before, dots, after = term.partition("...")
        return [*before, *(str(place) for place in range(-count, 0) if dots), *after]

    kept = labels(result, max(unnamed))
    operands: list[Operand] = []
    for term, count, value in zip(terms, unnamed, values, strict=True):
        own = labels(term, count)
        operands.append((value, [kept.index(a) if a in kept and own.count(a) == 1 else None for a in own]))
    return followed(operands)


def looked_up(table: Value, axis: int, index: Value) -> Rows | None:
    """Takes slices of `table` along an axis, in whose place the index's axes go."""
    axis %= table.rank
    of_table = [*range(axis), None, *range(axis + index.rank, index.rank + table.rank - 1)]
    operands: list[Operand] = [(index, range(axis, axis + index.rank))]
    if not picks_own_row(table, axis, index):
        operands.append((table, of_table))
    return followed(operands)


def picks_own_row(table: Value, axis: int, index: Value) -> bool:
    """Whether each row's indices stay within that row's part of the table. Other uses of places mix."""
    if not index.holds_places:
        return False
    rows = table.rows
    indices = index.indices
    assert indices is not None
    if rows and (rows.axis, rows.stride, rows.repeats) == (axis, indices.step, 1):
        step = indices.step
        below = indices.below
        if quotient(step, below) or (isinstance(step, int) and isinstance(below, int) and below <= step):
            return True
    raise MixedError(ROW_PLACE)
