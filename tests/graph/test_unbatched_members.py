"""Models that are served a request at a time, with their own shapes, beside batched ones."""

import asyncio

import numpy as np
import pytest

from ensemble_runtime.errors import LoadError
from tests.graph.graphs import build, model, only

FIRST_SIZES = ["size0", "-1", "rows"]
CASCADE = """
steps:
  - {name: a, model: a}
  - {name: b, model: b, when: {tensor: a, maxBelow: 3}}
  - {name: best, combine: {method: fallback, of: [b, a]}}
"""


def own(function, first, rest="2"):
    return model(function, f"x FP32 {first} 2", f"y FP32 {first} {rest}")


@pytest.mark.parametrize("of", [["a", "b"], ["b", "a"]])
@pytest.mark.parametrize("first", FIRST_SIZES)
async def test_a_member_whose_rows_mix_sees_each_request_whole_and_alone(first, of):
    members = {"a": model(), "b": own(lambda x: x.cumsum(0), first)}
    endpoint = build({"combine": {"method": "mean"}}, **{name: members[name] for name in of})
    requests = [np.full((rows, 2), value, np.float32) for value, rows in enumerate([3, 3, 100, 1])]
    answers = await asyncio.gather(*(only(endpoint, x) for x in requests))
    for x, answer in zip(requests, answers, strict=True):
        np.testing.assert_array_equal(answer, (x + x.cumsum(0)) / 2)
    assert not endpoint.keeps_rows


@pytest.mark.parametrize("first", FIRST_SIZES)
@pytest.mark.parametrize("unbatched", ["a", "b", "ab"])
async def test_a_cascade_passes_rows_between_them(first, unbatched):
    sizes = {name: first if name in unbatched else "batch" for name in "ab"}
    endpoint = build(CASCADE, a=own(lambda x: x, sizes["a"]), b=own(lambda x: x * 10, sizes["b"]))
    assert (await only(endpoint, [[1, 2], [5, 6], [0, 1]])).tolist() == [[10, 20], [5, 6], [0, 10]]
    assert (await only(endpoint, [[5, 6]])).tolist() == [[5, 6]]
    assert (await only(endpoint, np.zeros((0, 2), np.float32))).shape == (0, 2)


@pytest.mark.parametrize("method", ["vote", "concat"])
@pytest.mark.parametrize("first", FIRST_SIZES)
async def test_one_score_a_row_is_not_mistaken_for_columns(first, method):
    members = {name: own(lambda x: x.sum(1), first, "") for name in "ab"}
    with pytest.raises(LoadError, match="works along a last axis"):
        build({"combine": {"method": method}}, **members)
    assert (await only(build("combine: {method: mean}", **members))).tolist() == [3]


async def test_a_model_for_a_fixed_number_of_rows_cannot_take_some_of_them():
    with pytest.raises(LoadError, match="always 4 of them"):
        build(CASCADE, a=model(), b=own(lambda x: x, 4))
    assert (await only(build(CASCADE, a=model(), b=own(lambda x: x * 10, 1)))).tolist() == [[10, 20]]
