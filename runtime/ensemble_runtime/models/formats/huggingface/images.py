"""Encoded images, prepared by the repository's own image processor and run a few at a time."""

import io
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from ensemble_runtime import limits
from ensemble_runtime.models.formats.huggingface.pretrained import Pretrained
from ensemble_runtime.models.media.images import decoded
from ensemble_runtime.models.torch_hosts.host import Host
from ensemble_runtime.signature import ANY, BATCH, TensorType
from ensemble_runtime.tensors import Array, Tensors

# On a CPU the activations of more images than this fall out of the cache, and each takes longer.
_CPU_IMAGES = 4
_MOST_DECODERS = 4
_PIXELS_AT_ONCE = 2_000_000


def examples(rows: int, height: int = 64) -> list[bytes]:
    """Small pictures that differ in colour, brightness and size."""
    source = np.random.default_rng(0)
    files = [io.BytesIO() for _ in range(rows)]
    for row, file in enumerate(files):
        patches = source.integers(256 // (1 + row % 4), size=(4, 4, 3), dtype=np.uint8)
        Image.fromarray(patches).resize((64 + 8 * (row % 5), height + height // 4 * (row % 3))).save(
            file, "BMP"
        )
    return [file.getvalue() for file in files]


class Images:
    def __init__(self, pretrained: Pretrained) -> None:
        setup = pretrained.setup
        self.tensors = (TensorType("pixel_values", "FP32", (BATCH, ANY, ANY, ANY)),)
        self._processor = pretrained.image_processor
        self._mode = "L" if pretrained.channels == 1 else "RGB"
        self._most = _CPU_IMAGES if setup.device == "cpu" else limits.ROWS
        self._cores = setup.cores if setup.device == "cpu" else None
        self._decoders = min(setup.threads, _MOST_DECODERS)
        self._map = ThreadPoolExecutor(self._decoders).map if self._decoders > 1 else map

    def examples(self, rows: int) -> list[bytes]:
        return examples(rows)

    def run(self, files: list[bytes], host: Host) -> Array:
        share = -(-len(files) // self._decoders)
        shares = [files[start : start + share] for start in range(0, len(files), share)]
        pixels = list(itertools.chain(*self._map(self._pixels, shares)))
        by_shape: dict[object, list[int]] = {}  # some processors keep an image's proportions
        for row, image in enumerate(pixels):
            by_shape.setdefault(image.shape, []).append(row)
        answers: dict[int, Array] = {}
        for rows in by_shape.values():
            while rows:
                count = self._images_for_a_call()
                some = rows[:count]
                rows = rows[count:]
                (answer,) = host({"pixel_values": np.stack([pixels[row] for row in some])}).values()
                answers.update(zip(some, answer, strict=True))
        return np.stack([answers[row] for row in range(len(files))])

    def _images_for_a_call(self) -> int:
        """Threads are borrowed between calls, so short calls get those of a busy model soon after it ends."""
        return 1 if self._cores and self._cores.busy_instances > 1 else self._most

    def prepare(self, batches: list[list[bytes]], host: Host) -> None:
        host.prepare(list(map(self.dense, batches)))

    def dense(self, files: list[bytes]) -> Tensors:
        return {"pixel_values": np.stack(self._pixels(files[:1]) * min(len(files), self._most))}

    def _pixels(self, files: list[bytes]) -> list[Array]:
        """A call of the processor costs as much as a small image, so those share one; large ones do not."""
        pixels: list[Array] = []
        images: list[Image.Image] = []
        for count, file in enumerate(files, 1):
            images.append(decoded(file, self._mode))
            if count == len(files) or sum(i.width * i.height for i in images) > _PIXELS_AT_ONCE:
                pixels += [np.asarray(a, np.float32) for a in self._processor(images=images)["pixel_values"]]
                images.clear()
        return pixels
