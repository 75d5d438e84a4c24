"""Encoded images: decoded, turned upright, and prepared by the repository's own image processor."""

import io
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ensemble_runtime import limits
from ensemble_runtime.errors import InvalidError
from ensemble_runtime.models.formats.huggingface.repository import Repository
from ensemble_runtime.signature import ANY, BATCH, TensorType
from ensemble_runtime.tensors import Array, Tensors

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # of Pillow's others, some start outside programs
ASPECT_RATIO = 200  # scaling the short side up to the model's size multiplies the long side too

# On a CPU the activations of more images than this fall out of the cache, and each takes longer.
_CPU_IMAGES = 4
_MOST_DECODERS = 4
_PIXELS_AT_ONCE = 2_000_000


class Images:
    def __init__(self, repository: Repository) -> None:
        setup = repository.setup
        self.tensors = (TensorType("pixel_values", "FP32", (BATCH, ANY, ANY, ANY)),)
        self._processor = repository.image_processor
        self._mode = "L" if getattr(repository.config, "num_channels", 3) == 1 else "RGB"
        self._most = _CPU_IMAGES if setup.device == "cpu" else limits.ROWS
        self._decoders = min(setup.threads, _MOST_DECODERS)
        self._map = ThreadPoolExecutor(self._decoders).map if self._decoders > 1 else map

    def examples(self, rows: int) -> list[bytes]:
        files = [io.BytesIO() for _ in range(rows)]
        for row, file in enumerate(files):
            noise = np.random.default_rng(row).integers(
                256 // (row + 1), size=(64, 64 + 8 * row, 3), dtype=np.uint8
            )
            Image.fromarray(noise).save(file, "PNG")
        return [file.getvalue() for file in files]

    def run(self, files: list[bytes], model: Callable[[Tensors], Array]) -> Array:
        share = -(-len(files) // self._decoders)
        shares = [files[start : start + share] for start in range(0, len(files), share)]
        pixels = list(itertools.chain(*self._map(self._pixels, shares)))
        by_shape: dict[object, list[int]] = {}  # some processors keep an image's proportions
        for row, image in enumerate(pixels):
            by_shape.setdefault(image.shape, []).append(row)
        answers: dict[int, Array] = {}
        for rows in by_shape.values():
            for start in range(0, len(rows), self._most):
                some = rows[start : start + self._most]
                answer = model({"pixel_values": np.stack([pixels[row] for row in some])})
                answers.update(zip(some, answer, strict=True))
        return np.stack([answers[row] for row in range(len(files))])

    def dense(self, files: list[bytes]) -> Tensors:
        return {"pixel_values": np.stack(self._pixels(files[:1]) * min(len(files), self._most))}

    def _pixels(self, files: list[bytes]) -> list[Array]:
        """A call of the processor costs as much as a small image, so those share one; large ones do not."""
        pixels: list[Array] = []
        images: list[Image.Image] = []
        for count, file in enumerate(files, 1):
            images.append(_decoded(file, self._mode))
            if count == len(files) or sum(i.width * i.height for i in images) > _PIXELS_AT_ONCE:
                pixels += [np.asarray(a, np.float32) for a in self._processor(images=images)["pixel_values"]]
                images.clear()
        return pixels


def _decoded(file: bytes, mode: str) -> Image.Image:
    too_large = InvalidError(f"an image has more than the limit of {limits.IMAGE_PIXELS:,} pixels")
    try:
        image = Image.open(io.BytesIO(file), formats=FORMATS)  # reads only the header
        if image.width * image.height > limits.IMAGE_PIXELS:
            raise too_large
        if max(image.size) > ASPECT_RATIO * min(image.size):
            raise InvalidError(f"an image is more than {ASPECT_RATIO} times as long as it is wide")
        ImageOps.exif_transpose(image, in_place=True)
        return image.convert(mode)
    except Image.DecompressionBombError:
        raise too_large from None
    except (InvalidError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise InvalidError(
            f"an image must be the bytes of a {', '.join(FORMATS)} file, but one is not"
        ) from None
    except Exception as error:  # Pillow's decoders raise many types
        raise InvalidError(f"an image cannot be decoded: {error}") from None
