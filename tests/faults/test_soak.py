"""Mixed requests, some of them cancelled, leave nothing behind."""

import numpy as np
import pytest

from benchmarks.chaos import soak
from benchmarks.chaos.watch import MIB, resident_mib
from ensemble_runtime.errors import ServingError
from tests.serving import eventually, python_model, serve, service

FAILING = """
import time
def predict(x):
    time.sleep(x[0] / 1000)
    raise ValueError
"""


def test_memory_tasks_and_descriptors_end_where_they_were_after_warming_up():
    figures = soak.run(requests=3000)
    assert figures["requests"] == 3000
    assert figures["outcomes"]["gRPC: right"] and any(": left" in outcome for outcome in figures["outcomes"])


def test_a_failed_request_frees_its_tensors_without_waiting_for_the_collector():
    failing = python_model("failing", FAILING, {"x": "UINT8 size"}, {"y": "UINT8 size"})
    with serve(service({"models": [failing]}), split=True) as served:
        before = resident_mib(served)
        # Larger than what the allocator keeps for reuse. Some callers time out before the model raises.
        for milliseconds, parameters in [(0, {}), (250, {"timeout": 200_000})] * 3:
            with pytest.raises(ServingError):
                served.call({"x": np.full(34 * MIB, milliseconds, np.uint8)}, parameters)
        eventually(lambda: resident_mib(served) < before + 250, 10)
