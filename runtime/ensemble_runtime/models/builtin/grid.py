"""Where the tiles of an image lie: what `tile` tells `stitch`, and what both compute from it."""

from typing import Literal, NamedTuple, TypeAlias

from ensemble_runtime.signature import TensorType
from ensemble_runtime.tensors import Array

ImageLayout: TypeAlias = Literal["HWC", "CHW", "NHWC", "NCHW"]


class Axis(NamedTuple):
    """Tiles start at even steps from 0, so the last may reach past the image."""

    length: int
    tile: int
    overlap: int

    @property
    def starts(self) -> range:
        return range(0, max(self.length - self.overlap, 1), self.tile - self.overlap)


class Grid(NamedTuple):
    images: int
    rows: Axis
    columns: Axis
    image_channels_first: bool
    patch_channels_first: bool

    @property
    def tiles(self) -> int:
        return self.images * len(self.rows.starts) * len(self.columns.starts)

    def numbers(self) -> list[int]:
        return [self.images, *self.rows, *self.columns, self.image_channels_first, self.patch_channels_first]

    @classmethod
    def of(cls, numbers: list[int]) -> "Grid":
        return cls(numbers[0], Axis(*numbers[1:4]), Axis(*numbers[4:7]), bool(numbers[7]), bool(numbers[8]))


GRID = TensorType("grid", "INT64", (9,))


def as_nhwc(array: Array, channels_first: bool) -> Array:
    """A view of one image, or of a stack of them, in the one order that the code works in."""
    stack = array if array.ndim == 4 else array[None]
    return stack.transpose(0, 2, 3, 1) if channels_first else stack
