"""Each model pads its own batches, and no other model or step can tell."""

import asyncio

import numpy as np
import pytest

from tests.graph.graphs import build, call, model, only, tensor

ROWS = [[[-3.0]], [[-1.0, -2.0, -5.0]], [[-4.0, -1.0]]]


def padded(function=lambda x: x, value=0, gives="y FP32 batch length"):
    return model(function, tensor("x FP32 batch length", pad_value=value), gives)


def top(value):
    return padded(lambda x: x.max(1, keepdims=True), value, "y FP32 batch 1")


def total():
    return padded(lambda x: x.sum(1, keepdims=True), 0, "y FP32 batch 1")


@pytest.mark.parametrize(
    ("method", "a", "b"),
    [
        ("mean", padded, lambda: padded(lambda x: x * 3)),
        ("concat", total, total),
        pytest.param("mean", total, lambda: top(-9), id="different pad values"),
        pytest.param("vote", padded, padded, id="padding could win the vote"),
        pytest.param("concat", padded, padded, id="padding would stand between the members"),
        pytest.param("mean", padded, lambda: model(takes="x FP32 batch n", gives="y FP32 batch n")),
    ],
)
async def test_rows_of_different_lengths_get_their_solo_answers(method, a, b):
    endpoint = build({"combine": {"method": method}}, a=(first := a()), b=b())
    together = await asyncio.gather(*(only(endpoint, row) for row in ROWS))
    assert [inputs["x"].shape for inputs in first.seen] == [(3, 3)]
    for row, answer in zip(ROWS, together, strict=True):
        np.testing.assert_array_equal(answer, await only(endpoint, row), strict=True)


async def test_a_request_tensor_that_is_a_member_itself_shows_no_padding():
    spec = "steps: [{name: a, model: a}, {name: both, combine: {method: concat, of: [request.x, a]}}]"
    endpoint = build(spec, a=total())
    answers = await asyncio.gather(*(only(endpoint, row) for row in ROWS))
    assert [answer.tolist() for answer in answers] == [[[*row, sum(row)]] for (row,) in ROWS]


async def test_callers_who_ask_for_some_of_the_outputs_still_share_a_pass():
    endpoint = build("combine: {method: all}", a=(a := padded()), b=padded())
    answers = await asyncio.gather(*(call(endpoint, row, outputs=["a.y"]) for row in ROWS))
    assert ([answer.outputs["a.y"].tolist() for answer in answers], len(a.seen)) == (ROWS, 1)
