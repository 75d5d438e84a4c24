import os
import time

import pytest

from tests.cluster.space import model
from tests.kubectl import RefusedError, ensemble, eventually, run
from tests.tools import ROOT

pytestmark = pytest.mark.cluster


def chain(factor, **changes):
    """`prepare` multiplies and `predict` divides, so the answer is 101 only if both are of one revision."""
    models = {
        "prepare": model("prepare", f"x * {factor}"),
        "predict": model("predict", f"x / {factor}"),
        "steady": model("steady", "x + 100"),
        **changes,
    }
    sources = ("request.x", "prepare", "predict")
    steps = [{"name": n, "model": n, "inputs": {"x": x}} for n, x in zip(models, sources, strict=True)]
    return ensemble("chain", models=list(models.values()), steps=steps)


def test_rollouts_fail_no_request_and_mix_no_revisions(system, space):
    space.start_client()
    first = space.serve(chain(2))
    steady = space.lives("steady")
    with space.load("chain", callers=9, pause=0.02, grpc=True) as outcomes:
        second = space.serve(chain(4))
        switched_at = time.time()

        space.apply(chain(4, predict=model("predict", first="raise ValueError('weights are missing')")))
        broken = space.status_when("chain", "LoadFailed", 90)
        assert "model 'predict'" in broken["Ready"]["message"]
        assert "weights are missing" in broken["Ready"]["message"]
        assert (broken["servingRevision"], broken["Available"]["status"]) == (second, "True")

        for factor in (8, 16):
            space.apply(chain(factor))
        assert space.serve(chain(4)) == second
        eventually(lambda: len(space.pods()) == len(space.get("deployments")) == 4, 90)

    print(outcomes)
    assert set(outcomes) == {f"{first} gave 101", f"{second} gave 101"}
    # A gRPC client that stayed until the old router stops, after 25 s, would lose the calls on their way.
    assert max(call.start for call in outcomes.calls if first in call.outcome) < switched_at + 21
    assert space.lives("steady") == steady
    log = system("logs", "--selector=app.kubernetes.io/name=ensemble-operator", "--tail=-1")
    assert f"updated ConfigMap {space.namespace}/" in log  # the admission
    assert f"updated Service {space.namespace}/" not in log
    assert f"updated Deployment {space.namespace}/" not in log  # real controllers' writes are not drift


def test_load_scales_a_model_to_three_and_back_and_fails_no_request(space):
    def replicas():
        return space.get("ens", "slow")["status"]["models"][0]["readyReplicas"]

    slow = model(
        "sleeper",
        "time.sleep(0.05) or x",
        first="import time",
        batching={"maxBatchSize": 1},
        autoscaling={"maxReplicas": 3},
    )
    space.start_client()
    revision = space.serve(ensemble("slow", models=[slow]))
    assert replicas() == 1
    with space.load("slow", callers=2, pause=0.3) as trickle:
        with space.load("slow", callers=12, pause=0) as flood:
            eventually(lambda: replicas() == 3, 90)
        eventually(lambda: replicas() == len(space.pods("sleeper")) == 1, 90)

    print(trickle, flood)
    assert set(trickle) == set(flood) == {f"{revision} gave 1"}


@pytest.mark.skipif("TEST_RUNTIME_BUILT" not in os.environ, reason="only hack/cluster can be paused")
def test_serving_goes_on_while_the_api_server_is_down(space):
    space.start_client()
    revision = space.serve(ensemble("alone", models=[model("echo")]))
    with space.load("alone", callers=2, pause=0.02) as outcomes:
        run(ROOT / "hack/cluster", "pause")
        try:
            with pytest.raises(RefusedError, match=r"deadline exceeded|[Tt]imeout"):
                space("get", "--raw=/readyz", "--request-timeout=5s")
        finally:
            run(ROOT / "hack/cluster", "resume")
    assert set(outcomes) == {f"{revision} gave 1"}
