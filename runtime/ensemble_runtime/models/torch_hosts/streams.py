"""A CUDA stream for each instance, however many a process has.

`torch.cuda.Stream()` hands out the same 32 streams in turn, and instances that share one wait for each
other's passes. torch's other pools have higher priorities, with which one model could starve another.
"""

import ctypes
import logging
from typing import Any

import torch

log = logging.getLogger(__name__)

_NON_BLOCKING = 1  # like torch's streams, it does not wait for the default stream

_seen: set[int] = set()
# Streams are used again and never destroyed, because torch's allocator keeps memory for each.
_idle: list[Any] = []


class Lease:
    """No other instance gets this stream while the lease lives."""

    stream: Any = None

    def __init__(self) -> None:
        try:
            self.stream = _idle.pop()
        except IndexError:
            self.stream = _new_stream()

    def __del__(self) -> None:
        if self.stream is not None:
            _idle.append(self.stream)


def _new_stream() -> Any:
    stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    if stream.cuda_stream not in _seen:
        _seen.add(stream.cuda_stream)
        return stream
    # The driver creates a stream in the thread's current context, which this call makes torch's.
    torch.cuda.default_stream().synchronize()
    handle = ctypes.c_void_p()
    # torch's own `cudaStreamCreate` takes no flags.
    if error := ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING):
        log.warning("two instances share a CUDA stream, because creating one failed with error %d", error)
        return stream
    return torch.cuda.ExternalStream(handle.value)  # type: ignore[no-untyped-call]
