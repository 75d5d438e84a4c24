"""Puts a model on its device's host, where on a CPU it may borrow the threads of idle neighbours."""

import itertools

import torch

from ensemble_runtime.models.format import Setup
from ensemble_runtime.models.torch_host import Function, Host, host_of, tolerance_of
from ensemble_runtime.signature import ANY, BATCH, Signature, TensorType


def host_for(function: Function, setup: Setup, inputs: tuple[TensorType, ...]) -> Host:
    """For a function that gives one float32 matrix, with a row for each of its inputs' rows."""
    host = host_of(function, setup, Signature(inputs, (TensorType("result", "FP32", (BATCH, ANY)),)))
    if setup.cores and setup.device == "cpu":  # onnxruntime cannot borrow later, so it starts with all
        host.threads = setup.cores.threads(setup.threads)
    return host


def borrow_threads(model: torch.nn.Module, setup: Setup) -> None:
    """Before each layer, take as many threads as are free."""
    cores = setup.cores
    if not cores or setup.device != "cpu":
        return

    def borrow(*_: object) -> None:
        if (threads := cores.threads(setup.threads)) != torch.get_num_threads():
            torch.set_num_threads(threads)

    lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    for layer in {model, *itertools.chain(*lists)} - {None}:
        layer.register_forward_pre_hook(borrow)


def tolerance_for(model: torch.nn.Module, setup: Setup) -> float:
    return tolerance_of(setup, {weight.dtype for weight in model.parameters()})
