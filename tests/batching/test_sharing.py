import asyncio
from dataclasses import replace

import numpy as np
import pytest

from ensemble_runtime.errors import InvalidError, TooLargeError
from ensemble_runtime.signature import Signature, TensorType
from tests.batching.stubs import RAGGED, ROWS, Stub, ask, batcher, results

pytestmark = pytest.mark.looptime


async def test_an_idle_model_takes_a_call_at_once_and_batches_grow_while_it_is_busy(looptime):
    front = batcher(model := Stub())
    first = ask(front, [1])
    await asyncio.sleep(0.5)
    assert await results(first, ask(front, [2]), ask(front, [3, 4])) == [[2], [4], [6, 8]]
    assert model.batches == [[1], [2, 3, 4]]
    assert looptime == 2


async def test_an_oversize_request_is_sliced_and_comes_back_whole_and_in_order():
    front = batcher(model := Stub(instances=2))
    assert await results(ask(front, range(10))) == [list(range(0, 20, 2))]
    assert [len(batch) for batch in model.batches] == [4, 4, 2]


async def test_slices_of_different_requests_take_turns():
    front = batcher(model := Stub(max_rows=2))
    await results(ask(front, [1] * 6), ask(front, [2] * 4))
    assert [batch[0] for batch in model.batches] == [1, 2, 1, 2, 1]


async def test_different_lengths_share_a_pass_when_they_can_be_padded():
    front = batcher(model := Stub(signature=RAGGED))
    answers = await results(*(ask(front, [[1] * length]) for length in (3, 5, 4)))
    assert answers == [[[2] * length] for length in (3, 5, 4)]
    assert sorted(model.batches[0]) == [[1, 1, 1, 0, 0], [1, 1, 1, 1, 0], [1, 1, 1, 1, 1]]


async def test_different_lengths_get_passes_of_their_own_without_a_pad_value():
    signature = replace(RAGGED, inputs=(replace(RAGGED.inputs[0], pad_value=None),))
    front = batcher(model := Stub(signature=signature))
    answers = await results(*(ask(front, [[1] * length]) for length in (3, 5, 4, 3)))
    assert answers == [[[2] * length] for length in (3, 5, 4, 3)]
    assert [np.shape(batch) for batch in model.batches] == [(2, 3), (1, 5), (1, 4)]


async def test_rows_of_a_similar_length_go_together():
    front = batcher(model := Stub(signature=RAGGED, max_rows=8))
    await results(*(ask(front, [[1] * length]) for length in (10, 200, 12, 205, 11, 198)))
    assert [np.shape(batch) for batch in model.batches] == [(3, 12), (3, 205)]


async def test_a_rare_length_does_not_starve_among_many_others():
    front = batcher(model := Stub(signature=RAGGED))
    answers = [ask(front, [[1] * (500 if index == 5 else 10)]) for index in range(100)]
    await results(*answers)
    assert [np.shape(batch)[1] for batch in model.batches].index(500) <= 2


async def test_inputs_are_matched_by_name_and_not_by_order():
    types = (TensorType("ids", "INT64", ("batch",)), TensorType("mask", "INT64", ("batch",)))
    signature = Signature(types, (TensorType("y", "INT64", ("batch",)),))
    front = batcher(model := Stub(lambda ids, mask: {"y": ids - mask}, signature))
    first = ask(front, {"ids": np.array([5]), "mask": np.array([1])})
    second = ask(front, {"mask": np.array([2]), "ids": np.array([9])})
    assert await results(first, second) == [[4], [7]]
    assert len(model.seen) == 1


async def test_calls_share_a_pass_only_if_their_inputs_without_batch_are_equal():
    signature = replace(ROWS, inputs=(*ROWS.inputs, TensorType("scale", "FP32", ())))
    front = batcher(model := Stub(lambda x, scale: {"y": x * scale}, signature))
    calls = [
        {"x": np.float32([x]), "scale": np.array(scale, np.float32)} for x, scale in ((1, 2), (2, 3), (3, 2))
    ]
    assert await results(*(ask(front, call) for call in calls)) == [[2], [6], [6]]
    assert model.batches == [[1, 3], [2]]


async def test_a_model_without_batch_is_called_once_for_each_request_even_an_empty_one():
    front = batcher(model := Stub(signature=ROWS.unbatched(), max_rows=2), delay=5)
    assert await results(ask(front, [1, 2, 3]), ask(front, [4]), ask(front, [])) == [[2, 4, 6], [8], []]
    assert model.batches == [[1, 2, 3], [4], []]


async def test_no_rows_give_empty_outputs_without_a_pass():
    front = batcher(model := Stub(signature=RAGGED))
    assert (await ask(front, np.zeros((0, 7))))["y"].shape == (0, 7)
    assert not model.seen


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": np.zeros((1, 2), np.float32)}, r"input 'x': expected FP32 \[batch\], but got FP32 \[1, 2\]"),
        ({"x": np.zeros(1, np.int64)}, "expected FP32 .* but got INT64"),
        ({}, "missing input 'x'"),
        ({"x": np.zeros(1, np.float32), "z": np.zeros(1)}, "unknown input 'z'; the inputs are 'x'"),
    ],
)
async def test_a_call_that_does_not_fit_the_signature_is_refused_before_it_queues(inputs, message):
    with pytest.raises(InvalidError, match=message):
        ask(batcher(Stub()), inputs)


async def test_more_rows_than_the_limit_are_refused():
    with pytest.raises(TooLargeError, match="1,000,001 rows"):
        ask(batcher(Stub()), np.zeros(1_000_001))
