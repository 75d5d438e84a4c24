"""`task: detect`: the objects in an image, from transformers' object-detection pipeline."""

from collections.abc import Sequence

from transformers.pipelines.object_detection import ObjectDetectionPipeline

from ensemble_runtime.errors import InvalidError
from ensemble_runtime.json_values import encode_values
from ensemble_runtime.models.formats.huggingface import images
from ensemble_runtime.models.formats.huggingface.pretrained import Pretrained
from ensemble_runtime.models.formats.huggingface.tasks.pipelines import Job, PipelineTask
from ensemble_runtime.models.formats.huggingface.tasks.task import per_row, setting
from ensemble_runtime.models.media.images import decoded
from ensemble_runtime.tensors import Array, strings


class Detect(PipelineTask):
    inputs = (per_row("image"),)
    settings = (setting("threshold", 0.5),)
    outputs = (per_row("objects", "JSON"),)

    def __init__(self, pretrained: Pretrained) -> None:
        model = pretrained.model
        pipeline = ObjectDetectionPipeline(
            model=model, image_processor=pretrained.image_processor, device=model.device
        )
        super().__init__(pipeline, pretrained.setup)

    def examples(self, rows: int) -> Sequence[Array]:
        return [strings(images.examples(rows, height=8), [rows])]  # thin, since a detector scales them up

    def run(self, files: Array, threshold: float) -> Sequence[Array]:
        if not 0 <= threshold <= 1:
            raise InvalidError("threshold must be from 0 to 1")
        jobs = (
            Job((row, 0), self.pipeline.preprocess(decoded(file, "RGB"))) for row, file in enumerate(files)
        )
        found = {row: self.pipeline.postprocess(output, threshold) for (row, _), output in self.forward(jobs)}
        return [encode_values([found[row] for row in range(len(files))], 1)]
