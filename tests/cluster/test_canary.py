"""Canaries under load. One service goes through them all, and each test starts from what serves by then."""

import contextlib
import secrets
import statistics
import time
from datetime import datetime

import pytest

from tests.cluster.space import model
from tests.kubectl import LABEL, ensemble, eventually

pytestmark = pytest.mark.cluster

SHADOW = {"shadow": 100, "duration": "1h"}
WEIGHT = {"weight": 50, "duration": "1h"}
OPERATOR = "--selector=app.kubernetes.io/name=ensemble-operator"
# The callers' 1 arrives as 101. No sample at load has that value, so each of these revisions starts.
HELPERS = """\
import time
def real(x):
    return (x == 101).any()
def fail():
    raise RuntimeError('a bad day')
"""
RAISES = "fail() if real(x) else x"
SLOW = "time.sleep({} * real(x)) or x"


def service(returns="x", *steps, **limits):
    """A new revision of `changing` at each call, which gives 101 if it is right. `steady` serves them all."""
    changing = model("changing", returns, first=f"# {secrets.token_hex(4)}\n{HELPERS}")
    graph = [{"name": "steady", "model": "steady"}]
    graph.append({"name": "changing", "model": "changing", "inputs": {"x": "steady"}})
    canary = {"steps": list(steps or [SHADOW]), **limits}
    models = [model("steady", "x + 100"), changing]
    return ensemble("trial", models=models, steps=graph, rollout="Canary", canary=canary)


@pytest.fixture(scope="module")
def shared(system):
    space = system.within(f"test-{secrets.token_hex(3)}")
    space.start_client()
    space.serve(service())  # a first revision has no trial
    yield space
    space("delete", "namespace", space.namespace, "--wait=false")


@pytest.fixture
def space(shared, system):
    steady = shared.lives("steady")
    yield shared
    print(shared("get", "ens,pods", "-o", "wide"))
    print(system("logs", OPERATOR, "--tail=40"))
    assert shared.lives("steady") == steady


@contextlib.contextmanager
def load(space):
    with space.load("trial", callers=6, pause=0.04, grpc=True) as outcomes:
        yield outcomes
    print(outcomes)


def serving(space):
    return space.get("ens", "trial")["status"]["servingRevision"]


def place_at(space, step):
    """`status.canary`, once the newest spec is in this step."""

    def check():
        item = space.get("ens", "trial")
        place = item["status"]["canary"]
        assert item["status"]["observedGeneration"] == item["metadata"]["generation"]
        if place["phase"] == "Failed":
            pytest.fail(place["message"])
        assert place["step"] == step and place["phase"] != "Pending", item["status"]
        return place

    return eventually(check, 90)


def start_of(place):
    return datetime.fromisoformat(place["since"]).timestamp()


def rejected(space, item):
    """Apply an edit, and give the status once it has failed."""
    space.apply(item)
    status = space.status_when("trial", "CanaryFailed", 120)
    print(status["canary"], f"after {time.time() - start_of(status['canary']):.0f} s")
    assert (status["Stalled"]["status"], status["Available"]["status"]) == ("True", "True")
    return status


def test_a_good_revision_passes_every_step_with_shares_close_to_the_weights(space):
    steps = [{"shadow": 100, "duration": "3s"}]
    steps += [{"weight": weight, "duration": "10s"} for weight in (10, 50)]
    old = serving(space)
    with load(space) as outcomes:
        space.apply(service("x", *steps, minRequests=50, maxLatencyRatio=5))
        starts = [start_of(place_at(space, step)) for step in (1, 2, 3)]
        status = space.status_when("trial", "Ready", 90)
    new = status["servingRevision"]
    assert set(outcomes) == {f"{old} gave 101", f"{new} gave 101"}
    assert (status["canary"]["phase"], status["canary"]["revision"]) == ("Promoted", new)

    assert not [call for call in outcomes.calls if call.start < starts[1] - 1 and new in call.outcome]
    for start, weight in zip(starts[1:], (0.1, 0.5), strict=True):
        for kind in ("new connection", "kept alive", "grpc"):
            # The kubelet needs a moment to show the router its new split.
            calls = [call for call in outcomes.calls if call.kind == kind and 4 < call.start - start < 10]
            share = statistics.fmean(new in call.outcome for call in calls)
            print(f"{kind}: {share:.1%} of {len(calls)} at a weight of {weight:.0%}")
            assert abs(share - weight) < 4 * (weight * (1 - weight) / len(calls)) ** 0.5


