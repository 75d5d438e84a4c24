"""A request that raises, crashes or hangs its model, among others that are fine."""

import asyncio
import contextlib

import pytest

from benchmarks.chaos import faults, guilty
from benchmarks.chaos.load import Caller, ask, model, steady
from benchmarks.chaos.subject import Order
from tests.serving import eventually, serve, service

REPLICAS = [f"victim-{index}" for index in range(3)]


@pytest.fixture(scope="module")
def served():
    victim = model(replicas=len(REPLICAS), passTimeout="1s", options={"seconds": 0.005})
    with serve(service({"models": [victim]}), split=True) as served:
        yield served


@contextlib.contextmanager
def counting_deaths(served):
    """Gives a list, which afterwards holds the replicas that have been replaced."""
    faults.wait_for_replicas(served, len(REPLICAS))
    before, losses, dead = {name: served.member(name) for name in REPLICAS}, faults.losses(served), []
    yield dead
    eventually(lambda: served.log.count("linked to") == len(REPLICAS) + faults.losses(served))
    dead += [name for name in REPLICAS if served.member(name) != before[name]]
    assert len(dead) == faults.losses(served) - losses


async def test_a_request_that_raises_fails_alone(served):
    orders = [Order.RAISE if index % 10 == 3 else Order.ANSWER for index in range(60)]
    with counting_deaths(served) as dead, contextlib.closing(Caller(served.model_url)) as caller:
        outcomes = await asyncio.gather(*map(caller.ask, orders))
    assert outcomes == ["500" if order is Order.RAISE else "right" for order in orders]
    passes, rows = served.batches("victim")
    assert (rows > passes, dead) == (True, [])


def test_a_request_that_crashes_takes_two_replicas_and_no_other_request(served):
    with counting_deaths(served) as dead, steady(served.model_url) as caller:
        eventually(lambda: caller.outcomes["right"] > 50)
        assert ask(served.model_url, Order.CRASH) == "503"
    assert (len(dead), list(caller.outcomes)) == (2, ["right"])


def test_a_request_whose_later_slices_crash_costs_no_other_request(served):
    faults.wait_for_replicas(served, len(REPLICAS))
    status, others = guilty.send_among_others(served, guilty.GOOD * 100 + guilty.CRASH * 200, seconds=30)
    assert (status, list(others.outcomes)) == (503, ["right"])


@pytest.mark.parametrize(
    ("order", "said"), [(Order.HANG, "so it is hung"), (Order.HANG_WITH_GIL, "has not answered for 5s")]
)
def test_a_request_that_hangs_takes_one_replica_which_is_replaced(served, order, said):
    with counting_deaths(served) as dead:
        before = faults.losses(served)
        assert ask(served.model_url, order, timeout=1_500_000) == "504"
        with steady(served.model_url, 4) as caller:
            eventually(lambda: said in served.log and faults.losses(served) > before)
    assert (len(dead), list(caller.outcomes)) == (1, ["right"])


def test_calls_behind_a_hung_pass_or_in_it_are_answered_by_another_replica():
    figures = guilty.trial(guilty.GOOD * 100 + guilty.HANG * 200, replicas=3, seconds=4)
    assert (figures["its status"], list(figures["others"])) == (504, ["right"])
