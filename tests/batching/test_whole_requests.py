"""The queue of a model that takes a list of whole requests in each pass."""

import asyncio

import numpy as np
import pytest

from ensemble_runtime.batching.policy import Policy
from ensemble_runtime.batching.whole_requests import PACKED, WholeRequestBatcher, WholeRequests, run_packed
from ensemble_runtime.errors import InvalidError, ModelError
from ensemble_runtime.servable import Call
from tests.batching.stubs import ROWS, Stub, ask, results

pytestmark = pytest.mark.looptime


def queue(**policy):
    """With the passes that its model has had. It refuses a request with 0, and a negative value breaks it."""
    passes = []

    def execute(requests):
        passes.append([request["x"].tolist() for request in requests])
        if any((request["x"] < 0).any() for request in requests):
            raise ValueError("negative")
        return [{"y": r["x"].cumsum()} if r["x"].all() else InvalidError("zero") for r in requests]

    runner = Stub(lambda **packed: run_packed(execute, packed), PACKED, max_rows=4)
    model = WholeRequests(ROWS.unbatched(), lambda inputs: (len(inputs["x"]), b""))
    return WholeRequestBatcher("stub", runner, Policy(**policy), model), passes


async def test_requests_share_a_pass_up_to_its_rows_and_none_is_sliced():
    front, passes = queue()
    requests = [[1], [2, 3], [4, 5], [6, 6, 6, 6, 6], [7]]
    answers = await results(*(ask(front, x) for x in requests))
    assert answers == [np.cumsum(x).tolist() for x in requests]
    assert passes == [[[1], [2, 3]], [[4, 5]], [[6, 6, 6, 6, 6]], [[7]]]


async def test_a_request_that_the_model_refuses_fails_alone_with_no_second_pass():
    front, passes = queue()
    first, refused, last = await results(ask(front, [1]), ask(front, [0]), ask(front, [2]))
    assert (first, type(refused), last, len(passes)) == ([1], InvalidError, [2], 1)


async def test_a_request_that_breaks_the_pass_fails_alone():
    front, _ = queue()
    first, guilty, last = await results(ask(front, [1]), ask(front, [-1]), ask(front, [2]))
    assert (first, type(guilty), last) == ([1], ModelError, [2])


async def test_the_delay_gathers_requests_and_one_that_left_is_not_computed(looptime):
    front, passes = queue(delay=10)
    first, leaving = ask(front, [1]), ask(front, [2])
    await asyncio.sleep(6)
    leaving.cancel()
    await results(first, ask(front, [3]))
    assert (passes, looptime) == ([[[1], [3]]], 11)


async def test_each_request_of_a_group_gets_its_own_result():
    front, passes = queue()
    got = {}
    group = {"x": np.float32([[1, 2], [0, 1], [3, 4]])}
    front.submit(group, 3, Call(1000), lambda requests, result: got.update({requests: result}))
    await asyncio.sleep(5)
    assert passes == [[[1, 2], [0, 1]], [[3, 4]]]
    assert [got[range(i, i + 1)]["y"].tolist() for i in (0, 2)] == [[[1, 3]], [[3, 7]]]
    assert isinstance(got[range(1, 2)], InvalidError)
