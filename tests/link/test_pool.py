"""Which replicas a router admits, and which of them gets a call."""

import asyncio
import gc
import math

import pytest

from ensemble_runtime.errors import UnavailableError
from ensemble_runtime.link import channel
from ensemble_runtime.link.channel import Reader
from ensemble_runtime.models.running import watchdog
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


async def test_a_replica_has_one_suspect_at_a_time():
    async with linked(echo := Echo(holds=True)) as pool:
        first, second, ordinary = send(pool, 1, suspect=True), send(pool, 2, suspect=True), send(pool, 3)
        await until(lambda: len(echo.sizes) >= 2)
        echo.answers[echo.sizes.index(3)].set_result({"y": pattern(3)})
        await ordinary
        assert sorted(echo.sizes) == [1, 3]
        echo.holds = False
        echo.answers[echo.sizes.index(1)].set_result({"y": pattern(1)})
        await asyncio.gather(first, second)


async def test_a_replica_says_when_its_model_is_stuck_and_is_passed_over_until_it_is_not(
    quick_beats, monkeypatch
):
    async with linked(hung := Echo(), well := Echo()) as pool:
        # Both would read this process's one watchdog; in real life each has its own.
        monkeypatch.setattr(well.link_server._hello, "offers", {})
        monkeypatch.setattr(watchdog, "running", {"a pass that nobody waits for": ("m", math.inf)})
        await until(lambda: any(replica.stuck for replica in pool.active))
        await asyncio.gather(*[send(pool) for _ in range(6)])
        assert (len(hung.calls), len(well.calls)) == (0, 6)
        watchdog.running.clear()
        while not hung.calls:
            await send(pool)


async def test_a_silent_replica_is_first_passed_over_and_then_dropped(quick_beats, monkeypatch):
    async with linked(one := Echo(), two := Echo()) as pool:
        one.transport.writelines = lambda _: None  # as a network that drops its packets
        await until(lambda: sorted(replica.load("m")[0] for replica in pool.active) == [False, True])
        await asyncio.gather(*[send(pool) for _ in range(6)])
        assert (len(one.calls), len(two.calls)) == (0, 6)
        two.link_server.drain()
        await until(lambda: len(pool.active) == 1)
        answer = send(pool)
        monkeypatch.setattr(channel, "SILENT_BEATS", 10)
        with pytest.raises(UnavailableError, match="it was silent"):
            await answer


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
