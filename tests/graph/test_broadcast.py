"""An input of one row goes with every row of the others, wherever rows are merged, sliced or selected."""

import asyncio

import numpy as np
import pytest

from ensemble_runtime import limits
from ensemble_runtime.errors import InvalidError, TooLargeError
from ensemble_runtime.graph.broadcast import broadcast
from ensemble_runtime.signature import Signature
from ensemble_runtime.tensors import strings
from tests.graph.graphs import build, model, only, request, tensor

pytestmark = pytest.mark.looptime


def scorer(**keywords):
    takes = [tensor("query FP32 batch", broadcast=True), "x FP32 batch"]

    def score(query, x):
        assert query.shape == x.shape
        return query * 1000 + x

    return model(score, takes, "score FP32 batch", **keywords)


async def test_callers_share_batches_and_each_keeps_its_own_query():
    endpoint = build({}, m=scorer(seconds=0.01))
    counts = [100, 1, 3, 0, 3, 33]
    answers = await asyncio.gather(*(only(endpoint, np.arange(n, dtype="f"), query=[n]) for n in counts))
    for count, answer in zip(counts, answers, strict=True):
        np.testing.assert_array_equal(answer, count * 1000 + np.arange(count))


async def test_a_query_goes_with_the_rows_that_an_earlier_step_finds():
    spec = """
    steps:
      - {name: search, model: search}
      - {name: rank, model: rank, inputs: {query: request.query, x: search.found}}
    """
    search = model(lambda query: np.arange(70), "query FP32 1", "found FP32 count")
    answer = await only(build(spec, search=search, rank=scorer()), None, query=[2])
    np.testing.assert_array_equal(answer, 2000 + np.arange(70))


async def test_a_stream_is_sliced_after_the_query_is_repeated():
    endpoint, given = build({}, m=scorer()), request(np.arange(70, dtype="f"), query=[2])
    assert not endpoint.fits_one_pass(given)
    slices = [piece.outputs["score"] async for piece, last in endpoint.stream(given) if not last]
    np.testing.assert_array_equal(np.concatenate(slices), 2000 + np.arange(70))


@pytest.mark.parametrize(("query", "x"), [([1, 2], [1, 2, 3]), ([1, 2], [1]), ([[1]], [1, 2]), ([1], None)])
async def test_other_shapes_are_refused(query, x):
    with pytest.raises(InvalidError):
        await only(build({}, m=scorer()), x, query=query)


async def test_the_copies_may_not_outgrow_a_request(monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES", 100)
    with pytest.raises(TooLargeError, match="'query', repeated for each of 26 rows"):
        await only(build({}, m=scorer()), [0] * 26, query=[1])


def test_copies_of_empty_strings_count_too(monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES", 100)
    signature = Signature((tensor("labels BYTES batch count", broadcast=True), tensor("x FP32 batch")), ())
    with pytest.raises(TooLargeError):
        broadcast(signature, {"labels": strings([""] * 5, [1, 1, 5]), "x": np.zeros((1, 5), np.float32)})
