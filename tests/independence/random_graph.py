"""Grow a random graph, an operation at a time. The operations are in `random_onnx.py` and `random_pt2.py`.

No rule of the analysis is repeated here. Each new operation is simply run at a few sizes: it stays if it
works, and the shapes that come back tell which of its axes grow with the number of rows.
"""

import math
import random
from dataclasses import dataclass

import numpy as np

TRIALS = ((7, 5), (3, 5), (2, 4))  # rows and length; the first is the example for export
ROWS, LENGTH = zip(*TRIALS, strict=True)
MOST_ELEMENTS = 5000


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple  # for each axis a number, or its size in each trial where those differ

    def __str__(self):
        return self.name

    @property
    def rank(self):
        return len(self.shape)

    @property
    def row_axes(self):
        return [i for i, size in enumerate(self.shape) if isinstance(size, tuple) and size[0] != size[1]]


class MisfitError(Exception):
    """The operation cannot be applied to this value."""


class RandomGraph:
    """A graph from the inputs `x` and `z` to one output. All three have a row on each step of axis 0."""

    operations = ()

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.rng = np.random.default_rng(seed)
        shape = [self.pick(1, 2, 2, 3, 3, 4, 4, 6) for _ in range(self.pick(0, 1, 1, 2, 2, 2, 3))]
        if shape and self.chance(0.3):
            shape[0] = LENGTH
        self.x = Value("x", (ROWS, *shape))
        self.z = Value("z", self.pick(self.x.shape, self.x.shape, (ROWS, 3), (ROWS, 1), (ROWS,)))
        self.values = [self.x, self.z]
        self.steps = []
        self.constants = {}
        self._trials = [self.inputs(rows, length) for rows, length in TRIALS]

    def grow(self):
        value = self.x
        for _ in range(self.random.randint(1, 6)):
            for _ in range(10):
                operand = value if self.chance(0.9) else self.other()
                try:
                    value = self.add(self.pick(*self.operations), operand)
                    break
                except MisfitError:
                    continue
        self.output = self._with_rows_first(value)
        return self

    def add(self, operation, *arguments):
        kept = len(self.steps)
        try:
            name = operation(self, *arguments)
            results = self.run(name, self._trials)
            if not all(0 < r.size <= MOST_ELEMENTS and np.isfinite(r).all() for r in results):
                raise MisfitError
            if len({r.ndim for r in results}) > 1 or results[0].ndim > 5:
                raise MisfitError
        except MisfitError:
            del self.steps[kept:]
            raise
        sizes = zip(*(result.shape for result in results), strict=True)
        self.values.append(Value(name, tuple(s if len(set(s)) > 1 else s[0] for s in sizes)))
        return self.values[-1]

    def _with_rows_first(self, value):
        """Make the shape look batched whatever came before, so that shapes alone never give the answer."""
        kind = type(self)
        while value.row_axes:
            axis = self.pick(*value.row_axes)
            size = value.shape[axis]
            if len(value.row_axes) > 1:
                value = self.add(kind.summed, value, axis)
            elif size == ROWS:
                return self.add(kind.swapped_to_front, value, axis) if axis else value
            elif size[0] * ROWS[1] == size[1] * ROWS[0] and size[2] % ROWS[2] == size[0] % ROWS[0] == 0:
                if axis and self.chance(0.7):
                    value = self.add(kind.swapped_to_front, value, axis)
                return self.add(kind.split_into_rows, value)
            elif all(np.greater_equal(size, ROWS)):
                value = self.add(kind.cut_to_rows, value, axis)
            else:
                value = self.add(kind.summed, value, axis)
        return self.add(kind.given_to_each_row, value)

    def inputs(self, rows, length):
        """Rows differ in magnitude, so that a maximum or a scale that they share shows in the answers."""
        arrays = []
        for value in (self.x, self.z):
            rest = [length if size == LENGTH else size for size in value.shape[1:]]
            magnitudes = self.rng.choice([0.3, 1, 4], (rows, *[1] * len(rest)))
            arrays.append((magnitudes * self.rng.normal(size=(rows, *rest))).astype(np.float32))
        return arrays

    # Choices for the operations to make.

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def other(self):
        return self.pick(*self.values)

    def like(self, value):
        return self.pick(*(other for other in self.values if other.shape == value.shape))

    def axis(self, value):
        """Mostly one that leaves the rows apart, or hardly any graph of several operations would."""
        others = [axis for axis in range(value.rank) if axis not in value.row_axes]
        options = range(value.rank) if self.chance(0.35) else others
        self.need(options)
        return self.pick(*options) - self.pick(0, value.rank)

    def gap(self, value):
        """A place for a new axis."""
        return self.random.randint(-value.rank - 1, value.rank)

    def order(self, value):
        return self.random.sample(range(value.rank), value.rank)

    def fixed(self, value, axis):
        self.need(-value.rank <= axis < value.rank and isinstance(value.shape[axis], int))
        return value.shape[axis]

    def fixed_count(self, value, axes):
        return math.prod(self.fixed(value, axis) for axis in axes)

    def weights(self, *shape):
        return self.rng.normal(size=shape).astype(np.float32)

    def equation(self, left, right):
        """For einsum. Axes of the same size may share a letter, and any letter may be summed over."""
        first = "abcde"[: left.rank]
        second = ""
        for size, fresh in zip(right.shape, "vwxyz", strict=False):
            same = [c for c, s in zip(first, left.shape, strict=True) if s == size and c not in second]
            second += self.pick(*same) if same and self.chance(0.85) else fresh
        kept = [letter for letter in dict.fromkeys(first + second) if self.chance(0.8)]
        return f"{first},{second}->{''.join(self.random.sample(kept, len(kept)))}"

    def need(self, condition):
        if not condition:
            raise MisfitError
