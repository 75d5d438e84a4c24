"""The operator as a process: killed, upgraded, replaced by a standby, and cut off from its watches."""

import asyncio
import contextlib
import signal

import aiohttp
import pytest
from aiohttp import web

from ensemble_operator.api import Api
from ensemble_operator.autoscaler import Autoscaler
from ensemble_operator.objects import Key
from ensemble_operator.reconcile import Reconciler
from ensemble_operator.settings import Settings
from tests.control_plane import free_port
from tests.kubectl import CHART, RefusedError, eventually
from tests.operator.stage import label, model, pair


class KilledError(Exception):
    pass


class ShortLived(Api):
    """Dies right after its first write."""

    async def _call(self, method, *arguments, **options):
        found = await super()._call(method, *arguments, **options)
        if method != "GET":
            raise KilledError
        return found


@pytest.mark.parametrize("rollout", ["BlueGreen", "Recreate"])
async def test_an_operator_killed_after_every_write_still_finishes_a_rollout(stage, monkeypatch, rollout):
    monkeypatch.setenv("KUBECONFIG", str(stage.kubeconfig))
    api = await ShortLived.connect()

    async def converge(check=lambda: None):
        for _ in range(100):
            with contextlib.suppress(KilledError):
                await Reconciler(api, Autoscaler(print, 1, 1), Settings())(Key(stage.namespace, "demo"))
                if all(
                    d["status"].get("readyReplicas") == d["spec"]["replicas"] for d in stage.deployments()
                ):
                    return stage.status_when("demo", "Ready")["servingRevision"]
                stage.make_ready()
            check()
        pytest.fail("it never came to rest")

    def every_admitted_revision_is_whole():
        ready = {(label(d, "model"), label(d, "revision")) for d in stage.deployments() if d["status"]}
        answering = [revision for revision in stage.admitted() if ("router", revision) in ready]
        assert answering
        for revision in answering:
            assert any(w[0] == "a" and (w == first_a) == (revision == first) for w in ready)

    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(api.close)
        stage.put(pair(rollout=rollout))
        first = await converge()
        first_a = ("a", label(stage.deployments("a")[0], "revision"))
        stage.put(pair(a=2, rollout=rollout))
        second = await (converge(every_admitted_revision_is_whole) if rollout == "BlueGreen" else converge())
    assert {second} == stage.admitted() != {first} and len(stage.deployments()) == 3


def test_a_standby_with_newer_images_takes_over_and_restarts_nothing_that_serves(plane, stage):
    quick = "--lease-duration=7s"  # a busy machine can take a second over one renewal
    newer = ("--identity=newer", "--image=slim:2", "--runtime-image=runtime:2", quick)
    with plane.operator(quick) as leader, plane.operator(*newer) as standby:
        stage.serve(pair())
        serving = stage.deployments()
        stage.put(pair(name="stuck"))
        stage.status_when("stuck", "Starting")
        assert "ensemble_operator_leader 0.0" in plane.http.get(f"{standby.url}/metrics").text
        writes = len(stage.writes())

        leader.kill()

        def images(service):
            pods = [
                d["spec"]["template"]["spec"] for d in stage.deployments() if label(d, "service") == service
            ]
            return sorted(pod["containers"][0]["image"] for pod in pods)

        # What never came up starts over, since the new images may be what it lacked.
        eventually(lambda: images("stuck") == ["runtime:2", "runtime:2", "slim:2"])
        stage.settle(standby)
        assert all(deployment in stage.deployments() for deployment in serving)
        assert not [write for write in stage.writes()[writes:] if "demo" in (write[2] or "")]

        standby.send_signal(signal.SIGTERM)
        assert standby.wait(20) == 0
    assert "holderIdentity" not in plane.kubectl.get("lease", "ensemble-operator")["spec"]


def test_a_leader_that_loses_its_lease_exits(plane):
    with plane.operator("--lease-duration=2s") as leader:
        eventually(lambda: "ensemble_operator_leader 1.0" in plane.http.get(f"{leader.url}/metrics").text)
        taken = '{"spec": {"holderIdentity": "other", "leaseDurationSeconds": 60}}'
        plane.kubectl("patch", "lease", "ensemble-operator", "--patch", taken)
        assert leader.wait(20) == 1
    plane.kubectl("delete", "lease", "ensemble-operator")


class Muffler:
    """A proxy to the API server that can keep watches open while passing on nothing."""

    def __init__(self, session):
        self.session, self.opened, self.muffled = session, 0, 0  # watches are muffled up to this number

    async def forward(self, request):
        self.opened += (watch := "watch" in request.query)
        number, body = self.opened, await request.read() or None
        headers = {
            k: v for k, v in request.headers.items() if k in ("Authorization", "Accept", "Content-Type")
        }
        async with self.session.request(request.method, request.rel_url, data=body, headers=headers) as reply:
            response = web.StreamResponse(status=reply.status, headers={"Content-Type": reply.content_type})
            await response.prepare(request)
            async for chunk in reply.content.iter_any():
                if not watch or number > self.muffled:
                    await response.write(chunk)
        return response


async def test_a_silent_watch_is_reopened_and_one_that_stays_silent_fails_the_probe(plane, stage):
    def scenario():
        with plane.operator("--watch-silence=1s", url=f"http://127.0.0.1:{port}") as operator:
            stage.serve(pair())
            muffler.muffled = muffler.opened
            stage.put(pair(models=[model("a", replicas=2), model("b")]))
            stage.status_when("demo", "Starting")
            stage.make_ready()  # only a watch tells of a child's change
            stage.status_when("demo", "Ready")

            muffler.muffled = float("inf")
            stage.put(pair())
            eventually(lambda: plane.http.get(f"{operator.url}/healthz").status_code == 500)

    async with aiohttp.ClientSession(plane.url, connector=aiohttp.TCPConnector(ssl=plane.tls)) as session:
        muffler, application, port = Muffler(session), web.Application(), free_port()
        application.router.add_route("*", "/{path:.*}", muffler.forward)
        runner = web.AppRunner(application, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        try:
            await asyncio.to_thread(scenario)
        finally:
            await runner.cleanup()


def test_a_release_for_chosen_namespaces_works_there_and_has_no_rights_elsewhere(plane, stage):
    chosen = f"--set=watchNamespaces={{{stage.namespace}}},crd.install=false"
    plane.kubectl.helm("install", "narrow", CHART, chosen)
    with plane.operator(account="narrow-ensemble-operator"):
        stage.serve(pair())
    account = "--as=system:serviceaccount:default:narrow-ensemble-operator"
    for command in (("deployments", "--namespace=default"), ("secrets",)):
        with pytest.raises(RefusedError, match="Forbidden"):
            stage("get", *command, account)
