"""Scaling to zero on the real API server, with a real router. The test plays the kubelet."""

import asyncio
import contextlib

import pytest

from ensemble_operator import demand, observed
from ensemble_operator.autoscaler import Autoscaler
from ensemble_operator.objects import SLEEP_ANNOTATION, Key
from ensemble_operator.reconcile import Reconciler
from ensemble_operator.settings import Settings
from ensemble_operator.template import SLEEP_VOLUME
from ensemble_runtime.server import demand as router_demand
from tests.kubectl import conditions, ensemble
from tests.link.sleepers import HOST, Pods, sleeper
from tests.operator.test_setbacks import no_room, unready

READY = {"conditions": [{"type": "Ready", "status": "True"}]}


def demo(returns="x * 2", labels=None, least=0, **spec):
    scale = {"minReplicas": least, "maxReplicas": 3, "scaleToZeroAfter": "1ms"}
    model = sleeper("big", returns, autoscaling=scale)
    if labels:
        model["outputs"][0] |= {"labels": labels, "shape": ["batch", -1]}
    return ensemble("demo", models=[model], **spec)


class World:
    def __init__(self, stage, api, pods):
        self.stage = stage
        self.pods = pods
        self._api = api
        self._key = Key(stage.namespace, "demo")
        self._autoscaler = None
        self.restart_operator()

    def restart_operator(self):
        if self._autoscaler:
            self._autoscaler.demands.follow(self._key, set())
        self._autoscaler = Autoscaler(lambda _: None, 1, 300)
        self._reconciler = Reconciler(self._api, self._autoscaler, Settings())

    async def reconcile(self, item=None):
        if item:
            self.stage.put(item)
        await self._reconciler(self._key)
        self._show_files()
        await asyncio.sleep(0.02)

    async def until(self, check):
        async with asyncio.timeout(30):
            await self.reconcile()
            while not check():
                await self.reconcile()

    @property
    def conditions(self):
        return conditions(self.stage.get("ens", "demo"))

    @property
    def summary(self):
        found = self.conditions
        return found["Ready"]["reason"], found["Ready"]["status"], found["Available"]["status"]

    @property
    def replicas(self):
        return sorted(deployment["spec"]["replicas"] for deployment in self.stage.deployments("big"))

    async def start_model(self, deployment=None):
        deployment = deployment or self.stage.deployments("big")[0]
        self.model_pod = self.stage.start_pod(deployment, READY | {"podIP": HOST})
        await self.pods.start("big")
        self.stage.make_ready(deployment)

    async def fall_asleep(self):
        await self.until(lambda: self.replicas == [0])
        self.stage.end_pod(self.model_pod)
        self.stage.make_ready()
        await self.pods.stop("big")
        await self.until(lambda: self.pods.sleep_of("big").is_asleep)

    def _show_files(self):
        """Of the router's volume, from the sources that its pod names."""
        for pod in (pod for pod in self.stage.get("pod") if "podIP" in pod["status"]):
            for volume in (each for each in pod["spec"]["volumes"] if each["name"] == SLEEP_VOLUME):
                own, stored = volume["projected"]["sources"]
                maps = {each["metadata"]["name"]: each["data"] for each in self.stage.get("configmap")}
                (item,) = stored["configMap"]["items"]
                file = self.pods.folder / item["path"]
                file.unlink(missing_ok=True)
                if offer := maps.get(stored["configMap"]["name"], {}).get(item["key"]):
                    file.write_text(offer)
                notices = pod["metadata"]["annotations"].get(SLEEP_ANNOTATION, "")
                (self.pods.folder / own["downwardAPI"]["items"][0]["path"]).write_text(notices)


