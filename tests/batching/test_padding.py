"""Padding never makes a batch much larger than what its callers sent."""

import asyncio

import looptime
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import REGISTRY

from ensemble_runtime.batching import padding
from ensemble_runtime.signature import Signature, TensorType
from tests.batching.stubs import Stub, ask, batcher
from tests.graph.graphs import build, model, only, tensor


def ink():
    takes = tensor("x FP32 batch height width", pad_value=0)
    return model(lambda x: x.sum((1, 2)), takes, "y FP32 batch")


@pytest.mark.looptime
async def test_wide_images_and_tall_ones_get_passes_of_their_own():
    endpoint = build({}, a=(stub := ink()))
    images = [np.ones((1, *shape), np.float32) for shape in [(4, 300), (300, 4), (4, 299), (299, 4)] * 6]
    answers = await asyncio.gather(*(only(endpoint, image) for image in images))
    assert [answer.item() for answer in answers] == [image.size for image in images]
    assert [inputs["x"].shape for inputs in stub.seen] == [(12, 4, 300), (12, 300, 4)]


@pytest.mark.looptime
async def test_the_metrics_count_padding_on_the_shape_of_the_batch():
    def counted():
        names = ("ensemble_batched_positions_total", "ensemble_padding_positions_total")
        return np.array([REGISTRY.get_sample_value(name, {"model": "stub"}) or 0 for name in names])

    front, before = batcher(ink()), counted()
    await asyncio.gather(ask(front, np.ones((1, 2, 3))), ask(front, np.ones((1, 3, 2))))
    assert (counted() - before).tolist() == [18, 6]


SIZE = st.sampled_from([0, 1, 1, 2, 3, 8, 30])
DIMS = st.lists(st.sampled_from("abc"), min_size=1, max_size=3)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    shapes=st.lists(DIMS, min_size=1, max_size=3),
    limit=st.sampled_from([4, 32]),
    break_even=st.sampled_from([32.0, 1e12]),
    depth=st.integers(1, 2),
    traffic=st.lists(
        st.fixed_dictionaries(
            {"batch": st.integers(1, 5), "a": SIZE, "b": SIZE, "c": SIZE, "router": st.integers(0, 3)}
        ),
        min_size=2,
        max_size=24,
    ),
)
def test_no_tensor_grows_by_more_than_a_small_multiple(shapes, limit, break_even, depth, traffic):
    inputs = [TensorType(f"x{i}", "BOOL", ("batch", *dims), pad_value=0) for i, dims in enumerate(shapes)]
    signature = Signature(tuple(inputs), (TensorType("y", "INT64", ("batch",)),))

    def count(**arrays):
        return {"y": sum(array.sum(tuple(range(1, array.ndim))) for array in arrays.values())}

    async def send(fronts, request):
        arrays = {t.name: np.ones([request[dim] for dim in t.shape], bool) for t in inputs}
        answer = await ask(fronts[request["router"]], arrays)
        np.testing.assert_array_equal(answer["y"], count(**arrays)["y"])

    async def scenario():
        fronts = [batcher(stub := Stub(count, signature, limit), is_second_queue=depth == 2)] * 4
        if depth == 2:  # each router has a queue before the pod's
            fronts = [batcher(front) for front in fronts]
        await asyncio.gather(*(send(fronts, request) for request in traffic))
        for name in stub.seen[0]:
            passes = [seen[name] for seen in stub.seen]
            if depth == 1:
                assert all(array.size <= 3 * array.sum() for array in passes)
            # A slice of a padded batch may hold only its short rows, so the bound is on the whole.
            assert sum(array.size for array in passes) <= 3.75 * sum(array.sum() for array in passes)

    with asyncio.Runner() as runner, pytest.MonkeyPatch.context() as patch:
        patch.setattr(padding, "_LEAST_OVERHEAD", break_even)
        looptime.patch_event_loop(runner.get_loop(), _enabled=True)
        runner.run(scenario())


@pytest.mark.looptime
@pytest.mark.parametrize(
    ("output", "lengths", "passes"),
    [
        pytest.param("batch", [100] + [1] * 31, [(3, 100), (29, 1)], id="one huge row"),
        pytest.param("batch", [100] + [40] * 31, [(32, 100)], id="within the bound"),
        pytest.param("batch n n", [100] + [40] * 31, [(4, 100), (28, 40)], id="an output for each pair"),
    ],
)
async def test_the_bound_holds_where_padding_seems_to_cost_nothing(monkeypatch, output, lengths, passes):
    def zeros(x):
        return np.zeros([len(x)] + [x.shape[1]] * output.count("n"))

    monkeypatch.setattr(padding, "_LEAST_OVERHEAD", 1e12)
    front = batcher(stub := model(zeros, tensor("x FP32 batch n", pad_value=0), f"y FP32 {output}"))
    await asyncio.gather(*(ask(front, np.ones((1, length))) for length in lengths))
    assert [inputs["x"].shape for inputs in stub.seen] == passes
