"""Quorums, timeouts and cancellation: who is named, and what work is dropped."""

import asyncio
import random

import pytest
from prometheus_client import REGISTRY

from ensemble_runtime.errors import DeadlineError, ModelError, ServingError, UnavailableError
from tests.graph.graphs import broken, build, call, constant, model, nothing_left, now, only

pytestmark = pytest.mark.looptime

CHAIN = "steps: [{name: one, model: a}, {name: two, model: b, inputs: {x: one}}]"


def quorum(member="", combine="", method="mean", least=2):
    return f"""
    steps:
      - {{name: a, model: a}}
      - {{name: b, model: b}}
      - {{name: c, model: c, {member}}}
      - {{name: joined, combine: {{method: {method}, of: [a, b, c], minMembers: {least}}}, {combine}}}
    """


@pytest.mark.parametrize("place", ["member", "combine"])
async def test_a_quorum_answers_promptly_without_its_slow_member_and_cancels_it(place):
    a, b, c = constant([1, 2], seconds=0.01), constant([3, 4], seconds=0.01), constant([9, 9], seconds=5)
    async with nothing_left():
        started = now()
        response = await call(build(quorum(**{place: "timeout: 200ms"}), a=a, b=b, c=c))
        assert now() - started == pytest.approx(0.2)
    assert response.outputs["y"].tolist() == [[2, 3]]
    assert (response.parameters["missing_members"], c.cancelled) == ("c", 1)


async def test_a_quorum_waits_for_a_member_that_is_in_time():
    members = {"a": constant([1, 1]), "b": constant([2, 2]), "c": constant([6, 6], seconds=0.1)}
    async with nothing_left():
        response = await call(build(quorum(combine="timeout: 200ms"), **members))
    assert response.outputs["y"].tolist() == [[3, 3]]
    assert "missing_members" not in response.parameters


async def test_the_timeout_of_a_combine_covers_a_members_earlier_steps_and_spares_its_other_readers():
    spec = """
    steps:
      - {name: quick, model: a}
      - {name: before, model: b}
      - {name: late, model: a, inputs: {x: before}}
      - {name: joined, combine: {method: mean, of: [quick, late], minMembers: 1}, timeout: 200ms}
    outputs: {joined: joined, late: late}
    """
    endpoint = build(spec, a=model(), b=model(lambda x: x * 3, seconds=5))
    started = now()
    assert (await only(endpoint, outputs=["joined"])).tolist() == [[1, 2]]
    assert now() - started == pytest.approx(0.2)
    outputs = (await call(endpoint)).outputs
    assert (outputs["joined"].tolist(), outputs["late"].tolist()) == ([[1, 2]], [[3, 6]])


async def test_the_timeout_of_a_combine_names_the_slow_member():
    endpoint = build(quorum(combine="timeout: 1s", least=3), a=model(), b=model(), c=model(seconds=5))
    with pytest.raises(DeadlineError, match="step 'joined': no answer from 'c' within its 1s"):
        await call(endpoint)


async def test_weights_are_renormalised_over_the_members_that_answered():
    spec = "combine: {method: mean, minMembers: 2, weights: {a: 6, b: 3, c: 1}}"
    response = await call(build(spec, a=broken(), b=constant([4, 0]), c=constant([0, 4])))
    assert (response.outputs["y"].tolist(), response.parameters["missing_members"]) == ([[3, 1]], "a")


async def test_a_quorum_that_cannot_be_met_fails_at_once():
    c = model(seconds=5)
    async with nothing_left():
        with pytest.raises(ModelError, match="step 'a': it broke"):
            await call(build(quorum(), a=broken(), b=broken(), c=c))
    assert c.cancelled == 1


async def test_all_leaves_out_the_member_that_failed():
    response = await call(build(quorum(method="all"), a=model(), b=broken(), c=model()))
    assert (list(response.outputs), response.parameters["missing_members"]) == (["a.y", "c.y"], "b")


async def test_a_fallback_with_a_quorum_of_one_turns_to_its_second_member_only_on_failure():
    def picky(x):
        if x[0, 0] < 0:
            raise ValueError("negative")
        return x

    second = constant([7, 7], seconds=5)
    endpoint = build("combine: {method: fallback, minMembers: 1}", a=model(picky, seconds=1), b=second)
    async with nothing_left():
        assert (await only(endpoint)).tolist() == [[1, 2]]
    assert second.cancelled == 1
    response = await call(endpoint, [[-1, 0]])
    assert (response.outputs["y"].tolist(), response.parameters["missing_members"]) == ([[7, 7]], "a")


