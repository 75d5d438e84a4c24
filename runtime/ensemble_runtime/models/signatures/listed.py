"""Serves only the outputs that the manifest lists. A format that can skip the others' work does so itself."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ensemble_runtime.models.calling import named
from ensemble_runtime.models.interface import Loaded
from ensemble_runtime.spec.model import Model
from ensemble_runtime.tensors import Tensors


def with_listed_outputs(loaded: Loaded, model: Model) -> Loaded:
    every = loaded.signature.outputs
    names = {tensor.name for tensor in model.outputs}
    kept = tuple(tensor for tensor in every if tensor.name in names)
    if not kept or kept == every:
        return loaded

    def forward(inputs: Tensors) -> Mapping[str, Any]:
        outputs = named(loaded.forward(inputs), every)
        return {name: value for name, value in outputs.items() if name in names}

    return replace(loaded, signature=replace(loaded.signature, outputs=kept), forward=forward)
