"""What becomes of the calls on one link."""

import asyncio

import numpy as np
import pytest

from ensemble_runtime.errors import InvalidError, ModelError, OverloadedError, TooLargeError, UnavailableError
from ensemble_runtime.link import channel, frames
from tests.link.pair import Echo, linked, pattern, send, until

MIB = channel.PIECE_BYTES


async def test_a_small_call_overtakes_a_large_one_and_that_a_larger_and_each_arrives_whole():
    async with linked(echo := Echo()) as pool:
        sizes = [20 * MIB, 2 * MIB + 1, 10]
        answers = await asyncio.gather(*[send(pool, size) for size in sizes])
    assert echo.sizes == sorted(sizes)
    assert all(np.array_equal(a["y"], pattern(size)) for a, size in zip(answers, sizes, strict=True))


async def test_a_reply_does_not_wait_for_an_earlier_call():
    async with linked(echo := Echo(holds=True)) as pool:
        first, second = send(pool), send(pool, seconds=100, priority=3)
        await until(lambda: len(echo.calls) == 2)
        echo.answers[1].set_result({"y": pattern(2)})
        assert ((await second)["y"].tolist(), first.done()) == ([[0, 1]], False)
        left = echo.calls[1].deadline - asyncio.get_running_loop().time()
        assert (echo.calls[1].priority, 40 < left <= 100) == (3, True)
        first.cancel()
        await until(echo.answers[0].cancelled)
        assert pool.active[0].rows == 0


async def test_a_large_call_that_is_cancelled_on_its_way_is_never_computed():
    async with linked(echo := Echo()) as pool:
        large = send(pool, 20 * MIB)
        await send(pool, 1)  # so the large one has begun
        large.cancel()
        await send(pool, 21 * MIB)
    assert echo.sizes == [1, 21 * MIB]


@pytest.mark.parametrize("error", [InvalidError("a"), OverloadedError("b"), ModelError("caf\udce9")])
async def test_an_error_keeps_its_kind_and_its_text(error):
    async with linked(echo := Echo(holds=True)) as pool:
        answer = send(pool)
        await until(lambda: echo.answers)
        echo.answers[0].set_exception(error)
        with pytest.raises(type(error)) as raised:
            await answer
    assert str(raised.value) == str(error)


async def test_an_answer_too_large_for_the_link_fails_alone(monkeypatch):
    monkeypatch.setattr(frames, "MESSAGE_BYTES", MIB)
    async with linked(echo := Echo(holds=True)) as pool:
        huge, other = send(pool), send(pool)
        await until(lambda: len(echo.answers) == 2)
        echo.answers[0].set_result({"y": pattern(5 * MIB)})
        with pytest.raises(TooLargeError, match="more than one pass can carry"):
            await huge
        echo.answers[1].set_result({"y": pattern(1)})
        assert (await other)["y"].tolist() == [[0]]


async def test_a_closed_link_fails_its_calls_at_the_router_and_cancels_them_at_the_replica():
    async with linked(echo := Echo(holds=True)) as pool:
        answer = send(pool)
        await until(lambda: echo.answers)
        echo.transport.abort()
        with pytest.raises(UnavailableError, match="model 'm' lost a replica: the connection closed"):
            await answer
        await until(echo.answers[0].cancelled)
        await asyncio.wait_for(echo.admission.finished(), 60)


async def test_a_signature_longer_than_the_read_buffer_and_tensors_of_odd_sizes_arrive_whole():
    async with linked(echo := Echo(digest="d" * 300_000, holds=True)) as pool:
        assert pool.offers["m"].digest == "d" * 300_000
        answer = send(pool)
        await until(lambda: echo.answers)
        sent = {
            "odd": pattern(MIB + 3),
            "none": np.zeros((0, 2)),
            "text": np.array([b"a", b""], object),
            "turned": np.arange(2.0 * MIB).reshape(2, -1).T,
        }
        echo.answers[0].set_result(sent)
        got = await answer
    assert got.keys() == sent.keys() and got["turned"].flags.aligned
    assert all(np.array_equal(got[name], sent[name]) for name in sent)


async def test_a_replica_can_wait_until_its_large_answer_has_left():
    async with linked(echo := Echo(holds=True)) as pool:
        answer = send(pool)
        await until(lambda: echo.answers)
        echo.answers[0].set_result({"y": pattern(50 * MIB)})
        await asyncio.sleep(0)
        await echo.link_server.flushed()
        echo.transport.close()
        assert np.array_equal((await answer)["y"], pattern(50 * MIB))
