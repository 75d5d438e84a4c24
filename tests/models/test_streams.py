"""How streams are lent, with a mock of torch's pool and of the driver. tests/gpu has the real ones."""

import ctypes
import itertools
from types import SimpleNamespace

import torch

from ensemble_runtime.models.torch_hosts import streams


def test_no_two_leases_share_a_stream_and_an_ended_one_is_used_again(monkeypatch):
    pool = itertools.cycle(range(1, 33))
    created = itertools.count(100)

    def create(handle, flags):
        ctypes.cast(handle, ctypes.POINTER(ctypes.c_void_p))[0] = next(created)
        return 0

    monkeypatch.setattr(streams, "_seen", set())
    monkeypatch.setattr(streams, "_idle", [])
    monkeypatch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(cuStreamCreate=create))
    monkeypatch.setattr(torch.cuda, "Stream", lambda: SimpleNamespace(cuda_stream=next(pool)))
    monkeypatch.setattr(torch.cuda, "ExternalStream", lambda handle: SimpleNamespace(cuda_stream=handle))
    monkeypatch.setattr(torch.cuda, "default_stream", lambda: SimpleNamespace(synchronize=lambda: None))

    leases = [streams.Lease() for _ in range(40)]
    assert [lease.stream.cuda_stream for lease in leases] == [*range(1, 33), *range(100, 108)]
    del leases[5]
    assert streams.Lease().stream.cuda_stream == 6
    leases.clear()
