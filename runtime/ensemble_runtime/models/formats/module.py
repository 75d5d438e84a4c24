"""A `torch.nn.Module` that the Python format has built."""

from pathlib import Path

import torch

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.calling import caller
from ensemble_runtime.models.interface import Loaded, Setup
from ensemble_runtime.models.running.forward import describe
from ensemble_runtime.models.torch_hosts.hosted import device_of, hosted
from ensemble_runtime.models.torch_hosts.precision import weights_of, widen
from ensemble_runtime.signature import Signature
from ensemble_runtime.spec.model import Convention


def load_module(
    setup: Setup, module: torch.nn.Module, signature: Signature, convention: Convention, weights: Path | None
) -> Loaded:
    if weights:
        try:  # torch.load reads a .safetensors file too
            module.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
        except Exception as error:
            raise LoadError(
                f"{weights.name!r} is not its state_dict; to load the weights yourself, give the class a "
                f"`path` parameter. {describe(error)}"
            ) from error
    module = module.eval().to(device_of(setup))
    saved = widen(weights_of(module), setup)
    return hosted(caller(module, convention, signature.inputs), setup, signature, saved)
