import asyncio

import numpy as np
import pytest

from ensemble_runtime.batching.batcher import Batcher
from ensemble_runtime.batching.padding import PassCost
from ensemble_runtime.batching.policy import Policy
from ensemble_runtime.errors import DeadlineError, OverloadedError
from ensemble_runtime.signature import Signature, TensorType
from tests.batching.stubs import ROWS, Stub, Timed, ask, batcher, results

pytestmark = pytest.mark.looptime


async def test_the_delay_counts_from_the_oldest_row(looptime):
    front = batcher(model := Stub(), delay=10)
    first = ask(front, [1])
    await asyncio.sleep(6)
    await results(first, ask(front, [2]))
    assert (model.batches, looptime) == ([[1, 2]], 11)


async def test_a_full_batch_does_not_wait(looptime):
    await results(ask(batcher(Stub(), delay=10), [1, 2, 3, 4]))
    assert looptime == 1


async def test_a_preferred_size_ends_the_wait_and_is_kept_to(looptime):
    front = batcher(model := Stub(max_rows=8), delay=10, preferred=(2, 4))
    answers = [ask(front, [index]) for index in range(5)]
    await results(*answers[:4])
    assert looptime == 1
    await answers[4]
    assert (model.batches, looptime) == ([[0, 1, 2, 3], [4]], 11)


async def test_instances_run_their_passes_at_once(looptime):
    await results(ask(batcher(Stub(instances=3)), range(12)))
    assert looptime == 1


async def test_priority_one_goes_first_and_the_default_last():
    front = batcher(model := Stub(max_rows=2))
    await results(ask(front, [0]), ask(front, [3], priority=3), ask(front, [0]), ask(front, [1], priority=1))
    assert model.batches == [[1, 3], [0, 0]]


async def test_work_whose_deadline_has_passed_is_not_computed():
    front = batcher(model := Stub(max_rows=1))
    first, late = await results(ask(front, [1]), ask(front, [2], seconds=0.5))
    assert (first, type(late), model.batches) == ([2], DeadlineError, [[1]])


async def test_a_shared_pass_has_the_latest_deadline_and_ends_when_its_last_caller_leaves():
    front = batcher(model := Stub())
    first, second = ask(front, [1], seconds=5), ask(front, [2], seconds=9)
    await asyncio.sleep(0.1)
    assert model.calls[0].deadline == pytest.approx(asyncio.get_running_loop().time() + 8.9)
    first.cancel()
    await asyncio.sleep(0.1)
    assert not model.cancelled
    second.cancel()
    await asyncio.sleep(0.1)
    assert model.cancelled == 1


async def test_the_rest_of_a_sliced_request_is_dropped_when_its_caller_leaves():
    front = batcher(model := Stub())
    answer = ask(front, range(100))
    await asyncio.sleep(1.5)
    answer.cancel()
    assert await results(ask(front, [7])) == [[14]]
    assert len(model.batches) == 3


async def test_a_full_queue_refuses_but_an_empty_one_admits_any_call():
    front = batcher(Stub(), max_queued_rows=4)
    large = ask(front, range(10))
    with pytest.raises(OverloadedError, match="queue is full"):
        ask(front, [1])
    assert len((await large)["y"]) == 10


async def test_what_would_miss_its_deadline_is_refused_at_once_and_the_rest_is_answered_in_time(looptime):
    front = batcher(Stub())
    await ask(front, [1])
    admitted = []
    with pytest.raises(OverloadedError, match="past the deadline"):
        for _ in range(100):
            admitted.append(ask(front, [1], seconds=3.9))
    urgent = ask(front, [1], seconds=3.9, priority=1)
    assert await results(urgent, *admitted[:-1]) == [[2]] * 12
    assert looptime == 4


async def test_an_earlier_slow_call_does_not_refuse_requests_that_idle_instances_can_take():
    model = Stub(max_rows=1, instances=8, seconds=10)
    queue = batcher(model)
    await ask(queue, [1])
    model.seconds = 0.1
    assert await results(*[ask(queue, [n], seconds=1) for n in range(8)]) == [[2 * n] for n in range(8)]


