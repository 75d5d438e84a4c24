"""Large tensors are combined on a thread, a block at a time, with the same results."""

import asyncio

import numpy as np
import pytest

from ensemble_runtime.errors import ModelError
from ensemble_runtime.tensors import strings
from tests.graph.graphs import build, model, nothing_left, only, tensor

X = np.float32(np.random.default_rng(0).normal(size=(70_000, 3)))


def member(function, labels="pqr", gives="y FP32 n 3"):
    return model(lambda x: function(x), "x FP32 n 3", tensor(gives, labels=tuple(labels)))


@pytest.mark.parametrize(
    ("method", "plain"),
    [
        ("mean", lambda scores: np.mean(scores, 0)),
        ("median", lambda scores: np.median(scores, 0)),
        ("vote", lambda scores: np.eye(3)[np.argmax(scores, -1)].mean(0)),
    ],
)
async def test_large_scores_are_aligned_and_combined(method, plain):
    members = {"a": member(np.abs), "b": member(np.square, "rqp"), "c": member(np.negative)}
    async with nothing_left():
        result = await only(build({"combine": {"method": method}, "timeout": "1h"}, **members), X)
    np.testing.assert_allclose(result, plain([abs(X), (X**2)[:, ::-1], -X]), atol=1e-5)


async def test_a_vote_over_many_strings():
    def voter(column):
        return member(lambda x: strings(np.where(x[:, column] > 0, "p", "q"), [len(x)]), "pq", "y BYTES n")

    endpoint = build("combine: {method: vote}", a=voter(0), b=voter(1), c=voter(2))
    assert (await only(endpoint, X)).tolist() == np.where((X > 0).sum(1) > 1, b"p", b"q").tolist()


async def test_a_failure_on_the_thread_names_its_step():
    members = {"a": member(np.abs), "b": member(np.abs), "c": member(lambda x: x[1:])}
    with pytest.raises(ModelError, match="step 'combine': the members must match in shape"):
        await only(build("combine: {method: mean}", **members), X)


async def test_a_caller_may_leave_at_any_moment():
    endpoint = build("combine: {method: median}", a=member(np.abs), b=member(np.abs), c=member(np.abs))
    async with nothing_left():
        for turns in range(8):
            task = asyncio.create_task(only(endpoint, X))
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
    np.testing.assert_array_equal(await only(endpoint, X), abs(X))
