"""Slices reach the caller as their passes end, and a slow reader holds back only itself."""

import asyncio
import contextlib

import numpy as np
import pytest

from ensemble_runtime.batching.policy import Policy
from ensemble_runtime.errors import DeadlineError, ModelError
from tests.graph.graphs import build, model, nothing_left, now, only, request

pytestmark = pytest.mark.looptime

ROWS = np.arange(2000, dtype=np.float32).reshape(-1, 2)
ALONE = "{}"


def doubler(**keywords):
    return model(lambda x: x * 2, max_rows=2, seconds=1, **keywords)


async def messages(endpoint, rows):
    """(seconds since the start, row offset, outputs) of each."""
    started = now()
    return [
        (
            round(now() - started),
            r.parameters.get("row_offset"),
            {n: a.tolist() for n, a in r.outputs.items()},
        )
        async for r, _ in endpoint.stream(request(rows))
    ]


async def test_each_slice_comes_as_its_pass_ends_and_the_other_outputs_come_last():
    spec = """
    steps: [{name: a, model: a}, {name: sum, model: b, inputs: {x: a}}]
    outputs: {doubled: a, total: sum}
    """
    endpoint = build(spec, a=doubler(), b=model(lambda x: x.sum(), "x FP32 n 2", "y FP32", seconds=1))
    assert await messages(endpoint, ROWS[:3]) == [
        (1, 0, {"doubled": [[0, 2], [4, 6]]}),
        (2, 2, {"doubled": [[8, 10]]}),
        (3, None, {"total": 30}),
    ]


async def test_a_combined_output_is_not_sliced():
    endpoint = build("combine: {method: mean}", a=doubler(), b=doubler())
    assert await messages(endpoint, ROWS[:3]) == [(2, None, {"y": (ROWS[:3] * 2).tolist()})]


async def test_no_rows_are_one_empty_slice():
    assert await messages(build(ALONE, a=doubler()), ROWS[:0]) == [(0, 0, {"y": []}), (0, None, {})]


async def test_slices_follow_the_axis_of_the_rows():
    endpoint = build(ALONE, a=doubler(takes="x FP32 2 batch", gives="y FP32 2 batch"))
    slices = [(offset, outputs) for _, offset, outputs in await messages(endpoint, ROWS[:3].T)]
    assert slices == [(0, {"y": [[0, 4], [2, 6]]}), (2, {"y": [[8], [10]]}), (None, {})]


async def test_a_stream_is_not_refused_for_its_own_slices():
    endpoint = build(ALONE, Policy(max_queued_rows=2), a=doubler())
    assert [offset for _, offset, _ in await messages(endpoint, ROWS[:8])] == [0, 2, 4, 6, None]


async def test_a_reader_that_stalls_holds_back_only_its_own_request_and_one_that_leaves_ends_it():
    a = doubler()
    endpoint = build(ALONE, a=a)
    async with nothing_left(), contextlib.aclosing(endpoint.stream(request(ROWS))) as stream:
        await anext(stream)
        await asyncio.sleep(30)
        assert len(a.seen) == 2
        started = now()
        assert (await only(endpoint)).tolist() == [[2, 4]]
        assert now() - started == pytest.approx(1)
        assert (await anext(stream))[0].parameters["row_offset"] == 2
    await asyncio.sleep(30)
    assert len(a.seen) <= 5


async def test_a_reader_that_never_returns_is_dropped_at_the_deadline():
    stream = build(ALONE, a=doubler()).stream(request(ROWS), {}, 10)
    async with nothing_left():
        await anext(stream)
        await asyncio.sleep(11)
    with pytest.raises(DeadlineError, match="step 'a'"):
        await anext(stream)


async def test_a_slice_that_fails_ends_the_stream_and_its_other_slices():
    def picky(x):
        if (x >= 4).any():
            raise ValueError("too large")
        return x

    a = model(picky, max_rows=2, seconds=1, instances=3)
    async with nothing_left():
        with pytest.raises(ModelError, match="step 'a': too large"):
            await messages(build(ALONE, a=a), ROWS)
    assert len(a.seen) < 8
