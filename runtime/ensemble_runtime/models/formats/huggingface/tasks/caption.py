"""`task: generate` for a model that writes from an image alone: a caption, or the words that it shows."""

from collections.abc import Sequence
from typing import Any

import torch

from ensemble_runtime.models.formats.huggingface import images
from ensemble_runtime.models.formats.huggingface.pretrained import Pretrained
from ensemble_runtime.models.formats.huggingface.tasks.task import per_row
from ensemble_runtime.models.formats.huggingface.tasks.writing import WritingTask
from ensemble_runtime.models.media.images import decoded
from ensemble_runtime.tensors import Array, strings

_MOST_ROWS = {"cpu": 4, "cuda": 16}  # of one call, since each image takes much memory


class Caption(WritingTask):
    inputs = (per_row("image"),)

    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__(pretrained)
        self._processor = pretrained.image_processor
        self._most_rows = _MOST_ROWS[pretrained.setup.device]

    def examples(self, rows: int) -> Sequence[Array]:
        return [strings(images.examples(rows), [rows])]

    def run(self, files: Array, **settings: Any) -> Sequence[Array]:
        self.check(settings)
        count = 1 if self.is_alone(settings) else self._most_rows
        texts = []
        for start in range(0, len(files), count):
            pixels = torch.cat(list(map(self._pixels, files[start : start + count])))
            texts += self.write({"pixel_values": pixels.to(self.model.dtype)}, settings)
        return [strings(texts, [len(texts)])]

    def _pixels(self, file: bytes) -> Any:
        return self._processor(images=decoded(file, "RGB"), return_tensors="pt")["pixel_values"]
