"""The tasks that do more than read one vector from the model. Each has a file, with a `Task` in it."""

import importlib
import logging
from typing import Any

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.formats.huggingface.hosting import tolerance_for
from ensemble_runtime.models.formats.huggingface.pretrained import Pretrained
from ensemble_runtime.models.formats.huggingface.tasks.task import Task
from ensemble_runtime.models.interface import Loaded
from ensemble_runtime.models.signatures.declared import served_outputs, signature_of
from ensemble_runtime.signature import Signature
from ensemble_runtime.spec.model import Model
from ensemble_runtime.tensors import Tensors, scalar

log = logging.getLogger(__name__)

# By task, its file and its class.
TASKS = {
    "tag": ("tag", "Tag"),
    "answer": ("answer", "Answer"),
    "zero-shot": ("zero_shot", "ZeroShot"),
    "detect": ("detect", "Detect"),
    "transcribe": ("transcribe", "Transcribe"),
    "generate": ("generate", "Generate"),
}


def load(pretrained: Pretrained) -> Loaded:
    setup = pretrained.setup
    task = _task(pretrained)
    own_names = [tensor.name for tensor in task.outputs]
    served = served_outputs(own_names, setup.model)
    signature = _signature(setup.model, task, served)
    takes = [tensor.name for tensor in signature.inputs[: len(task.inputs)]]
    settings = signature.inputs[len(task.inputs) :]
    defaults = {t.name: scalar(t.name, t.datatype, t.default) for t in settings if t.default is not None}
    gives = dict(zip(served, [tensor.name for tensor in signature.outputs], strict=True))

    def forward(tensors: Tensors) -> Tensors:
        given = defaults | tensors
        keywords = {name: _plain(given[name].item()) for name in defaults}
        outputs = task.run(*[given[name] for name in takes], **keywords)
        return {gives[name]: array for name, array in zip(own_names, outputs, strict=True) if name in gives}

    def example(rows: int) -> Tensors:
        quick = {
            t.name: scalar(t.name, t.datatype, task.quick[t.name])
            for t in task.settings
            if t.name in task.quick
        }
        return defaults | quick | dict(zip(takes, task.examples(rows), strict=True))

    def prepare(batches: list[Tensors]) -> None:
        task.prepare([len(batch[takes[0]]) for batch in batches])

    if setup.model.compile and not task.compiles:
        log.warning(
            "%s runs uncompiled: `task: %s` cannot be compiled", setup.model.name, pretrained.repository.task
        )
    return Loaded(
        signature,
        forward,
        isolated=True,
        measurable=task.measurable,
        instances=task.instances,
        tolerance=tolerance_for(pretrained.model, setup),
        independent=not (task.pads or pretrained.repository.trusted),
        example=example,
        prepare=prepare if task.compiles else None,
        on_unbatched=task.stop_sharing,
    )


def _task(pretrained: Pretrained) -> Task:
    file, name = TASKS[pretrained.repository.task]
    if file == "generate" and pretrained.kind == "image":
        file, name = "caption", "Caption"
    try:
        module = importlib.import_module(f"{__name__}.{file}")
    except ModuleNotFoundError as error:
        raise LoadError(
            f"it needs {error.name}, which is missing; run: pip install 'ensemble-serving[huggingface]'"
        ) from None
    task: Task = getattr(module, name)(pretrained)
    return task


def _signature(manifest: Model, task: Task, served: list[str]) -> Signature:
    """The manifest may rename the inputs without listing the settings, and list just one of those."""
    names = [setting.name for setting in task.settings]
    renamed = manifest.model_copy(update={"inputs": [t for t in manifest.inputs if t.name not in names]})
    main = signature_of(renamed, Signature(task.inputs, tuple(t for t in task.outputs if t.name in served)))
    changed = manifest.model_copy(
        update={"inputs": [t for t in manifest.inputs if t.name in names], "outputs": []}
    )
    settings = signature_of(changed, Signature(task.settings, ())).inputs
    return Signature((*main.inputs, *settings), main.outputs)


def _plain(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value
