import asyncio

import pytest

from ensemble_runtime.batching import rows
from ensemble_runtime.errors import (
    InvalidError,
    LostReplicaError,
    ModelError,
    OverloadedError,
    UnavailableError,
)
from tests.batching.stubs import ROWS, Stub, ask, batcher, double, results

pytestmark = pytest.mark.looptime


def failing(error, times):
    errors = [error] * times

    def function(x):
        if errors:
            raise errors.pop()
        return double(x)

    return function


async def test_a_bad_request_fails_alone_and_only_its_sender_sees_why():
    front = batcher(model := Stub())
    first, bad, third = await results(ask(front, [1]), ask(front, [-1]), ask(front, [3]))
    assert model.batches[0] == [1, -1, 3]
    assert (first, third, type(bad), str(bad)) == ([2], [6], ModelError, "-1.0 is negative")


async def test_a_row_that_the_model_calls_invalid_fails_alone():
    def picky(x):
        if 2 in x:
            raise InvalidError("too long")
        return double(x)

    front = batcher(Stub(picky))
    first, bad = await results(ask(front, [1]), ask(front, [2]))
    assert (first, type(bad)) == ([2], InvalidError)


async def test_a_failed_slice_fails_its_request_and_drops_the_rest_of_it():
    front = batcher(model := Stub())
    bad, good = await results(ask(front, [-1] + [1] * 99), ask(front, [5]))
    assert (type(bad), good, len(model.batches)) == (ModelError, [10], 2)


async def test_a_fault_in_assembling_a_batch_is_an_error_and_the_next_request_succeeds(monkeypatch):
    def broken(*_):
        monkeypatch.undo()
        raise MemoryError("a secret")

    monkeypatch.setattr(rows, "merge", broken)
    front = batcher(Stub())
    (error,) = await results(ask(front, [1]))
    assert type(error) is ModelError and "MemoryError" in str(error) and "secret" not in str(error)
    assert await results(ask(front, [2])) == [[4]]


async def test_calls_that_lose_their_replica_are_retried_once_each_alone():
    front = batcher(model := Stub(failing(LostReplicaError("gone"), 2)))
    twice, once = await results(ask(front, [1]), ask(front, [2]))
    assert (type(twice), once, model.batches) == (LostReplicaError, [4], [[1, 2], [1], [2]])
    assert [call.suspect for call in model.calls] == [False, True, True]


async def test_a_model_with_no_replica_is_not_asked_again():
    front = batcher(model := Stub(failing(UnavailableError("none is ready"), 99)))
    answers = await results(ask(front, [1]), ask(front, [2]))
    assert ([type(answer) for answer in answers], model.batches) == ([UnavailableError] * 2, [[1, 2]])


async def test_a_model_without_batch_is_never_retried():
    front = batcher(model := Stub(failing(LostReplicaError("gone"), 1), ROWS.unbatched()))
    assert [type(answer) for answer in await results(ask(front, [1]))] == [LostReplicaError]
    assert len(model.seen) == 1


async def test_an_overloaded_batch_is_not_retried():
    front = batcher(model := Stub(failing(OverloadedError("full"), 1)))
    answers = await results(ask(front, [1]), ask(front, [2]))
    assert ([type(answer) for answer in answers], len(model.seen)) == ([OverloadedError] * 2, 1)


async def test_a_model_that_cancels_itself_fails_its_callers_at_once(looptime):
    front = batcher(Stub(failing(asyncio.CancelledError(), 1)))
    assert [type(answer) for answer in await results(ask(front, [1]))] == [ModelError]
    assert looptime == 1
