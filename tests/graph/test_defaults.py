"""An input with a `default` may be left out, whatever its shape."""

import asyncio

import numpy as np
import pytest

from ensemble_runtime.errors import TooLargeError
from tests.graph.graphs import build, call, model, only, tensor
from tests.models.loading import load
from tests.serving import python_model


async def test_a_default_fills_the_rows_of_the_other_inputs():
    entry = python_model(
        "m", "predict = lambda x, gain: x * gain", {"x": "FP32 batch 2", "gain": "FP32 batch 1"}
    )
    entry["inputs"][1]["default"] = 2
    endpoint = build({}, m=await load(entry))
    rows = np.arange(100, dtype=np.float32).reshape(50, 2)
    given, left_out, alike, long = await asyncio.gather(
        only(endpoint, gain=[[3]]), only(endpoint), only(endpoint, [[5, 6]]), only(endpoint, rows)
    )
    assert (given.tolist(), left_out.tolist(), alike.tolist()) == ([[3, 6]], [[2, 4]], [[10, 12]])
    np.testing.assert_array_equal(long, 2 * rows)


async def test_a_size_that_no_other_input_has_is_one():
    optional = [
        tensor("mask FP32 batch length", default=1),
        tensor("words BYTES batch count -1", default="a"),
        tensor("table FP32 3", default=0.5),
    ]
    seen = {}

    def remember(x, **others):
        seen.update({name: array.tolist() for name, array in others.items()})
        return x

    endpoint = build({}, m=model(remember, ["x FP32 batch length", *optional], "y FP32 batch length"))
    await call(endpoint, [[1, 2], [3, 4]])
    assert seen == {"mask": [[1, 1], [1, 1]], "words": [[[b"a"]], [[b"a"]]], "table": [0.5] * 3}


async def test_a_request_may_leave_out_every_input():
    endpoint = build({}, m=model(takes=tensor("x FP32 batch 2", default=7)))
    assert (await only(endpoint, None)).tolist() == [[7, 7]]


async def test_each_member_of_a_cascade_has_its_own_default_for_its_own_rows():
    def scaling(default):
        return model(
            lambda x, gain: x * gain, ["x FP32 batch 2", tensor("gain FP32 batch 1", default=default)]
        )

    steps = """
    steps:
      - {name: a, model: a}
      - {name: b, model: b, when: {tensor: a, maxBelow: 5}}
      - {name: best, combine: {method: fallback, of: [b, a]}}
    """
    endpoint = build(steps, a=scaling(1), b=scaling(10))
    assert (await only(endpoint, [[1, 2], [8, 9], [3, 4]])).tolist() == [[10, 20], [8, 9], [30, 40]]


async def test_a_default_is_no_larger_than_a_request_could_be():
    endpoint = build(
        {}, m=model(lambda x, wide: x, ["x FP32 batch 2", tensor("wide FP32 batch 4096", default=0)])
    )
    with pytest.raises(TooLargeError, match="the default of input 'wide'"):
        await call(endpoint, np.zeros((10_000, 2), np.float32))
    assert (await only(endpoint)).tolist() == [[1, 2]]
