"""Canaries on the real API server, one reconcile at a time. tests/cluster has them with real routers."""

from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from ensemble_operator import observed, template
from ensemble_operator.api import ApiError, timestamp
from ensemble_runtime.spec.split import Split
from tests.kubectl import LABEL
from tests.operator.stage import label, model, pair
from tests.operator.test_promotion import report, tally
from tests.operator.test_setbacks import ago, serve, unready
from tests.operator.test_status import argo_health, crash_loop
from tests.operator.test_traffic import STARTED

READY = {"podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]}
STEPS = [{"shadow": 100, "duration": "0s"}, {"weight": 10}]


def version(a, steps=STEPS, limits=None, **spec):
    return pair(a, rollout="Canary", canary={"steps": steps, **(limits or {})}, **spec)


def split_of(stage):
    texts = [pod["metadata"]["annotations"].get(f"{LABEL}/split") for pod in stage.get("pod")]
    return next((Split.model_validate_json(text) for text in texts if text), None)


def status(stage, reason):
    return stage.status_when("demo", reason, 0)


def health(stage):
    return argo_health(stage.get("ens", "demo"))


@pytest.fixture
async def router(stage, monkeypatch):
    """Stands in for the serving router: it reports `evidence` on the split that its pod is annotated with."""

    async def answer(_):
        if not (split := split_of(stage)):
            return web.Response(status=404)
        names = {"step": split.step, "revision": split.revision}
        return web.Response(text=state.evidence.model_copy(update=names).dumps())

    state = SimpleNamespace(evidence=report(tally(0)))
    async with RawTestServer(answer) as server:
        monkeypatch.setattr(observed, "MONITORING_PORT", server.port)
        yield state


async def serve_first(stage, reconcile):
    first = await serve(stage, reconcile, pair())
    stage.start_pod(stage.deployments("router")[0], READY)
    return first


async def begin(stage, reconcile, item):
    """Bring an edit of `a` into its first step, and give its router's Deployment."""
    await reconcile(item)
    deployment = unready(stage, "router")
    stage.make_ready(unready(stage, "a"))
    stage.start_pod(deployment, STARTED)
    await reconcile()
    await reconcile()
    return deployment


async def test_a_canary_goes_through_its_steps_unadmitted_and_is_then_switched_to(stage, reconcile, router):
    first = await serve_first(stage, reconcile)
    deployment = await begin(stage, reconcile, version(2))
    name, second = deployment["metadata"]["name"], label(deployment, "revision")
    assert split_of(stage) == Split(step="1/2", revision=second, addresses=[f"{name}:8000"], shadow=100)
    assert stage.get("service", name)["spec"]["publishNotReadyAddresses"]
    waiting = status(stage, "CanaryWaiting")
    assert "0 of the 100 requests" in waiting["Reconciling"]["message"] and "waitingSince" in waiting

    router.evidence = report()
    await reconcile()
    assert await reconcile() <= 5
    paused = status(stage, "CanaryPaused")
    assert (split_of(stage).weight, paused["canary"]["figures"]["requests"]) == (10, 200)
    assert "waitingSince" not in paused and health(stage) == "Progressing"
    assert stage.admitted() == {first}
    writes = stage.writes()
    await reconcile()
    assert stage.writes() == writes

    stage("annotate", "ens/demo", f"{LABEL}/promote={second}")
    await reconcile()
    await reconcile()
    assert stage.admitted() == {first, second} and split_of(stage) is None
    stage.make_ready(deployment)
    await reconcile()
    done = status(stage, "Ready")
    assert (done["servingRevision"], done["canary"]["phase"], health(stage)) == (
        second,
        "Promoted",
        "Healthy",
    )
    assert name not in stage.names("service")
    events = sorted(stage.get("event"), key=lambda event: int(event["metadata"]["resourceVersion"]))
    phases = [event["reason"].removeprefix("Canary") for event in events if "Canary" in event["reason"]]
    assert phases == ["Running", "Waiting", "Running", "Paused", "Promoted"]


async def test_a_failed_canary_is_freed_and_not_tried_again_until_its_limits_change(stage, reconcile, router):
    first = await serve_first(stage, reconcile)
    before = {kind: stage.names(kind) for kind in ("deployment", "service", "configmap")}
    deployment = await begin(stage, reconcile, version(2))
    router.evidence = report(disagreed=150)
    await reconcile()
    await reconcile()
    failed = status(stage, "CanaryFailed")
    assert "75.0% of 200 compared answers differ" in failed["Stalled"]["message"]
    assert (failed["Available"]["status"], health(stage), split_of(stage)) == ("True", "Degraded", None)
    assert (len(stage.deployments("router")), len(stage.deployments("a"))) == (1, 2)  # for its last requests
    stage.end_pod(deployment)
    await reconcile()
    assert {kind: stage.names(kind) for kind in before} == before

    await reconcile(version(2, outputs={"x": "nowhere"}))
    await reconcile(version(2, models=[model("a", 2), model("b", replicas=2)]))
    assert status(stage, "CanaryFailed")["models"][0]["reason"] == "CanaryFailed"
    assert stage.names("deployment") == before["deployment"]
    assert stage.deployments("b")[0]["spec"]["replicas"] == 2

    await reconcile(version(2, limits={"maxDisagreement": 0.9}))
    assert status(stage, "Starting")["canary"]["phase"] == "Pending" and len(stage.deployments()) == 5
    await reconcile(version(1))
    reverted = status(stage, "Ready")
    assert reverted["servingRevision"] == first and "canary" not in reverted


async def test_nothing_is_done_about_a_decision_that_could_not_be_recorded(
    stage, reconcile, router, api, monkeypatch
):
    async def refuse(*_):
        raise ApiError(500, "no leader")

    await serve_first(stage, reconcile)
    await begin(stage, reconcile, version(2))
    router.evidence = report(disagreed=150)
    with monkeypatch.context() as patch:
        patch.setattr(api, "set_status", refuse)
        for _ in range(2):
            with pytest.raises(ApiError):
                await reconcile()
    assert split_of(stage) and len(stage.deployments()) == 5
    await reconcile()
    assert status(stage, "CanaryFailed")


async def test_a_new_serving_router_gets_the_split_and_a_second_edit_starts_over(stage, reconcile, router):
    await serve_first(stage, reconcile)
    (serving,) = stage.deployments("router")
    router.evidence = report()
    abandoned = await begin(stage, reconcile, version(2))
    stage.end_pod(serving)
    stage.start_pod(serving, READY)
    await reconcile()
    assert split_of(stage).step == "2/2"

    await reconcile(version(3))
    place = status(stage, "Starting")["canary"]
    assert (place["phase"], place["step"], split_of(stage)) == ("Pending", 1, None)
    assert abandoned["metadata"]["name"] not in stage.names("deployment")


async def test_a_crash_in_a_step_fails_the_canary_and_an_earlier_one_does_not(stage, reconcile, router):
    await serve_first(stage, reconcile)
    await reconcile(version(2))
    ending = {"exitCode": 137, "reason": "OOMKilled"}
    recovered = crash_loop(1, **ending, finishedAt=ago(60))
    recovered["containerStatuses"][0]["ready"] = True
    pod = stage.start_pod(unready(stage, "a"), recovered)
    await begin(stage, reconcile, version(2))
    assert status(stage, "CanaryWaiting")

    crashed = crash_loop(2, **ending, finishedAt=timestamp())
    stage.patch("pod", f"{pod['metadata']['name']}/status", {"status": crashed})
    await reconcile()
    assert "model 'a' exited with code 137 (OOMKilled)" in status(stage, "CanaryFailed")["Stalled"]["message"]


async def test_routers_of_an_earlier_release_are_given_no_split(stage, reconcile, router, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(template, "SPLIT_ANNOTATION", "example.com/unused")
        await serve_first(stage, reconcile)
    await begin(stage, reconcile, version(2))
    assert "cannot split" in status(stage, "CanaryPaused")["Ready"]["message"] and split_of(stage) is None


async def test_a_first_revision_serves_at_once_and_canary_settings_restart_nothing(stage, reconcile):
    first = await serve(stage, reconcile, version(1))
    deployments = stage.deployments()
    await reconcile(pair())
    await reconcile(version(1, limits={"minRequests": 5}))
    settled = status(stage, "Ready")
    assert settled["servingRevision"] == first and "canary" not in settled
    assert stage.deployments() == deployments
