"""How much padding a batch has, counted on the shape that it will really have, and how much is worth it.

Each size is padded to its own maximum, so a wide row and a tall row together become two large squares.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import TypeAlias

from ensemble_runtime.signature import Signature

# How many times larger padding may make a batch. The cost of a pass is learnt in positions, and says
# nothing of memory: one position may be a token or a whole frame of a film.
MOST_GROWTH = 3.0
# The same for rows that a router may have padded already.
FURTHER_GROWTH = 1.25
_REMEMBERED = 16_384
_COST_WEIGHT = 0.01  # of the newest pass; a slope needs a long memory
_LEAST_OVERHEAD = 32.0
_MOST_OVERHEAD = 8192.0

# The padded sizes of one row in each tensor, such as ((height, width), (length,)) for an image and its
# caption. Tensors with the same padded dimensions, such as ids and their mask, count once.
Extent: TypeAlias = tuple[tuple[int, ...], ...]


def extent_of(signature: Signature, sizes: Mapping[str, int]) -> Extent:
    """Empty where nothing is padded. Outputs count too: a score for each pair of tokens grows the most."""
    padded = signature.padded_dims
    if not padded:
        return ()
    tensors = (*signature.inputs, *signature.outputs)
    groups = {tuple(sorted(str(dim) for dim in tensor.shape if dim in padded)) for tensor in tensors}
    return tuple(tuple(sizes[dim] for dim in group) for group in sorted(groups) if group)


@lru_cache(_REMEMBERED)
def positions(extent: Extent) -> int:
    """In one row. This is the unit in which padding is counted."""
    return sum(map(math.prod, extent))


@lru_cache(_REMEMBERED)
def covering(first: Extent, second: Extent) -> Extent:
    """What rows of these two extents are padded to."""
    return tuple(tuple(map(max, ours, theirs)) for ours, theirs in zip(first, second, strict=True))


class Padding:
    """The padding of a batch that is being put together."""

    def __init__(self, extent: Extent, growth: float) -> None:
        self.extent = extent  # to which every row is padded
        self._growth = growth  # how many times larger padding may make a tensor
        self.rows = 0
        self.real = 0  # positions that the callers sent
        self._allowed = [0.0] * len(extent)  # the most positions that each tensor may have

    def waste_with(self, extent: Extent, rows: int) -> float:
        """Its positions of padding if these rows joined it. Infinite if it would grow too much."""
        padded = covering(self.extent, extent)
        # Each tensor is judged by itself, since a position may be far larger in one than in another.
        for tensor, allowed in enumerate(self._allowed):
            more = self._growth * rows * math.prod(extent[tensor])
            if (self.rows + rows) * math.prod(padded[tensor]) > allowed + more:
                return math.inf
        return (self.rows + rows) * positions(padded) - self.real - rows * positions(extent)

    def add(self, extent: Extent, rows: int) -> None:
        self.extent = covering(self.extent, extent)
        self.rows += rows
        self.real += rows * positions(extent)
        for tensor, sizes in enumerate(extent):
            self._allowed[tensor] += self._growth * rows * math.prod(sizes)


class PassCost:
    """Fits `seconds = fixed + slope * positions` to recent passes, to tell what another pass would cost."""

    def __init__(self) -> None:
        self.overhead = _LEAST_OVERHEAD  # `fixed`, in positions: tens on a CPU, and thousands on a GPU
        self._samples = 0
        self._mean_positions = 0.0
        self._mean_seconds = 0.0
        self._variance = 0.0
        self._covariance = 0.0

    def record(self, positions: int, seconds: float) -> None:
        self._samples += 1
        weight = max(_COST_WEIGHT, 1 / self._samples)
        more_positions = positions - self._mean_positions
        more_seconds = seconds - self._mean_seconds
        self._mean_positions += weight * more_positions
        self._mean_seconds += weight * more_seconds
        self._variance = (1 - weight) * (self._variance + weight * more_positions * more_positions)
        self._covariance = (1 - weight) * (self._covariance + weight * more_positions * more_seconds)
        if self._samples < 20 or not self._variance:
            self.overhead = _LEAST_OVERHEAD
        elif self._covariance <= 0:
            self.overhead = _MOST_OVERHEAD
        else:
            fixed = self._mean_seconds * self._variance / self._covariance - self._mean_positions
            self.overhead = min(max(fixed, _LEAST_OVERHEAD), _MOST_OVERHEAD)
