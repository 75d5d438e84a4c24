"""Passes on a GPU: a stream for each instance, copies through pinned memory, and CUDA graphs."""

import contextlib
import logging
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ensemble_runtime.batching.rows import take
from ensemble_runtime.models.calling import arrays, named
from ensemble_runtime.models.interface import Setup, bucket
from ensemble_runtime.models.running.forward import describe
from ensemble_runtime.models.running.gpu_gate import GATE
from ensemble_runtime.models.torch_arrays import TORCH_DTYPES, to_array
from ensemble_runtime.models.torch_hosts.host import Host
from ensemble_runtime.models.torch_hosts.precision import Function
from ensemble_runtime.models.torch_hosts.streams import Lease
from ensemble_runtime.signature import Signature, TensorType
from ensemble_runtime.tensors import Array, Tensors

log = logging.getLogger(__name__)

_MOST_GRAPHS = 256  # for each instance; further shapes run eagerly


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: dict[str, torch.Tensor]
    outputs: Mapping[str, Any]


class _Instance(threading.local):
    def __init__(self) -> None:
        self._lease = Lease()  # it ends with the thread, so the loading thread's stream is used again
        self.stream = self._lease.stream
        self.stream.wait_stream(torch.cuda.default_stream())  # where the weights were copied
        self.done = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        self.graphs: dict[object, _Graph] = {}
        self.pool = torch.cuda.graph_pool_handle()  # shared, as its graphs never run at the same time


class _Turns:
    """Passes that share the GPU end together, and it idles while both reload. In turn, one always waits."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last = torch.cuda.Event()  # type: ignore[no-untyped-call]

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        with self._lock:
            self._last.wait()  # the stream waits, not the thread
            yield
            self._last.record()


class CudaHost(Host):
    instances = 2  # so that one batch is copied and launched while another computes

    def __init__(self, function: Function, setup: Setup, signature: Signature) -> None:
        super().__init__(function, setup, signature)
        self._own = _Instance()
        # A model of sequences reads its mask on the host, and would do so holding its turn.
        at_once = setup.model.instances or signature.padded_dims
        self._turn = contextlib.nullcontext if at_once else _Turns().take
        self._batched = next((t for t in signature.inputs if t.batch_axis is not None), None)
        # Both stay off until the warm-up has shown that spare rows change nothing.
        self._captures = False
        self._most_rows = 0

    def __call__(self, inputs: Tensors) -> Tensors:
        own = self._own
        rows = self._rows(inputs)
        size = max(min(bucket(rows), self._most_rows), rows)
        with torch.inference_mode(), torch.cuda.stream(own.stream):
            pinned = {t.name: _pinned(inputs[t.name], t, size - rows) for t in self.signature.inputs}
            key = tuple([value.shape for value in pinned.values()])
            if graph := own.graphs.get(key):
                for name, tensor in graph.inputs.items():
                    tensor.copy_(pinned[name], non_blocking=True)
                with self._turn():
                    graph.graph.replay()
                result = graph.outputs
            else:
                values = _moved(pinned, "cuda")
                with self._turn():
                    result = named(self.function(values), self.signature.outputs)
            back = _moved(result, "cpu")
            own.done.record()
            own.done.synchronize()
            if self._captures and not graph and len(own.graphs) < _MOST_GRAPHS:
                with GATE.alone() as is_alone:
                    if is_alone:  # otherwise a later pass of this shape tries again
                        self._capture(key, _moved(pinned, "cuda"))
        views = {name: to_array(v) if isinstance(v, torch.Tensor) else v for name, v in back.items()}
        if size != rows:
            views = take(self.signature.outputs, views, 0, rows)
        return arrays(views, self.signature.outputs)

    def prepare(self, batches: list[Tensors]) -> None:
        """Each thread picks its own kernels for each shape, so every instance warms up."""
        self._captures = self.compiles
        # A new shape costs a recording, or cuDNN's planning of every convolution, so batches are filled up
        # to one of few sizes. Sequences of free length have no end of shapes anyway.
        if self.compiles or not self.signature.padded_dims:
            self._most_rows = self._rows(batches[0])
        for batch in batches:
            # Serving answers this with smaller passes.
            with contextlib.suppress(torch.OutOfMemoryError):
                self(batch)

    def _rows(self, inputs: Tensors) -> int:
        tensor = self._batched
        return inputs[tensor.name].shape[tensor.batch_axis or 0] if tensor else 1

    def _capture(self, key: object, inputs: dict[str, Any]) -> None:
        """Record the kernels of a shape that has just run, so that one call launches them all."""
        own = self._own
        graph = torch.cuda.CUDAGraph()
        try:
            graph.capture_begin(own.pool, capture_error_mode="thread_local")
            try:
                outputs = named(self.function(inputs), self.signature.outputs)
            finally:
                graph.capture_end()
            if not all(getattr(value, "is_cuda", False) for value in (*inputs.values(), *outputs.values())):
                raise TypeError("some of its inputs or outputs are not on the GPU")
            own.graphs[key] = _Graph(graph, inputs, outputs)
        except Exception as error:
            self._captures = self.compiles = False
            _recover(own.pool)
            cause = describe(error.__context__ or error).partition("\n")[0]
            log.warning("%s runs uncompiled, because a CUDA graph cannot record it: %s", self.name, cause)


def _recover(pool: Any) -> None:
    """A failed recording leaves the allocator and the random generator believing that it goes on."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    torch.zeros(1, device="cuda")
    graph.capture_end()


def _pinned(array: Array, kind: TensorType, spare: int) -> Any:
    """A copy with `spare` more rows. torch pools pinned buffers, and reuses one only after its transfer."""
    axis = kind.batch_axis
    shape = list(array.shape)
    if axis is not None:
        shape[axis] += spare
    value: Any
    if kind.datatype == "BYTES":
        value = target = np.empty(shape, object)
    else:
        value = torch.empty(shape, dtype=TORCH_DTYPES[kind.datatype], pin_memory=True)
        target = to_array(value)
    if spare and axis is not None:
        target = target.swapaxes(0, axis)
        array = array.swapaxes(0, axis)
        target[len(array) :] = array[:1]
        target = target[: len(array)]
    target[...] = array
    return value


def _moved(values: Mapping[str, Any], device: str) -> dict[str, Any]:
    return {
        n: v.to(device, non_blocking=True) if isinstance(v, torch.Tensor) else v for n, v in values.items()
    }
