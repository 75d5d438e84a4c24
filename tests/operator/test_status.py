"""Status, as kubectl, Helm and Argo CD read it. tests/cluster gets each pod fault from a real kubelet."""

import json
import subprocess

import pytest

from tests.kubectl import RefusedError, eventually, run
from tests.operator.stage import pair
from tests.tools import ROOT, program

pytestmark = pytest.mark.usefixtures("operator")


def container(state, restarts=0, **more):
    found = {"name": "server", "image": "mine:1", "imageID": "", "ready": False, "restartCount": restarts}
    return {"containerStatuses": [{**found, "state": state, **more}]}


def crash_loop(restarts, **ended):
    return container({"waiting": {"reason": "CrashLoopBackOff"}}, restarts, lastState={"terminated": ended})


NO_GPU = {
    "conditions": [{"type": "PodScheduled", "status": "False", "message": "Insufficient nvidia.com/gpu."}]
}
NO_CLAIM = {
    "conditions": [
        {"type": "PodScheduled", "status": "False", "message": 'persistentvolumeclaim "store" not found.'}
    ]
}
NO_SECRET = container(
    {"waiting": {"reason": "CreateContainerConfigError", "message": 'secret "s" not found'}}
)


@pytest.mark.parametrize(
    ("pod", "reason", "cause", "stalled"),
    [
        (NO_GPU, "Unschedulable", "Insufficient nvidia.com/gpu", False),
        (NO_SECRET, "ContainerNotCreated", 'secret "s" not found', False),
        (container({"waiting": {"reason": "ImagePullBackOff"}}), "ImagePullFailed", "mine:1", False),
        (container({"waiting": {"reason": "InvalidImageName"}}), "ImagePullFailed", "mine:1", True),
        (NO_CLAIM, "MountFailed", '"store" not found', False),
        (crash_loop(0, exitCode=1, message="no such key"), "LoadFailed", "no such key", False),
        (crash_loop(2, exitCode=1, message="model 'b': no such key"), "LoadFailed", "no such key", True),
        (crash_loop(2, exitCode=137, reason="OOMKilled"), "OutOfMemory", "limits.memory", True),
        (crash_loop(2, exitCode=139), "Crashed", "code 139", True),
    ],
)
def test_a_failing_member_is_named_with_its_cause(stage, pod, reason, cause, stalled):
    stage.put(pair())
    stage.status_when("demo", "Starting")
    stage.make_ready(*stage.deployments("a"))
    stage.start_pod(stage.deployments("b")[0], pod)
    status = stage.status_when("demo", reason)

    assert status["Ready"]["message"].count("model 'b'") == 1 and cause in status["Ready"]["message"]
    assert (status["Stalled"]["status"], status["Reconciling"]["status"]) == (str(stalled), str(not stalled))
    # That reconcile may have listed the Deployments before `a` was ready.
    expected = [("a", "Ready"), ("b", reason)]
    eventually(
        lambda: [(m["name"], m["reason"]) for m in stage.get("ens", "demo")["status"]["models"]] == expected
    )
    eventually(
        lambda: ("Warning", reason) in [(event["type"], event["reason"]) for event in stage.get("event")]
    )


@pytest.mark.parametrize(("quorum", "available"), [({}, "False"), ({"minMembers": 1}, "True")])
def test_a_service_is_available_without_a_member_only_if_it_has_a_quorum(stage, quorum, available):
    stage.serve(pair(combine={"method": "mean", **quorum}))
    stage.make_ready(*stage.deployments("b"), replicas=0)
    assert stage.status_when("demo", "Starting")["Available"]["status"] == available


def test_kubectl_shows_columns_and_waits_for_the_newest_spec(stage):
    revision = stage.serve(pair())
    assert stage("get", "ens", "--no-headers").split()[:6] == [
        "demo",
        "True",
        "True",
        "2/2",
        revision,
        "Ready",
    ]
    stage("wait", "--for=condition=Ready", "ens/demo", "--timeout=10s")
    stage.put(pair(a=2))
    with pytest.raises(RefusedError, match="condition not met"):
        stage("wait", "--for=condition=Ready", "ens/demo", "--timeout=0")


def test_helm_waits_until_the_service_is_ready(stage, tmp_path):
    (tmp_path / "templates").mkdir()
    (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: demo, version: 1.0.0}")
    (tmp_path / "templates/ensemble.yaml").write_text(json.dumps(pair()))
    with pytest.raises(RefusedError, match=r"EnsembleService.*not ready"):
        stage.helm("install", "demo", tmp_path, "--wait", "--timeout=1s")

    upgrade = stage.command("upgrade", "demo", str(tmp_path), "--wait", "--timeout=60s", tool="helm")
    with subprocess.Popen(upgrade, stdout=subprocess.DEVNULL) as helm:
        stage.status_when("demo", "Starting")
        stage.make_ready()
    assert helm.returncode == 0


def lua(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"[{lua(key)}] = {lua(item)}" for key, item in value.items()) + "}"
    return "{" + ", ".join(map(lua, value)) + "}" if isinstance(value, list) else json.dumps(value)


def argo_health(item):
    check = f"dofile({lua(str(ROOT / 'examples/gitops/argocd/health.lua'))})"
    return run(program("lua"), "-", stdin=f"obj = {lua(item)}; io.write({check}.status)")


def test_argo_cds_health_check_follows_a_services_life(stage):
    created = stage.put(pair())
    assert argo_health(created) == "Progressing"
    stage.status_when("demo", "Starting")
    assert argo_health(stage.get("ens", "demo")) == "Progressing"
    stage.serve(pair())
    assert argo_health(stage.get("ens", "demo")) == "Healthy"
    edited = stage.put(pair(outputs={"x": "nowhere"}))
    assert argo_health(edited) == "Progressing"
    stage.status_when("demo", "InvalidSpec")
    assert argo_health(stage.get("ens", "demo")) == "Degraded"
