"""The choice of a batch size from timings, and what a queue does with it."""

import math
import random

import numpy as np
import pytest

from ensemble_runtime.batching.batcher import Batcher
from ensemble_runtime.batching.policy import Policy
from ensemble_runtime.batching.sizes import Measured, choose, limited
from ensemble_runtime.signature import Signature, TensorType
from ensemble_runtime.tensors import strings
from tests.batching.stubs import RAGGED, ROWS, Stub, ask, results

# The fixed time of a pass and the time of each row, in seconds; the most rows allowed; the size to choose.
MODELS = {
    "a small network": (50e-6, 2e-6, 4096, 2048),
    "a forest": (0.008, 5e-6, 4096, 4096),
    "a large forest": (0.04, 40e-6, 4096, 2048),
    "a network of real size": (0.001, 70e-6, 4096, 128),
    "a text encoder": (0.02, 0.01, 4096, 32),
    "a vision transformer": (0.01, 0.15, 4096, 4),
    "a detector": (0.05, 2, 4096, 4),
    "a text encoder on a GPU": (0.003, 50e-6, 256, 256),
    "an export for 48 rows": (50e-6, 2e-6, 48, 48),
    "an export for 3 rows": (50e-6, 2e-6, 3, 3),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_pass_grows_while_it_is_short_and_that_pays(name):
    fixed, each, most, expected = MODELS[name]
    timed = []

    def seconds_of(rows):
        timed.append(fixed + each * rows)
        return timed[-1]

    assert choose(seconds_of, most)[0] == expected
    assert sum(timed) < 2.1


@pytest.mark.parametrize("name", MODELS)
def test_noise_costs_little_speed_and_adds_little_wait(name):
    fixed, each, most, expected = MODELS[name]
    chance = random.Random(0)
    for _ in range(200):
        rows, _ = choose(lambda rows: (fixed + each * rows) * chance.uniform(1, 1.5), most)
        per_row = [(0.0005 + fixed) / size + each for size in (rows, expected)]
        assert per_row[0] < 2 * per_row[1]
        assert fixed + each * rows <= max(1 if rows <= 32 else 0.025, 7.5 * (fixed + each))


@pytest.mark.parametrize("stalled", [1, 32, 64, 512])
def test_one_stalled_timing_leaves_a_quick_model_at_least_the_usual_size(stalled):
    assert choose(lambda rows: 0.9 if rows == stalled else 50e-6 + 2e-6 * rows, 4096)[0] >= 32


@pytest.mark.parametrize(("fails_from", "expected"), [(1, None), (20, None), (64, 32), (512, 128)])
def test_the_size_keeps_well_below_one_that_fails(fails_from, expected):
    chosen = choose(lambda rows: math.inf if rows >= fails_from else 0.001, 4096)
    assert (chosen and chosen[0]) == expected


def queue_for(stub, measured, timeout=60):
    return Batcher("stub", stub, limited(Policy(), stub.signature, measured, timeout))


@pytest.mark.looptime
@pytest.mark.parametrize(("timeout", "sizes"), [(60, [64, 36]), (2, [32, 32, 32, 4])])
async def test_a_short_deadline_makes_passes_smaller(timeout, sizes):
    stub = Stub(signature=ROWS, max_rows=64)
    await ask(queue_for(stub, Measured(64, 1, 4), timeout), range(100))
    assert list(map(len, stub.batches)) == sizes


@pytest.mark.looptime
@pytest.mark.parametrize(("length", "sizes"), [(32, [256]), (64, [128] * 2), (10_000, [32] * 8)])
async def test_rows_far_larger_than_the_samples_count_as_several(length, sizes):
    stub = Stub(signature=RAGGED, max_rows=256)
    front = queue_for(stub, Measured(256, 0.01, row_bytes=8 * 4))
    sent = [np.full((1, length), row + 1) for row in range(256)]
    assert await results(*(ask(front, x) for x in sent)) == [(2 * x).tolist() for x in sent]
    assert list(map(len, stub.batches)) == sizes


@pytest.mark.looptime
async def test_a_short_text_does_not_wait_for_all_of_a_request_of_long_ones():
    signature = Signature((TensorType("x", "BYTES", ("batch",)),), (TensorType("y", "BYTES", ("batch",)),))
    stub = Stub(lambda x: {"y": x}, signature, max_rows=256)
    front = queue_for(stub, Measured(256, 0.01, row_bytes=40))
    long = ask(front, {"x": strings(["word " * 1000] * 100, [100])})
    assert await results(ask(front, {"x": strings(["word"], [1])})) == [[b"word"]]
    assert not long.done()
    assert len((await long)["y"]) == 100
    assert list(map(len, stub.batches)) == [32, 32, 32, 5]