async def test_a_small_request_is_not_refused_for_a_huge_one_that_it_will_overtake():
    front = batcher(Stub())
    huge = ask(front, range(4000), seconds=5000)
    await asyncio.sleep(2.5)
    assert await results(ask(front, [1], seconds=4)) == [[2]]
    huge.cancel()


@pytest.mark.parametrize(("fixed", "expected"), [(0.0, 32), (0.05, 500), (100, 8192)])
def test_the_fixed_cost_of_a_pass_is_learnt_in_positions(fixed, expected):
    cost = PassCost()
    for index in range(200):
        positions = 100 + index * 37 % 900
        cost.record(positions, fixed + positions * 1e-4)
    assert cost.overhead == pytest.approx(expected)


@pytest.mark.parametrize(("own_seconds", "handed"), [(0.0001, 20), (0.1, 1)])
async def test_short_calls_to_a_model_without_batch_are_handed_over_many_at_a_time(own_seconds, handed):
    front = batcher(model := Timed(own_seconds, signature=ROWS.unbatched()))
    await results(*(ask(front, [1]) for _ in range(40)))
    answers = [ask(front, [1]) for _ in range(20)]
    await asyncio.sleep(0.5)
    assert len(model.seen) == 40 + handed
    await results(*answers)


async def test_a_free_pod_starts_a_routers_batch_at_once_and_merges_those_that_must_wait():
    front = batcher(model := Stub(), is_second_queue=True)
    answers = [ask(front, [index]) for index in range(4)]
    assert model.batches == [[0]]
    assert await results(*answers) == [[0], [2], [4], [6]]
    assert model.batches == [[0], [1, 2, 3]]


async def test_only_a_full_batch_is_sent_ahead_to_wait_behind_a_long_pass():
    front = Batcher("stub", model := Stub(instances=2), Policy(), linked=True)
    await ask(front, [0])
    answers = []
    for index in range(1, 6):
        answers.append(ask(front, [index]))
        await asyncio.sleep(0.1)
    assert model.batches == [[0], [1], [2, 3, 4, 5]]
    await results(*answers)


async def test_a_batch_does_not_wait_long_behind_a_pass_that_is_stuck(looptime):
    front = Batcher("stub", model := Stub(instances=2), Policy(), linked=True)
    await ask(front, [0])
    model.seconds, stuck = 500, ask(front, [1])
    await asyncio.sleep(0.1)
    model.seconds = 1
    assert (await results(ask(front, [2])), looptime) == ([[4]], 3.1)
    stuck.cancel()


@pytest.mark.parametrize(
    ("row_seconds", "policy", "sizes"),
    [
        (0.00024, {}, [16, 16, 8]),
        (0.01, {}, [4] * 10),
        (0.00024, {"max_queued_rows": 300}, [4] * 10),
        (0.00024, {"delay": 0.001}, [4] * 10),
    ],
    ids=["quick", "slow", "a small queue", "a delay"],
)
async def test_a_backlog_for_a_quick_model_crosses_a_link_several_passes_at_a_time(
    row_seconds, policy, sizes
):
    front = Batcher("stub", model := Timed(row_seconds, instances=2), Policy(**policy), linked=True)
    await ask(front, range(40))
    model.seen.clear()
    assert await results(ask(front, range(40))) == [list(range(0, 80, 2))]
    assert [len(batch) for batch in model.batches] == sizes


@pytest.mark.parametrize("cause", ["one slow row", "rows of any length"])
async def test_a_link_carries_one_pass_at_a_time_where_the_next_might_be_slow(cause):
    ragged = Signature(*[(TensorType(name, "FP32", ("batch", "length")),) for name in "xy"])
    rows = np.ones((40, 1) if "length" in cause else 40)
    model = Timed(0.0001, instances=2, signature=ragged if "length" in cause else ROWS)
    front = Batcher("stub", model, Policy(), linked=True)
    await ask(front, rows)
    if cause == "one slow row":
        model.row_seconds = 0.1
        await ask(front, [1])
    model.seen.clear()
    await ask(front, rows)
    assert set(map(len, model.batches)) == {4}
