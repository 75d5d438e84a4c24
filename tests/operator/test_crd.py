import json

import pytest

from ensemble_operator.crd import COPIES, crd, crd_text
from ensemble_operator.validations import VALIDATIONS
from ensemble_runtime.spec.parse import parse_service
from ensemble_runtime.spec.problems import SpecError
from tests.kubectl import RefusedError, ensemble
from tests.operator.stage import model, pair
from tests.tools import ROOT

TENSORS = {"inputs": [{"name": "x"}], "outputs": [{"name": "y"}]}
STEP = {"name": "s", "model": "a"}


def one(**fields):
    return ensemble("demo", models=[{**model("a"), **fields}])


def graph(*steps, **spec):
    return ensemble("demo", models=[model("a")], steps=steps, **spec)


BAD = [
    (pair(name="1st"), "a letter first"),
    (pair(name="s" * 64), "at most 63"),
    (ensemble("demo"), "at least one model"),
    (ensemble("demo", models=[model("a"), model("b")]), "need `combine`"),
    (pair(models=[model("a"), model("a")]), "Duplicate"),
    (pair(combine={"method": "average"}), "supported values"),
    (pair(combine={"method": "median", "weights": {"a": 1, "b": 1}}), "take weights"),
    (pair(combine={"method": "concat", "minMembers": 1}), "needs every member"),
    (pair(combine={"method": "mean", "of": ["a", "b"], "minMembers": 3}), "number of members"),
    (pair(timeout=5), "must be of type string"),
    (pair(timeout="5"), "spec.timeout"),
    (pair(router={"replicas": 2, "autoscaling": {"maxReplicas": 3}}), "not both"),
    (pair(canary={"minRequests": 5}), "needs `rollout: Canary`"),
    (pair(rollout="Canary", canary={"steps": []}), "at least 1 items"),
    (pair(rollout="Canary", canary={"steps": [{"duration": "1m"}]}), "either `shadow` or `weight`"),
    (pair(rollout="Canary", canary={"steps": [{"shadow": 5, "weight": 5}]}), "either `shadow` or `weight`"),
    (pair(rollout="Canary", canary={"steps": [{"weight": 0.1}]}), "must be of type integer"),
    (pair(rollout="Canary", canary={"maxErrorRate": 5}), "less than or equal to 1"),
    (pair(rollout="Canary", canary={"steps": [{"weight": 5, "duration": "23h61m"}]}), "at most 24h"),
    (pair(progressDeadline="48h"), "at most 24h"),
    (one(autoscaling={"minReplicas": 0, "maxReplicas": 1, "scaleToZeroAfter": "0s"}), "longer than zero"),
    (one(name="router"), "reserved"),
    (one(name=True), "must be of type string"),
    (one(uri=None), "needs `uri` or `code`"),
    (one(uri="ftp://host/a.pt2"), "unknown scheme"),
    (one(uri=None, code="x = 1", sha256="0" * 64, **TENSORS), "no `uri` for `sha256`"),
    (one(uri=None, code="x = 1"), "must list its `inputs`"),
    (one(autoscaling={"maxReplicas": 2, "targetUtilization": 1e-320}), "greater than 0.01"),
    (one(replicas=0), "greater than or equal to 1"),
    (one(replicas=2, autoscaling={"maxReplicas": 3}), "not both"),
    (one(autoscaling={"minReplicas": 3, "maxReplicas": 2}), "must not exceed"),
    (pair(router={"autoscaling": {"minReplicas": 0, "maxReplicas": 2}}), "only models scale to zero"),
    (one(autoscaling={"maxReplicas": 2, "targetUtilization": 0}), "greater than 0"),
    (one(colocateWith="nobody"), "a pod of its own"),
    (one(colocateWith="router", workers=2), "on its host"),
    (one(colocateWith="router", gpus=1), "on its host"),
    (graph(STEP, combine={"method": "mean"}), "make `combine` a step"),
    (graph({**STEP, "model": "b"}), "not in `models`"),
    (graph({**STEP, "name": "request"}), "`request` is reserved"),
    (graph({"name": "s"}), "exactly one of"),
    (graph(STEP, {"name": "c", "combine": {"method": "mean"}}), "list the members"),
]


@pytest.mark.parametrize("copy", COPIES, ids=str)
def test_the_committed_crd_is_current(copy):
    assert (ROOT / copy).read_text() == crd_text(), "run `python -m ensemble_operator.crd`"


def test_plain_kubectl_apply_takes_the_crd(plane):
    plane.kubectl("apply", "-f", ROOT / COPIES[0])
    assert len(json.dumps(crd())) < 256 * 1024


def test_what_the_api_server_refuses_the_offline_check_refuses_too(stage):
    refusals = ""
    for item, advice in BAD:
        with pytest.raises(AssertionError, match=advice) as refusal:
            stage.call("POST", "ens", body=item, dryRun="All")
        refusals += str(refusal.value)
        with pytest.raises(SpecError):
            parse_service(json.loads(json.dumps(item)))
    unused = [m for rules in VALIDATIONS.values() for m in rules.values() if m not in refusals]
    assert [message[:6] for message in unused] == ["a path"]  # which `ensemblectl run` takes


def test_kubectl_apply_refuses_a_bare_path_and_a_misspelt_field(stage):
    with pytest.raises(RefusedError, match="configmap://name/key, pvc://claim/path"):
        stage.apply(one(uri="artifacts/a.pt2"))
    with pytest.raises(RefusedError, match=r'unknown field "spec.models\[0\].gpu"'):
        stage.apply(one(gpu=1))


def test_values_of_mixed_types_come_back_as_written(stage):
    inputs = [
        {"name": "ids", "shape": ["batch", "length", 3, -1], "padValue": 0},
        {"name": "text", "shape": ["batch", "length"], "padValue": ""},
        {"name": "heat", "shape": [], "default": 0.5},
        {"name": "flag", "shape": [], "default": False},
    ]
    outputs = [
        {"name": "listed", "labels": ["cat", "dog"], "activation": "softmax"},
        {"name": "mapped", "labels": {"LABEL_0": "cat"}, "activation": "none"},
    ]
    written = one(
        inputs=inputs,
        outputs=outputs,
        options={"nested": {"list": [1, None]}},
        batching={"maxQueueDelay": "100µs"},
    )
    assert stage.put(written)["spec"] == written["spec"]


def test_models_that_are_all_exposed_need_no_combine(stage):
    written = ensemble("demo", models=[{**model(name), "expose": True} for name in "ab"])
    assert stage.put(written)["spec"] == written["spec"]


def test_a_new_service_is_not_mistaken_for_a_ready_one(stage):
    assert stage.put(pair())["status"] == {"observedGeneration": -1}


def test_kubectl_explains_every_field(plane):
    def undescribed(schema, path):
        inner = schema.get("items", schema)
        for name, field in inner.get("properties", {}).items():
            yield from [] if field.get("description") else [f"{path}.{name}"]
            yield from undescribed(field, f"{path}.{name}")

    assert not list(undescribed(crd()["spec"]["versions"][0]["schema"]["openAPIV3Schema"], ""))
    explained = " ".join(plane.kubectl("explain", "ens.spec.models.batching.maxQueuedRows").split())
    assert "make the queue longer" in explained and "Default: 1000000" in explained
