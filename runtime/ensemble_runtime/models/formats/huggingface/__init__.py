"""A transformers repository. `classify` and `embed` take text or images; `raw` takes the model's tensors."""

import itertools

import torch

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.declared import signature_of
from ensemble_runtime.models.format import Loaded, Setup
from ensemble_runtime.models.formats.huggingface import heads, raw
from ensemble_runtime.models.formats.huggingface.images import Images
from ensemble_runtime.models.formats.huggingface.padding import is_worth_skipping
from ensemble_runtime.models.formats.huggingface.repository import Repository
from ensemble_runtime.models.formats.huggingface.text import Text
from ensemble_runtime.models.torch_host import host_of, tolerance_of
from ensemble_runtime.signature import BATCH, Signature, TensorType
from ensemble_runtime.tensors import Array, Tensors, strings


def load(setup: Setup) -> Loaded:
    repository = Repository(setup)
    if repository.task == "raw":
        return raw.load(repository)
    if repository.kind is None:
        raise LoadError(f"`task: {repository.task}` is for text and images, but this takes neither; use raw")
    reader = Text(repository) if repository.kind == "text" else Images(repository)
    function, output = (heads.classify if repository.task == "classify" else heads.embed)(repository)
    host = host_of(function, setup, Signature(reader.tensors, (output,)))
    found = Signature((TensorType(repository.kind, "BYTES", (BATCH,)),), (output,))
    signature = signature_of(setup.model, found)
    takes, gives = signature.inputs[0].name, signature.outputs[0].name

    def borrow(*_: object) -> None:
        if cores and (threads := cores.threads(setup.threads)) != torch.get_num_threads():
            torch.set_num_threads(threads)

    if cores := setup.cores if setup.device == "cpu" else None:
        host.threads = cores.threads(setup.threads)  # onnxruntime cannot borrow later, so it starts with all
        lists = [module for module in repository.model.modules() if isinstance(module, torch.nn.ModuleList)]
        for layer in {repository.model, *itertools.chain(*lists)} - {None}:
            layer.register_forward_pre_hook(borrow)
    skipper = reader.skipper if isinstance(reader, Text) else None

    def call(tensors: Tensors) -> Array:
        if skipper and is_worth_skipping(mask := tensors["attention_mask"]):
            with skipper.skipping(mask):
                return host.uncompiled(tensors)[output.name]
        return host(tensors)[output.name]

    def forward(inputs: Tensors) -> Tensors:
        return {gives: reader.run(list(inputs[takes]), call)}

    return Loaded(
        signature,
        forward,
        isolated=True,
        instances=host.instances,
        tolerance=tolerance_of(setup, repository.saved),
        example=lambda rows: {takes: strings(reader.examples(rows), [rows])},
        prepare=lambda batches: host.prepare([reader.dense(list(batch[takes])) for batch in batches]),
        on_unbatched=reader.stop_padding if isinstance(reader, Text) else None,
    )
