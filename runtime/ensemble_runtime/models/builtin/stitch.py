"""`builtin://stitch`: put patches together again, at whatever scale and depth a model gave them back."""

from itertools import product
from typing import Literal, NamedTuple, Self

import numpy as np
from pydantic import model_validator

from ensemble_runtime import limits
from ensemble_runtime.errors import InvalidError
from ensemble_runtime.models.builtin.grid import GRID, Axis, Grid, ImageLayout, as_nhwc
from ensemble_runtime.signature import ANY, Signature, TensorType
from ensemble_runtime.spec.fields import Datatype, Section
from ensemble_runtime.tensors import FLOATS, Array


class Span(NamedTuple):
    """One tile's part in one axis of the image."""

    image: slice
    patch: slice
    weights: Array | None = None


class Stitch(Section):
    blend: Literal["linear", "mean", "crop"] | None = None
    datatype: Datatype = "FP32"
    layout: ImageLayout | None = None

    @model_validator(mode="after")
    def _only_numbers_blend(self) -> Self:
        if self.datatype in ("BOOL", "BYTES") and self.blend in ("linear", "mean"):
            raise ValueError(f"{self.datatype} values cannot be averaged; use blend: crop")
        return self

    def signature(self) -> Signature:
        patches = TensorType("patches", self.datatype, ("count", ANY, ANY, ANY))
        image = TensorType("image", self.datatype, (ANY,) * len(self.layout or "HWC"))
        return Signature((patches, GRID), (image,))

    def run(self, patches: Array, numbers: Array) -> tuple[Array, ...]:
        grid = _checked(Grid.of(numbers.tolist()), len(patches))
        layout = self.layout or ("CHW" if grid.image_channels_first else "HWC")
        if grid.images > 1 and "N" not in layout:
            raise InvalidError(
                f"{grid.images} images came; set options.layout to N{layout} to stitch several"
            )
        views = as_nhwc(patches, grid.patch_channels_first)
        _, height, width, channels = views.shape
        if not patches.size:
            raise InvalidError(f"the patches are empty: {list(patches.shape)}")
        rows = _scaled(grid.rows, height)
        columns = _scaled(grid.columns, width)

        # Integers are often labels, whose mean would be some other label.
        blend = self.blend or ("linear" if self.datatype in FLOATS else "crop")
        copying = blend == "crop" or not (rows.overlap or columns.overlap)
        sizes = {"N": grid.images, "H": rows.length, "W": columns.length, "C": channels}
        shape = [sizes[axis] for axis in layout]
        if copying:
            image = np.empty(shape, patches.dtype)
            spans = _cropped(rows), _cropped(columns)
        else:
            image = np.zeros(shape, np.result_type(patches.dtype, np.float32))
            spans = _weighted(rows, blend, image.dtype), _weighted(columns, blend, image.dtype)

        places = product(as_nhwc(image, layout.endswith("CHW")), *spans)
        for patch, (target, row, column) in zip(views, places, strict=True):
            part = patch[row.patch, column.patch]
            if row.weights is None or column.weights is None:
                target[row.image, column.image] = part
            else:
                target[row.image, column.image] += part * np.outer(row.weights, column.weights)[..., None]
        if not copying and self.datatype not in FLOATS:
            np.rint(image, out=image)
        return (image.astype(patches.dtype, copy=False),)


def _checked(grid: Grid, count: int) -> Grid:
    """A caller can send the grid itself. If it fits the patches, the image is no larger than they are."""
    axes = grid.rows, grid.columns
    if grid.images < 1 or not all(axis.length > 0 and 0 <= axis.overlap < axis.tile for axis in axes):
        raise InvalidError(f"grid {grid.numbers()} did not come from builtin://tile")
    if grid.tiles != count:
        raise InvalidError(f"the image was cut into {grid.tiles:,} tiles, but {count:,} patches came")
    if count > limits.TILES:
        raise InvalidError(f"{count:,} patches came, but the limit is {limits.TILES:,}")
    return grid


def _scaled(axis: Axis, size: int) -> Axis:
    """The axis after a model turned each tile into `size` pixels. A part of a last pixel counts as one."""
    if axis.overlap * size % axis.tile:
        raise InvalidError(
            f"tiles of {axis.tile} pixels came back as {size}, so their overlap of {axis.overlap} is no "
            "whole number of pixels; change the overlap"
        )
    return Axis(-(-axis.length * size // axis.tile), size, axis.overlap * size // axis.tile)


def _cropped(axis: Axis) -> list[Span]:
    """Adjacent tiles meet in the middle of their overlap."""
    starts = axis.starts
    seams = [0, *(start + axis.overlap // 2 for start in starts[1:]), axis.length]
    return [
        Span(slice(begin, end), slice(begin - start, end - start))
        for start, begin, end in zip(starts, seams, seams[1:], strict=False)
    ]


def _weighted(axis: Axis, blend: str, dtype: np.dtype[np.generic]) -> list[Span]:
    """The weights add up to 1 along each axis, so their products do too, and the image needs no division."""
    steps = np.arange(1.0, axis.tile + 1)
    ramp = np.minimum(np.minimum(steps, steps[::-1]), axis.overlap + 1 if blend == "linear" else 1)
    spans = [
        Span(slice(start, start + axis.tile), slice(min(axis.tile, axis.length - start)))
        for start in axis.starts
    ]
    total = np.zeros(axis.length)
    for span in spans:
        total[span.image] += ramp[span.patch]
    return [span._replace(weights=(ramp[span.patch] / total[span.image]).astype(dtype)) for span in spans]
