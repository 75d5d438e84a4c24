import asyncio

import pytest

from ensemble_runtime.server.grpc.company import Company

pytestmark = pytest.mark.looptime


async def departures(arrivals, length=3):
    """For requests that come at these times and then take so long, when each is let go; all in ms."""

    async def request(arrival):
        await asyncio.sleep(arrival / 1000)
        company.in_flight += 1
        await company.gathered()
        gone = round((loop.time() - began) * 1000, 1)
        await asyncio.sleep(length / 1000)
        company.in_flight -= 1
        return gone

    loop, company = asyncio.get_running_loop(), Company()
    began = loop.time()
    return await asyncio.gather(*map(request, arrivals))


async def test_lone_requests_never_wait():
    assert await departures([0, 5, 10]) == [0, 5, 10]


async def test_callers_that_overlapped_go_on_as_soon_as_all_are_back_and_are_missed_only_once():
    overlapping, back, alone = [0, 0.5, 1], [20, 20.2], [40, 60]
    assert await departures(overlapping + back + alone) == [0, 4.5, 4.5, 20.2, 20.2, 42, 60]


async def test_a_backlog_goes_on_in_groups():
    assert await departures([n / 40 for n in range(65)]) == [0, *[0.8] * 32, *[1.6] * 32]


async def test_a_trickle_keeps_no_request_waiting_past_the_limit():
    arrivals = [n * 1.3 for n in range(20)]
    waits = [gone - came for came, gone in zip(arrivals, await departures(arrivals, 99), strict=True)]
    assert round(max(waits), 1) == 10
