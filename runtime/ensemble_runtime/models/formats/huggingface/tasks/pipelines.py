"""What `detect` and `transcribe` share: a pipeline's own steps, with one call of the model for several rows.

The pipelines' own batching pads, which changes the answers of such models as DETR and wav2vec2. So only
inputs of one shape share a call.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from transformers.utils.generic import ModelOutput

from ensemble_runtime.models.formats.huggingface.hosting import borrow_threads
from ensemble_runtime.models.formats.huggingface.tasks.task import Task
from ensemble_runtime.models.interface import Setup
from ensemble_runtime.models.running import watchdog

Place: TypeAlias = tuple[int, int]  # a row, and which of its chunks

# The rows of one call. With more on a CPU, Whisper's beams outgrow the blocks that the allocator keeps, and
# each step faults its memory in anew.
_MOST_ROWS = {"cpu": 2, "cuda": 16}
_MOST_WAITING = 2**24  # elements of inputs that wait for others of their shape


class Job(NamedTuple):
    place: Place
    inputs: Mapping[str, Any]  # from the pipeline's `preprocess`
    keywords: Mapping[str, Any] = {}  # for its `forward`


class PipelineTask(Task):
    def __init__(self, pipeline: Any, setup: Setup) -> None:
        self.pipeline = pipeline
        self._setup = setup
        self._most_rows = _MOST_ROWS[setup.device]

    def stop_sharing(self) -> None:
        self._most_rows = 1

    def forward(self, jobs: Iterable[Job]) -> Iterator[tuple[Place, Any]]:
        """What the pipeline's `forward` gives for each job, in any order."""
        waiting: dict[Hashable, list[Job]] = {}
        for job in jobs:
            key = _key(job)
            waiting.setdefault(key, []).append(job)
            held = sum(_elements(each) for alike in waiting.values() for each in alike)
            if len(waiting[key]) >= self._most_rows or held > _MOST_WAITING:
                yield from self._call(waiting.pop(key))
        for alike in waiting.values():
            yield from self._call(alike)

    def _call(self, jobs: list[Job]) -> Iterator[tuple[Place, Any]]:
        watchdog.checkpoint()
        borrow_threads(self._setup)
        merged = {
            name: torch.cat([job.inputs[name] for job in jobs]) if torch.is_tensor(value) else value
            for name, value in jobs[0].inputs.items()
        }
        outputs = self.pipeline.forward(merged, **jobs[0].keywords)
        for index, job in enumerate(jobs):
            own = {name: v[index : index + 1] if torch.is_tensor(v) else v for name, v in outputs.items()}
            yield job.place, ModelOutput(own) if isinstance(outputs, ModelOutput) else own


def _key(job: Job) -> Hashable:
    shapes = [value.shape if torch.is_tensor(value) else value for value in job.inputs.values()]
    return repr((shapes, job.keywords))


def _elements(job: Job) -> int:
    return sum(value.numel() for value in job.inputs.values() if torch.is_tensor(value))
