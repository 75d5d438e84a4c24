"""More work than a model can take: what is refused, what is answered, and what is never computed."""

import asyncio
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.chaos import overload
from benchmarks.chaos.load import ask, body_of, model
from benchmarks.chaos.subject import Order
from benchmarks.chaos.watch import watching
from ensemble_runtime.batching.batcher import Batcher
from ensemble_runtime.batching.policy import Policy
from ensemble_runtime.errors import DeadlineError, OverloadedError
from tests.batching import stubs
from tests.faults.sockets import start_request
from tests.serving import eventually, serve, service


class Ahead:
    """What a link is to the batcher before it: the same model, with more passes in flight."""

    def __init__(self, inner, max_in_flight):
        self.signature, self.max_rows, self.infer = inner.signature, inner.max_rows, inner.infer
        self.max_in_flight = max_in_flight


@pytest.mark.looptime
@pytest.mark.parametrize(("depths", "deadline"), [((), 4), ((2,), 3), ((2,), 5), ((2,), 20)])
async def test_at_five_times_the_capacity_nine_tenths_of_it_is_answered_in_time(depths, deadline):
    loop, chance, outcomes = asyncio.get_running_loop(), random.Random(0), Counter()

    def jitter(x):
        stub.seconds = chance.uniform(0.8, 1.2)
        return stubs.double(x)

    front = stubs.batcher(stub := stubs.Stub(jitter))
    for in_flight in depths:
        front = Batcher("stub", Ahead(front, in_flight), Policy(), linked=True)

    async def request(number):
        try:
            async with asyncio.timeout(deadline * 0.98):  # the rest is for the way back
                answer = await stubs.ask(front, [number], seconds=deadline)
            outcome = answer["y"].tolist() == [2 * number]
        except OverloadedError:
            outcome = "refused"
        except (TimeoutError, DeadlineError):
            outcome = "late"
        outcomes[outcome] += 30 < loop.time() <= 90

    async with asyncio.TaskGroup() as group:
        for number in range(90):
            for _ in range(5 * stub.max_rows):
                loop.call_later(chance.random(), lambda number=number: group.create_task(request(number)))
            await asyncio.sleep(1)
    assert outcomes[True] >= 0.9 * 60 * stub.max_rows, outcomes
    assert outcomes["late"] <= 0.02 * outcomes["refused"] and not outcomes[False], outcomes


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def served(folder):
    slow = model(options={"seconds": 0.05, "folder": str(folder)}, batching={"maxBatchSize": 2})
    with serve(service({"models": [slow]}), split=True) as served:
        yield served


def test_the_excess_is_refused_with_retry_after_while_probes_and_metrics_answer(served):
    eventually(lambda: all(ask(served.model_url) == "right" for _ in range(3)))
    with watching(served) as vitals:
        caller = overload.open_loop(served, rate=overload.TIMES * 40, seconds=2, deadline=1)
    assert caller.outcomes["429"] > caller.outcomes["right"]
    assert vitals.seconds
    eventually(lambda: served.metric("ensemble_in_flight_bytes") == 0)
    assert ask(served.model_url) == "right"


def test_work_whose_caller_has_left_or_whose_deadline_has_passed_is_not_computed(served, folder):
    def computed():
        return (folder / "computed").read_text().split()

    (folder / "computed").write_text("")
    cancelled = served.metric("ensemble_requests_total", outcome="cancelled")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(ask, served.model_url, Order.WAIT)
        eventually(computed)
        # Enough to wait at every stage: in the replica and before the link.
        leavers = [start_request(served, body_of(number)) for number in range(12)]
        eventually(lambda: served.metric("ensemble_in_flight_bytes") > 13 * 2**16)
        for connection in leavers:
            connection.close()
        eventually(lambda: served.metric("ensemble_requests_total", outcome="cancelled") == cancelled + 12)
        assert ask(served.model_url, timeout=200_000) == "504"
        eventually(lambda: served.metric("ensemble_queued_rows") == 0)
        (folder / "open").touch()
        assert first.result() == "right"
    assert ask(served.model_url) == "right"
    assert len(computed()) == 2
