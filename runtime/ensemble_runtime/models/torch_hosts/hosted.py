"""Puts a function of torch tensors on the host for its device."""

from collections.abc import Collection
from typing import Any

import torch

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.interface import Loaded, Setup
from ensemble_runtime.models.torch_hosts.cuda import CudaHost
from ensemble_runtime.models.torch_hosts.host import Host
from ensemble_runtime.models.torch_hosts.precision import Function, in_precision, tolerance_of
from ensemble_runtime.signature import Signature


def device_of(setup: Setup) -> torch.device:
    if setup.device == "cuda" and not torch.cuda.is_available():
        raise LoadError(
            f"torch {torch.__version__} cannot use the GPU; install a CUDA build, or set device: cpu"
        )
    return torch.device(setup.device)


def host_of(function: Function, setup: Setup, signature: Signature) -> Host:
    if setup.device == "cpu":
        return Host(function, setup, signature)
    return CudaHost(function, setup, signature)


def hosted(
    function: Function, setup: Setup, signature: Signature, saved: Collection[torch.dtype], **rest: Any
) -> Loaded:
    """The whole of a format whose model takes a request's tensors as they are. `saved` is from `widen`."""
    host = host_of(in_precision(function, setup, signature, saved), setup, signature)
    return Loaded(
        signature,
        host,
        isolated=True,
        instances=host.instances,
        tolerance=tolerance_of(setup, saved),
        prepare=host.prepare,
        **rest,
    )
