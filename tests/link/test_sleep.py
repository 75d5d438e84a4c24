"""What a router does about a model that has scaled to zero."""

import asyncio
import contextlib

import pytest
import yaml
from prometheus_client import REGISTRY

from ensemble_runtime.errors import DeadlineError, OverloadedError, UnavailableError
from ensemble_runtime.graph import audit
from ensemble_runtime.server import demand
from ensemble_runtime.server.http.page.live import Live
from ensemble_runtime.server.metadata.outline import outline
from tests.link.pair import until
from tests.link.sleepers import Pods, sleeper
from tests.serving import python_model, service

SMALL = python_model("small", "def predict(x):\n    return x", colocateWith="router")


@pytest.fixture
def asleep(tmp_path, monkeypatch):
    """Gives a new router of this spec, which knows the model `big` only by its stored offer."""
    monkeypatch.setattr(demand, "_POLL_SECONDS", 0.01)

    @contextlib.asynccontextmanager
    async def asleep(**spec):
        async with Pods(service(spec), tmp_path) as pods:
            await pods.start("router")
            await wake(pods)
            await until(pods.sleep_of("big").offer)
            (tmp_path / "big").write_bytes((await pods.get("/offer", pod="big")).content)
            await pods.stop("router")
            await pods.stop("big")
            pods.tell("big", "Asleep")
            await pods.start("router")
            await until(lambda: pods.router.ready)
            yield pods

    return asleep


async def wake(pods):
    await pods.start("big")
    pods.tell("big", "Waking")


def metric(name, **labels):
    return REGISTRY.get_sample_value(f"ensemble_{name}", labels) or 0


async def test_a_restarted_router_describes_the_model_and_holds_requests_until_it_is_up(asleep):
    big = sleeper("big", batching={"maxBatchSize": 64})
    big["outputs"][0]["labels"] = ["no", "yes"]
    async with asleep(models=[big]) as pods:
        assert pods.router.endpoint("test").signature.outputs[0].labels == ("no", "yes")
        page = await Live(pods.router, outline(pods.service.spec)).now()
        assert (page["health"], page["causes"]) == ("ok", ["big is asleep"])
        assert page["boxes"][1]["health"] == "asleep" and metric("asleep", model="big") == 1

        before = (await pods.get("/demand")).json()
        assert not before["pods"]["big"]["isWanted"]
        listening = asyncio.create_task(pods.get("/demand", after=before["version"], wait=25))
        calls = [pods.call(value) for value in range(50)]
        use = (await listening).json()["pods"]["big"]
        assert use == {"isWanted": True, "idleSeconds": 0, "offerBytes": 0}
        assert metric("asleep", model="big") == 0 and not any(call.done() for call in calls)

        await wake(pods)
        assert await asyncio.gather(*calls) == [(2 * value, None) for value in range(50)]
        use = (await pods.get("/demand")).json()["pods"]["big"]
        assert not use["isWanted"] and use["idleSeconds"] > 0
        assert (await pods.get("/offer", pod="big")).status_code == 404
        assert (await pods.get("/demand", wait="soon")).status_code == 400


async def test_held_requests_keep_their_deadlines_and_the_queue_its_bound(asleep):
    async with asleep(models=[sleeper("big", batching={"maxQueuedRows": 40})]) as pods:
        with pytest.raises(DeadlineError, match=r"model 'big' was starting from zero replicas.*`timeout`"):
            await pods.call(seconds=0.02)
        assert pods.sleep_of("big").is_wanted  # for the caller's next try
        calls = [pods.call() for _ in range(41)]
        with pytest.raises(OverloadedError, match="the queue is full"):
            await calls.pop()
        await wake(pods)
        assert await asyncio.gather(*calls) == [(2, None)] * 40


async def test_a_request_waits_for_a_node_but_not_for_a_pod_that_keeps_crashing(asleep):
    async with asleep(models=[sleeper("big")]) as pods:
        pods.tell("big", "Delayed")
        await until(lambda: pods.sleep_of("big").notice.state == "Delayed")
        with pytest.raises(DeadlineError):
            await pods.call(seconds=0.02)
        call = pods.call()
        pods.tell("big", "Failed")
        with pytest.raises(UnavailableError, match="no replica"):
            await call
        assert metric("asleep", model="big") == 0


async def test_a_request_that_meets_a_draining_replica_waits_for_the_next(asleep):
    unbatched = sleeper("big", inputs={"x": "FP32 1 2"}, outputs={"y": "FP32 1 2"})  # so it gets no retry
    async with asleep(models=[unbatched]) as pods:
        await wake(pods)
        assert await pods.call() == (2, None)
        pods.tell("big", "Asleep")
        pods.running["big"].link_server.drain()
        await until(lambda: pods.sleep_of("big").is_asleep)
        call = pods.call(3)
        await until(lambda: pods.sleep_of("big").is_wanted)
        await pods.stop("big")
        await wake(pods)
        assert await call == (6, None)


async def test_a_quorum_waits_for_a_sleeping_member_unless_it_is_in_trouble(asleep):
    async with asleep(models=[SMALL, sleeper("big")], combine={"method": "mean", "minMembers": 1}) as pods:
        call = pods.call(2)
        await until(lambda: pods.sleep_of("big").is_wanted)
        pods.tell("big", "Delayed")
        assert await call == (2, "big")
        pods.tell("big", "Waking")
        await until(lambda: pods.sleep_of("big").is_waking)
        call = pods.call(2)
        await wake(pods)
        assert await call == (3, None)


async def test_a_quorum_with_a_timeout_answers_without_the_member_that_it_wakes(asleep):
    steps = yaml.safe_load("""
    - {name: small, model: small}
    - {name: big, model: big}
    - {name: both, combine: {method: mean, of: [small, big], minMembers: 1}, timeout: 200ms}
    """)
    async with asleep(models=[SMALL, sleeper("big")], steps=steps) as pods:
        assert await pods.call(2) == (2, "big") and pods.sleep_of("big").is_wanted


async def test_early_exits_and_their_audit_leave_the_last_stage_asleep(asleep, monkeypatch):
    monkeypatch.setattr(audit, "_TURN_SECONDS", 0.02)
    steps = yaml.safe_load("""
    - {name: small, model: small}
    - {name: big, model: big, when: {tensor: small, maxBelow: 0.9}}
    - name: rested
      combine: {method: fallback, of: [big, small], audit: {share: 1.0, maxDisagreement: 0.1}}
    """)
    async with asleep(models=[SMALL, sleeper("big", "x / 2")], steps=steps) as pods:
        assert await pods.call(1) == (1, None)
        auditor = pods.router.endpoint("test").plan.audits["rested"]
        await until(lambda: not auditor._samples)  # it has taken the row up
        assert pods.sleep_of("big").is_asleep

        await wake(pods)
        await until(lambda: pods.router.pools[0].active)
        used_at = pods.sleep_of("big")._used_at
        await until(lambda: metric("audited_rows_total", step="rested", outcome="agreed") == 1)
        assert pods.sleep_of("big")._used_at == used_at
        assert await pods.call(0.5) == (0.25, None)


async def test_a_router_that_cannot_read_the_stored_offer_asks_for_the_pod(tmp_path):
    (tmp_path / "big").write_text("edited by hand")
    async with Pods(service({"models": [sleeper("big")]}), tmp_path) as pods:
        await pods.start("router")
        assert (await pods.get("/demand")).json()["pods"]["big"]["isWanted"] and not pods.router.ready
        await wake(pods)
        await until(lambda: pods.router.ready)