def test_wrong_answers_are_rejected_in_the_shadow_step_and_reach_no_caller(space):
    old = serving(space)
    with load(space) as outcomes:
        status = rejected(space, service("x * 2", SHADOW, WEIGHT))
    assert set(outcomes) == {f"{old} gave 101"}
    assert (status["canary"]["step"], status["canary"]["figures"]["disagreement"]) == (1, 1)
    assert "maxDisagreement" in status["Stalled"]["message"]


@pytest.mark.parametrize(
    ("returns", "limit"),
    [(RAISES, "maxErrorRate"), (SLOW.format(0.2), "maxLatencyRatio")],
    ids=["raises", "slow"],
)
def test_a_revision_that_has_a_weight_is_rolled_back_and_fails_no_request(space, returns, limit):
    old = serving(space)
    with load(space) as outcomes:
        status = rejected(space, service(returns, WEIGHT))
        failed_at = time.time()
        time.sleep(5)
    new = status["canary"]["revision"]
    assert limit in status["Stalled"]["message"]
    assert set(outcomes) <= {f"{old} gave 101", f"{new} gave 101"}
    assert {call.outcome for call in outcomes.calls if call.start > failed_at + 4} == {f"{old} gave 101"}


def test_a_slow_shadow_delays_no_caller_and_is_rejected_and_freed(space):
    old = serving(space)
    with load(space) as outcomes:
        status = rejected(space, service(SLOW.format(0.4), SHADOW))
    assert set(outcomes) == {f"{old} gave 101"} and "maxLatencyRatio" in status["Stalled"]["message"]
    seconds = [call.seconds for call in outcomes.calls if call.start > start_of(status["canary"])]
    print(f"median {statistics.median(seconds):.4f} s, slowest {max(seconds):.3f} s of {len(seconds)}")
    assert statistics.quantiles(seconds, n=20)[-1] < 0.4  # what any answer of the shadow takes
    eventually(
        lambda: not space.get("deployments", f"--selector={LABEL}/revision={status['canary']['revision']}")
    )


def test_a_canary_outlives_the_operator_and_a_second_edit_replaces_it(space, system):
    def promote(value):
        space("annotate", "--overwrite", "ens/trial", f"{LABEL}/promote={value}")

    def holder():
        return system.get("lease", "ensemble-operator")["spec"].get("holderIdentity")

    steps = [{"shadow": 100}, {"weight": 50}]
    old = serving(space)
    with load(space) as outcomes:
        space.apply(service("x", *steps, maxLatencyRatio=5))
        first = place_at(space, 1)
        killed = {pod["metadata"]["name"] for pod in system.get("pods", OPERATOR)}
        system("delete", "pods", OPERATOR, "--force", "--grace-period=0")
        eventually(lambda: holder() not in {None, "", *killed}, 90)
        kept = place_at(space, 1)
        assert (kept["revision"], kept["since"]) == (first["revision"], first["since"])
        promote(f"{first['revision']}/1")
        place_at(space, 2)
        time.sleep(4)  # for its share of the requests to arrive

        space.apply(service("x", *steps, maxLatencyRatio=5))
        second = place_at(space, 1)
        promote(second["revision"])
        assert space.status_when("trial", "Ready", 90)["servingRevision"] == second["revision"]
        eventually(lambda: not space.pods_of(first["revision"]), 60)
        eventually(lambda: len(space.get("deployments")) == len(space.pods()) == 3, 60)
    assert set(outcomes) == {f"{each} gave 101" for each in (old, first["revision"], second["revision"])}
