"""Which replicas a router admits, and which of them gets a call."""

import asyncio
import gc
import math

import pytest

from ensemble_runtime.errors import UnavailableError
from ensemble_runtime.link import channel
from ensemble_runtime.link.channel import Reader
from ensemble_runtime.models.running import watchdog
from ensemble_runtime.servable import Call
from tests.link.pair import Echo, linked, pattern, send, until


@pytest.fixture
def quick_beats(monkeypatch):
    monkeypatch.setattr(channel, "BEAT_SECONDS", 0.02)
    monkeypatch.setattr(channel, "SILENT_BEATS", 10**6)


async def test_idle_replicas_take_turns_and_a_busy_one_is_passed_over():
    async with linked(one := Echo(), two := Echo()) as pool:
        for _ in range(4):
            await send(pool)
        assert (len(one.calls), len(two.calls)) == (2, 2)
        one.holds = two.holds = True
        held = send(pool)
        await until(lambda: len(one.calls) + len(two.calls) == 5)
        one.holds = two.holds = False
        for _ in range(4):
            await send(pool)
        assert sorted([len(one.calls), len(two.calls)]) == [3, 6]
        held.cancel()


async def test_replicas_that_measured_different_batch_sizes_serve_together():
    async with linked(one := Echo(max_rows=64), two := Echo(max_rows=128)) as pool:
        for _ in range(2):
            await send(pool)
        assert (len(one.calls), len(two.calls)) == (1, 1)


async def test_a_replica_of_another_revision_or_artifact_is_never_used(caplog):
    async with linked(one := Echo("one"), two := Echo("two"), old := Echo(revision="q"), admitted=1) as pool:
        await until(lambda: "never mixed" in caplog.text and "it serves revision q" in caplog.text)
        await asyncio.gather(*[send(pool) for _ in range(6)])
    assert (sorted([len(one.calls), len(two.calls)]), old.calls) == ([0, 6], [])


async def test_a_draining_replica_gets_work_only_if_there_is_no_other():
    async with linked(one := Echo(), two := Echo()) as pool:
        one.link_server.drain()
        await until(lambda: len(pool.active) == 1)
        await asyncio.gather(*[send(pool) for _ in range(4)])
        assert (len(one.calls), len(two.calls)) == (0, 4)
        two.link_server.drain()
        await until(lambda: not pool.active)
        assert (await send(pool))["y"].tolist() == [[0]]


async def test_a_suspect_has_its_replica_to_itself():
    async with linked(echo := Echo(holds=True)) as pool:
        answers = [send(pool, 1), send(pool, 2, suspect=True), send(pool, 3, suspect=True)]
        await until(lambda: pool.replicas[0].is_reserved)
        answers.append(send(pool, 4))
        for index, answer in enumerate(answers):
            await until(lambda index=index: len(echo.sizes) > index)
            assert len(pool.replicas[0].pending) == 1
            echo.answers[index].set_result({"y": pattern(1)})
            await answer
    assert echo.sizes == [1, 2, 3, 4]


async def test_a_replica_says_which_calls_are_in_a_pass_and_whether_they_share_it(quick_beats, monkeypatch):
    async with linked(echo := Echo(holds=True)) as pool:
        answers = [send(pool) for _ in range(3)]
        await until(lambda: len(echo.calls) == 3)
        batch = Call(deadline=0, is_shared=True, sources=echo.calls[:2])
        monkeypatch.setattr(watchdog, "running", {batch: ("m", math.inf)})
        await until(lambda: pool.replicas[0].running == {0: True, 1: True})
        for answer in answers:
            answer.cancel()


async def test_a_replica_says_when_its_model_is_stuck_and_is_passed_over_until_it_is_not(
    quick_beats, monkeypatch
):
    async with linked(hung := Echo(), well := Echo()) as pool:
        # Both would read this process's one watchdog; in real life each has its own.
        monkeypatch.setattr(well.link_server._hello, "offers", {})
        monkeypatch.setattr(watchdog, "running", {Call(deadline=0): ("m", math.inf)})
        await until(lambda: any(replica.stuck for replica in pool.active))
        await asyncio.gather(*[send(pool) for _ in range(6)])
        assert (len(hung.calls), len(well.calls)) == (0, 6)
        watchdog.running.clear()
        while not hung.calls:
            await send(pool)


async def test_a_silent_replica_is_first_passed_over_and_then_dropped(quick_beats, monkeypatch):
    async with linked(one := Echo(), two := Echo()) as pool:
        one.transport.writelines = lambda _: None  # as a network that drops its packets
        answers = asyncio.gather(send(pool), send(pool))
        await until(lambda: sorted(replica.is_healthy("m") for replica in pool.active) == [False, True])
        await asyncio.gather(*[send(pool) for _ in range(6)])
        assert (len(one.calls), len(two.calls)) == (1, 7)
        monkeypatch.setattr(channel, "SILENT_BEATS", 10)
        with pytest.raises(UnavailableError, match="it was silent"):
            await answers
        await until(lambda: len(pool.replicas) == 1)


async def test_links_that_fail_or_end_leave_no_buffers_for_the_collector(monkeypatch):
    def readers():
        return sum(type(each) is Reader for each in gc.get_objects())

    monkeypatch.setattr("ensemble_runtime.link.discovery._SEARCH_SECONDS", 0.005)
    gc.collect()
    gc.disable()
    try:
        async with linked(Echo(), stale := Echo(revision="q"), admitted=1):
            tried = set()
            await until(lambda: tried.update(stale.link_server._tasks) or len(tried) >= 5)
            assert readers() <= 4  # two for each link that may be open
    finally:
        gc.enable()
