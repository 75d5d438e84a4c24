import asyncio

import pytest

from ensemble_operator.objects import Key
from ensemble_operator.workqueue import WorkQueue

pytestmark = pytest.mark.looptime
A, B = Key("space", "a"), Key("space", "b")


async def starts(queue, reconcile, seconds):
    """When each key's runs began, with two workers."""
    found, now = {A: [], B: []}, asyncio.get_running_loop().time
    began = now()

    async def recorded(key):
        found[key].append(round(now() - began, 3))
        return await reconcile(key)

    workers = [asyncio.create_task(queue.work(recorded)) for _ in range(2)]
    await asyncio.sleep(seconds)
    for worker in workers:
        worker.cancel()
    return found


async def test_a_key_named_many_times_during_its_run_runs_once_more_afterwards():
    queue = WorkQueue()
    for when in (0, 0, 0.2, 0.4):
        asyncio.get_running_loop().call_later(when, queue.add, A)
    assert (await starts(queue, lambda _: asyncio.sleep(1), 10))[A] == [0, 1]


async def test_a_failing_key_backs_off_and_holds_up_no_other():
    async def reconcile(key):
        if key == A:
            raise TimeoutError
        return 1

    queue = WorkQueue()
    queue.add(A)
    queue.add(B)
    assert await starts(queue, reconcile, 2.5) == {A: [0, 0.1, 0.3, 0.7, 1.5], B: [0, 1, 2]}
