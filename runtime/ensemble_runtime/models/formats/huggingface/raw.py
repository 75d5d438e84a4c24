"""`task: raw`: the model's own tensors, in and out. The outputs are found by running it."""

from collections.abc import Mapping
from typing import Any

import torch

from ensemble_runtime.errors import InvalidError, LoadError, listed
from ensemble_runtime.models.formats.huggingface.hosting import tolerance_for
from ensemble_runtime.models.formats.huggingface.images import Images
from ensemble_runtime.models.formats.huggingface.pretrained import Pretrained
from ensemble_runtime.models.formats.huggingface.text import token_types
from ensemble_runtime.models.interface import Loaded
from ensemble_runtime.models.signatures.declared import signature_of
from ensemble_runtime.models.torch_arrays import DATATYPES, TORCH_DTYPES
from ensemble_runtime.models.torch_hosts.hosted import host_of
from ensemble_runtime.signature import ANY, BATCH, Signature, TensorType
from ensemble_runtime.spec.model import Tensor
from ensemble_runtime.tensors import Tensors

_TRIALS = ({BATCH: 2, "length": 5}, {BATCH: 3, "length": 7})


def load(pretrained: Pretrained) -> Loaded:
    setup = pretrained.setup
    model = pretrained.setup.model
    inputs = _listed(_inputs(pretrained), model.inputs)
    if pretrained.kind is None:  # such as audio, for which we cannot generate a sample input
        signature = signature_of(model)
    else:
        signature = signature_of(
            model, Signature(inputs, _listed(_outputs(pretrained, inputs), model.outputs))
        )

    def function(values: Mapping[str, Any]) -> Any:
        result = pretrained.tensors(values)
        return {t.name: result[t.name].to(TORCH_DTYPES[t.datatype]) for t in signature.outputs}

    host = host_of(function, setup, signature)
    tables = {}
    if pretrained.kind == "text":
        tables["input_ids"] = pretrained.model.get_input_embeddings().num_embeddings
        if types := getattr(pretrained.config, "type_vocab_size", 0):
            tables["token_type_ids"] = types

    def forward(tensors: Tensors) -> Tensors:
        # On a GPU, an index past the end of a table would break the CUDA context for every caller.
        for name, size in tables.items():
            if (ids := tensors.get(name)) is not None:
                if not 0 < ids.shape[-1] <= pretrained.most_tokens:
                    raise InvalidError(f"input {name!r} must have 1 to {pretrained.most_tokens} tokens a row")
                if ids.min() < 0 or ids.max() >= size:
                    raise InvalidError(f"input {name!r} must hold values from 0 to {size - 1}")
        return host(tensors)

    tolerance = tolerance_for(pretrained.model, setup)
    return Loaded(
        signature,
        forward,
        isolated=True,
        measurable=True,
        instances=host.instances,
        tolerance=tolerance,
        prepare=host.prepare,
        independent=pretrained.kind is not None and not pretrained.repository.trusted,
    )


def _listed(known: tuple[TensorType, ...], written: list[Tensor]) -> tuple[TensorType, ...]:
    """Most of a model's tensors are optional, so those that the manifest lists are the ones served."""
    by_name = {tensor.name: tensor for tensor in known}
    for tensor in written:
        if tensor.name not in by_name:
            if tensor.datatype is None or tensor.shape is None:
                raise LoadError(
                    f"{tensor.name!r} is not one of {listed(by_name)}, so it needs a datatype and shape"
                )
            by_name[tensor.name] = TensorType(tensor.name, tensor.datatype, tuple(tensor.shape))
    return tuple(by_name[tensor.name] for tensor in written) or known


def _inputs(pretrained: Pretrained) -> tuple[TensorType, ...]:
    if pretrained.kind == "text":
        return token_types(pretrained.model, pretrained.tokenizer)
    if pretrained.kind == "image":
        images = Images(pretrained)
        shape = images.dense(images.examples(1))["pixel_values"].shape[1:]
        return (TensorType("pixel_values", "FP32", (BATCH, *shape)),)
    return ()


def _outputs(pretrained: Pretrained, inputs: tuple[TensorType, ...]) -> tuple[TensorType, ...]:
    def trial(sizes: Mapping[str, int]) -> dict[str, torch.Tensor]:
        values = {}
        for tensor in inputs:
            shape = [d if isinstance(d, int) and d != ANY else sizes.get(str(d), 8) for d in tensor.shape]
            values[tensor.name] = torch.ones(shape, dtype=TORCH_DTYPES[tensor.datatype], device=device)
        with torch.inference_mode():
            return pretrained.tensors(values)

    device = pretrained.model.device
    first, second = map(trial, _TRIALS)
    names = {(size, _TRIALS[1][name]): name for name, size in _TRIALS[0].items()}
    classifies = "Classification" in type(pretrained.model).__name__
    return tuple(
        TensorType(
            name,
            "FP32" if value.is_floating_point() else DATATYPES[value.dtype],
            tuple(
                a if a == b else names.get((a, b), ANY)
                for a, b in zip(value.shape, second[name].shape, strict=True)
            ),
            labels=pretrained.labels if classifies and name == "logits" else None,
        )
        for name, value in first.items()
    )
