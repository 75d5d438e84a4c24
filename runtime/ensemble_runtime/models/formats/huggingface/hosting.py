"""Puts a model on its device's host, where on a CPU it may borrow the threads of idle models."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import torch

from ensemble_runtime.models.interface import Setup
from ensemble_runtime.models.torch_hosts.host import Host
from ensemble_runtime.models.torch_hosts.hosted import host_of
from ensemble_runtime.models.torch_hosts.precision import Function, tolerance_of
from ensemble_runtime.signature import ANY, BATCH, Dim, Signature, TensorType
from ensemble_runtime.tensors import Tensors

T = TypeVar("T")


class _Thread(threading.local):
    is_worker = False  # of `Workers`


_thread = _Thread()


class _BorrowingHost(Host):
    def __init__(self, function: Function, setup: Setup, signature: Signature) -> None:
        super().__init__(function, setup, signature)
        # onnxruntime cannot borrow later, so it starts with all, unless its own instances divide them.
        if (setup.model.instances or 1) == 1:
            self.threads = free_threads(setup)

    def uncompiled(self, inputs: Tensors) -> Tensors:
        borrow_threads(self._setup)
        return super().uncompiled(inputs)

    def _threads_of_call(self) -> int:
        return 1 if _thread.is_worker else self.threads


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
    threads = free_threads(setup)
    if threads != torch.get_num_threads():
        torch.set_num_threads(threads)


class Workers:
    """Runs several calls of a model at once, each on one core.

    One call on all the cores would leave them idle during its Python, and between its operations.
    """

    def __init__(self, name: str) -> None:
        self._pool = ThreadPoolExecutor(os.cpu_count(), f"{name}-worker", initializer=_become_worker)

    def run(self, function: Callable[[list[int]], T], shares: Sequence[list[list[int]]]) -> list[T]:
        """A worker makes the calls of one share in turn. Gives the results of all, share after share."""
        if len(shares) == 1:
            return list(map(function, shares[0]))
        futures = [self._pool.submit(list, map(function, share)) for share in shares]
        wait(futures)  # so that nothing still runs when a failure is raised
        return [result for future in futures for result in future.result()]


def _become_worker() -> None:
    _thread.is_worker = True


def free_threads(setup: Setup) -> int:
    if _thread.is_worker:
        return 1
    if setup.cores and setup.device == "cpu":
        return setup.cores.threads(setup.threads)
    return setup.threads


def tolerance_for(model: torch.nn.Module, setup: Setup) -> float:
    return tolerance_of(setup, {weight.dtype for weight in model.parameters()})
