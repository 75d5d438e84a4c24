"""A `torch.nn.Module` that the Python format has built."""

from pathlib import Path

import torch

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.calling import caller
from ensemble_runtime.models.format import Loaded, Setup
from ensemble_runtime.models.torch_host import hosted, placed
from ensemble_runtime.signature import Signature
from ensemble_runtime.spec.model import Convention


def load_module(
    setup: Setup, module: torch.nn.Module, signature: Signature, convention: Convention, weights: Path | None
) -> Loaded:
    if weights:
        if weights.is_dir():
            raise LoadError("point `uri` at the file of weights, or give the class a `path` parameter")
        # torch.load reads a .safetensors file too.
        module.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
    module = placed(module, setup)
    return hosted(caller(module, convention, signature.inputs), setup, signature, module.parameters())