@pytest.fixture
def serving(stage, api, tmp_path, monkeypatch):
    monkeypatch.setattr(router_demand, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(demand, "LONGEST_WAIT_SECONDS", 0.05)

    @contextlib.asynccontextmanager
    async def serving(item):
        async with Pods(item, tmp_path) as pods:
            monkeypatch.setattr(observed, "MONITORING_PORT", pods.monitoring_port)
            world = World(stage, api, pods)
            await world.reconcile(item)
            assert world.replicas == [1] and world.summary == ("Starting", "False", "False")
            await pods.start("router")
            stage.start_pod(*stage.deployments("router"), READY | {"podIP": "127.0.0.1"})
            await world.start_model()
            stage.make_ready()
            yield world
            world.restart_operator()

    return serving


async def test_a_model_sleeps_and_wakes_across_restarts_of_the_router_and_the_operator(serving):
    async with serving(demo()) as world:
        await world.fall_asleep()
        assert world.summary == ("Asleep", "True", "True")
        status = world.stage.get("ens", "demo")["status"]
        assert (status["models"][0]["reason"], status["models"][0]["replicas"]) == ("Asleep", 0)
        assert "Asleep" in world.stage("get", "ens")

        await world.pods.stop("router")
        await world.pods.start("router")
        world.restart_operator()
        await world.until(lambda: world.pods.router.ready)
        assert world.replicas == [0]

        call = world.pods.call(4)
        world.restart_operator()
        await world.until(lambda: world.replicas == [1])
        assert world.summary == ("Waking", "True", "True")
        await world.start_model()
        await world.until(call.done)
        assert call.result() == (8, None)
        await world.fall_asleep()
    assert {event["type"] for event in world.stage.get("event")} == {"Normal"}


async def test_a_pod_that_cannot_come_back_is_a_fault_and_is_not_put_back_to_sleep(serving):
    async with serving(demo()) as world:
        await world.fall_asleep()
        call = world.pods.call()
        await world.until(lambda: world.replicas == [1])
        world.stage.start_pod(*world.stage.deployments("big"), no_room(700))
        await world.until(call.done)
        assert "no replica" in str(call.exception())
        await world.pods.stop("router")
        await world.pods.start("router")  # which has had no request
        await world.until(lambda: world.pods.sleep_of("big").notice)
        assert world.summary == ("Unschedulable", "False", "False")
        assert world.conditions["Stalled"]["status"] == "True"
        assert world.replicas == [1] and not world.pods.sleep_of("big").is_asleep


async def test_a_new_router_shares_the_sleeping_model_and_a_new_model_must_load(serving):
    async with serving(demo()) as world:
        stage = world.stage
        await world.fall_asleep()
        for rollout, timeout in (("BlueGreen", "61s"), ("Recreate", "62s")):
            await world.reconcile(demo(rollout=rollout, timeout=timeout))
            assert world.replicas == [0]
        await world.reconcile(demo(timeout="63s"))
        stage.make_ready(unready(stage, "router"))
        await world.until(lambda: world.summary == ("Asleep", "True", "True"))

        (old,) = stage.deployments("big")
        await world.reconcile(demo("x * 3"))
        stage.make_ready(unready(stage, "router"))
        await world.reconcile()
        assert world.replicas == [0, 1] and world.summary == ("Starting", "False", "True")
        stage.make_ready()
        await world.until(lambda: world.summary[1] == "True")

        # The first router's pod is still draining, and its callers are answered too.
        call = world.pods.call(4)
        await world.until(lambda: world.replicas == [1, 1])
        await world.start_model(old)
        await world.until(call.done)
        assert call.result() == (8, None)


async def test_a_canary_begins_only_once_the_model_that_it_shares_is_awake(serving):
    async with serving(demo()) as world:
        stage = world.stage
        await world.fall_asleep()
        await world.reconcile(demo(rollout="Canary", timeout="61s"))
        server = {"name": "server", "image": "i", "imageID": "", "ready": False, "restartCount": 0}
        stage.start_pod(unready(stage, "router"), {"containerStatuses": [server | {"started": True}]})
        await world.until(lambda: world.replicas == [1])
        assert stage.get("ens", "demo")["status"]["canary"]["phase"] == "Pending"
        await world.start_model()
        await world.until(lambda: world.summary[0] == "CanaryRunning")
        assert world.replicas == [1]

        await world.reconcile(demo())
        await world.until(lambda: world.replicas == [0])


async def test_raising_min_replicas_wakes_the_model_and_then_drops_its_offer(serving):
    async with serving(demo()) as world:
        await world.fall_asleep()
        deployments = world.stage.names("deployment")
        await world.reconcile(demo(least=1))
        assert world.replicas == [1] and world.summary[:2] == ("Starting", "False")
        call = world.pods.call()
        await world.start_model()
        await world.until(call.done)
        name = world.stage.deployments("big")[0]["metadata"]["name"]
        world.stage.patch("deployment", f"{name}/status", {"status": {"availableReplicas": 1}})
        await world.until(lambda: not world.pods.sleep_of("big").notice)
        assert call.result() == (2, None) and world.stage.names("deployment") == deployments
        assert not [name for name in world.stage.names("configmap") if name.endswith("-pins")]


async def test_a_model_wakes_if_the_operator_cannot_hear_its_router(serving, monkeypatch):
    monkeypatch.setattr(demand, "_LOST_SECONDS", 0)
    async with serving(demo()) as world:
        await world.fall_asleep()
        monkeypatch.setattr(demand, "DEMAND_PATH", "/elsewhere")
        await world.until(lambda: world.replicas == [1])
        await world.start_model()
        await world.reconcile()
        assert "cannot sleep: the operator cannot reach" in world.conditions["Ready"]["message"]


async def test_a_model_whose_offer_is_too_large_to_store_stays_up_and_says_why(serving):
    async with serving(demo(labels=[f"{n}" * 200_000 for n in range(2)])) as world:
        await world.until(lambda: "cannot sleep: its signature" in world.conditions["Ready"]["message"])
        assert world.replicas == [1] and world.summary == ("Ready", "True", "True")
        assert (await world.pods.get("/offer", pod="big")).status_code == 404
