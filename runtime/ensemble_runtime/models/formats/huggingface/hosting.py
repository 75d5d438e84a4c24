"""Puts a model on its device's host, where on a CPU it may borrow the threads of idle models."""

import torch

from ensemble_runtime.models.interface import Setup
from ensemble_runtime.models.torch_hosts.host import Host
from ensemble_runtime.models.torch_hosts.hosted import host_of
from ensemble_runtime.models.torch_hosts.precision import Function, tolerance_of
from ensemble_runtime.signature import ANY, BATCH, Dim, Signature, TensorType
from ensemble_runtime.tensors import Tensors


class _BorrowingHost(Host):
    def __init__(self, function: Function, setup: Setup, signature: Signature) -> None:
        super().__init__(function, setup, signature)
        # onnxruntime cannot borrow later, so it starts with all, unless its own instances divide them.
        if (setup.model.instances or 1) == 1:
            self.threads = _free_threads(setup)

    def uncompiled(self, inputs: Tensors) -> Tensors:
        borrow_threads(self._setup)
        return super().uncompiled(inputs)


def host_for(
    function: Function, setup: Setup, inputs: tuple[TensorType, ...], shape: tuple[Dim, ...] = (BATCH, ANY)
) -> Host:
    """For a function that gives one float32 tensor, with a row for each of its inputs' rows."""
    signature = Signature(inputs, (TensorType("result", "FP32", shape),))
    if setup.device == "cpu":
        return _BorrowingHost(function, setup, signature)
    return host_of(function, setup, signature)


def borrow_threads(setup: Setup) -> None:
    """Before a call of the model, take as many threads as are free."""
    threads = _free_threads(setup)
    if threads != torch.get_num_threads():
        torch.set_num_threads(threads)


def _free_threads(setup: Setup) -> int:
    if setup.cores and setup.device == "cpu":
        return setup.cores.threads(setup.threads)
    return setup.threads


def tolerance_for(model: torch.nn.Module, setup: Setup) -> float:
    return tolerance_of(setup, {weight.dtype for weight in model.parameters()})
