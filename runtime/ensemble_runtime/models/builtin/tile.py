"""`builtin://tile`: cut an image of any size into patches of one size. Next: `stitch.py`."""

from itertools import product
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from ensemble_runtime import limits
from ensemble_runtime.errors import InvalidError
from ensemble_runtime.models.builtin.grid import GRID, Axis, Grid, ImageLayout, as_nhwc
from ensemble_runtime.signature import Dim, Signature, TensorType
from ensemble_runtime.spec.fields import Count, Datatype, Section
from ensemble_runtime.tensors import Array

Pair = Annotated[  # height and width, or one number for both
    list[Annotated[int, Field(ge=0)]],
    Field(min_length=2, max_length=2),
    BeforeValidator(lambda value: value if isinstance(value, list) else [value, value]),
]


class Tile(Section):
    size: Pair
    overlap: Pair = [0, 0]
    channels: Count = 3
    datatype: Datatype = "FP32"
    layout: ImageLayout = "HWC"
    patch_layout: Literal["HWC", "CHW"] | None = None

    @model_validator(mode="after")
    def _tiles_advance(self) -> Self:
        if any(overlap >= size for size, overlap in zip(self.size, self.overlap, strict=True)):
            raise ValueError(f"size {self.size} must be larger than overlap {self.overlap}")
        return self

    def signature(self) -> Signature:
        sizes: dict[str, Dim] = {"N": "images", "H": "height", "W": "width", "C": self.channels}
        image = TensorType("image", self.datatype, tuple(sizes[axis] for axis in self.layout))
        patches = TensorType("patches", self.datatype, ("count", *self._patch_shape()))
        return Signature((image,), (patches, GRID, TensorType("corners", "INT64", ("count", 2))))

    def _patch_shape(self) -> tuple[int, ...]:
        return (self.channels, *self.size) if self._patch_channels_first() else (*self.size, self.channels)

    def _patch_channels_first(self) -> bool:
        return (self.patch_layout or self.layout).endswith("CHW")

    def run(self, image: Array) -> tuple[Array, ...]:
        channels_first = self.layout.endswith("CHW")
        images = as_nhwc(image, channels_first)
        rows, columns = map(Axis, images.shape[1:3], self.size, self.overlap)
        grid = Grid(len(images), rows, columns, channels_first, self._patch_channels_first())
        _check(grid)

        patches = np.empty((grid.tiles, *self._patch_shape()), image.dtype)
        corners = list(product(rows.starts, columns.starts))
        views = as_nhwc(patches, grid.patch_channels_first)
        for patch, (source, (top, left)) in zip(views, product(images, corners), strict=True):
            part = source[top : top + rows.tile, left : left + columns.tile]
            height, width, _ = part.shape
            patch[:height, :width] = part
            # Past the image its edge is repeated, since a step to zero would bleed back through the model.
            if width < columns.tile:
                patch[:height, width:] = part[:, -1:]
            if height < rows.tile:
                patch[height:] = patch[height - 1]
        return patches, np.array(grid.numbers(), np.int64), np.array(corners * grid.images, np.int64)


def _check(grid: Grid) -> None:
    image = f"an image of {grid.rows.length} by {grid.columns.length} pixels"
    if not (grid.images and grid.rows.length and grid.columns.length):
        raise InvalidError(f"there is nothing to tile in {grid.images} times {image}")
    if (tiles := grid.tiles) > limits.TILES:
        raise InvalidError(f"{image} makes {tiles:,} tiles, but the limit is {limits.TILES:,}")
    # Counted after overlap and padding, which can make a thin image many times larger.
    if (pixels := tiles * grid.rows.tile * grid.columns.tile) > limits.IMAGE_PIXELS:
        raise InvalidError(
            f"{image} makes {pixels:,} pixels of tiles, but the limit is {limits.IMAGE_PIXELS:,}"
        )