async def test_a_quorum_serves_before_every_member_has_been_seen():
    endpoint = build(quorum(), a=constant([1, 1]), b=None, c=constant([3, 3]))
    response = await call(endpoint, for_b=[1])
    assert (response.outputs["y"].tolist(), response.parameters["missing_members"]) == ([[2, 2]], "b")
    assert build(quorum(), a=model(), b=None, c=None) is None


async def test_a_quorum_waits_for_the_member_that_decides_the_order_of_the_labels():
    labelled = constant([1, 0], labels="pq")
    assert build(quorum(), a=None, b=labelled, c=labelled) is None
    assert build(quorum(), a=labelled, b=None, c=labelled)
    assert build(quorum(), a=None, b=model(), c=model())


@pytest.mark.parametrize("reference", ["joined.c.y", "request.for_c"])
async def test_an_output_that_only_an_absent_model_explains_is_waited_for(reference):
    spec = quorum(method="all") + f"outputs: {{one: joined.a.y, two: {reference}}}"
    assert build(spec, a=model(), b=model(), c=None) is None


async def test_a_deadline_names_the_step_that_was_running_and_the_next_is_never_called():
    a, b = model(seconds=2), model()
    async with nothing_left():
        with pytest.raises(DeadlineError, match="step 'one'"):
            await call(build(CHAIN, a=a, b=b), timeout=0.2)
    await asyncio.sleep(5)
    assert (a.cancelled, b.seen) == (1, [])


async def test_a_step_that_outlasts_its_timeout_is_named():
    spec = "steps: [{name: slow, model: a, timeout: 1.5s}]"
    with pytest.raises(DeadlineError, match=r"step 'slow': no answer within its 1\.5s"):
        await call(build(spec, a=model(seconds=2)))


async def test_a_failing_step_is_named_and_its_siblings_are_cancelled():
    slow, started = model(seconds=5), now()
    async with nothing_left():
        with pytest.raises(ModelError, match="step 'b': it broke"):
            await call(build("combine: {method: mean}", a=slow, b=broken(seconds=1)))
    assert slow.cancelled == 1 and now() - started < 1.1


async def test_a_branch_that_a_quorum_has_lost_is_cancelled_while_the_rest_goes_on():
    spec = """
    steps:
      - {name: bad, model: bad}
      - {name: wasted, model: slow}
      - {name: both, combine: {method: mean, of: [bad, wasted]}}
      - {name: good, model: good}
      - {name: joined, combine: {method: mean, of: [both, good], minMembers: 1}}
    """
    slow = model(seconds=50)
    asking = asyncio.create_task(call(build(spec, bad=broken(seconds=1), slow=slow, good=model(seconds=9))))
    await asyncio.sleep(2)
    assert slow.cancelled == 1 and not asking.done()
    assert (await asking).parameters["missing_members"] == "both"


async def test_a_step_that_reads_what_a_quorum_left_out_is_named():
    spec = quorum(method="all") + "  - {name: after, model: a, inputs: {x: joined.b.y}}"
    with pytest.raises(UnavailableError, match=r"step 'after': joined\.b\.y is missing"):
        await call(build(spec, a=model(), b=broken(), c=model()))


@pytest.mark.parametrize("extra", ["", "timeout: 300ms"], ids=["plain", "with a step timeout"])
async def test_fan_outs_that_are_cancelled_at_random_moments_leave_nothing_behind(extra):
    def flaky(x):
        if (x == 13).any():
            raise ValueError("unlucky")
        return x

    spec = f"""
    steps:
      - {{name: first, model: a}}
      - {{name: left, model: b, inputs: {{x: first}}}}
      - {{name: right, model: c, inputs: {{x: first}}, {extra}}}
      - {{name: joined, combine: {{method: mean, of: [left, right]}}}}
    """
    models = {"a": model(seconds=0.02), "b": model(flaky, seconds=0.03), "c": model(seconds=0.05, max_rows=8)}
    endpoint, chance = build(spec, **models), random.Random(0)

    async def one(value):
        await asyncio.sleep(chance.randrange(500) / 100)
        try:
            async with asyncio.timeout(chance.randrange(30) / 100):
                assert (await only(endpoint, [[value, value]] * 2)).tolist() == [[value, value]] * 2
            return "answered"
        except TimeoutError:
            return "cancelled"
        except ServingError:
            return "failed"

    async with nothing_left():
        outcomes = await asyncio.gather(*(one(number % 20) for number in range(500)))
    assert set(outcomes) == {"answered", "cancelled", "failed"}
    assert any(stub.cancelled for stub in models.values())
    for node in endpoint.plan.nodes[:3]:
        assert REGISTRY.get_sample_value("ensemble_queued_rows", {"model": node.model.name}) == 0
