import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ensemble_runtime.spec.fields import seconds
from ensemble_runtime.spec.parse import parse_service
from ensemble_runtime.spec.placement import config_of, pods_of
from ensemble_runtime.spec.problems import SpecError
from tests.serving import python_model, service

CODE = "def predict(x): return x"


def one(**fields):
    return service({"models": [{"name": "a", "uri": "s3://bucket/a.pt2", **fields}]})


def tensor(**fields):
    return one(inputs=[{"name": "x", **fields}])


@pytest.mark.parametrize(
    ("text", "expected"),
    [("100us", 1e-4), ("100\u00b5s", 1e-4), ("1.5s", 1.5), ("1m30s", 90), (".5ms", 5e-4)],
)
def test_durations_are_read_as_go_reads_them(text, expected):
    assert seconds(text) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (service({}), "spec.models: list at least one model"),
        (service({"models": [{"name": "a"}]}), r"models\[0\]: a model needs `uri` or `code`"),
        (
            service(one()["spec"], name="Photos"),
            "metadata.name: 'Photos' is not a valid name; use lower-case",
        ),
        (one(name="my_model"), "name: 'my_model' is not a valid name"),
        (one(name="router"), "'router' is reserved"),
        (one(name="test", expose=True), "expose: /v2/models/test is taken"),
        (one(uri="gcs://bucket/a"), "uri: unknown scheme 'gcs'; did you mean 'gs'"),
        (one(uri="file://models/a.pt2"), "uri: write it as file:///absolute/path"),
        (one(precision="int8", gpus=1), "precision: int8 is for the CPU; use fp16, or set `device: cpu`"),
        (one(precision="int8", format="xgboost"), "precision: the xgboost format cannot run in int8"),
        (one(gpus="1"), "gpus: expected a valid integer, but this is '1'"),
        (one(format="pytorch"), "format: expected 'pt2', 'torchscript'"),
        (service({"progressDeadline": 600}), "progressDeadline: a duration needs a unit"),
        (service({"service": {"annotations": {"internal": False}}}), 'quote it, as in "false"'),
        (one(autoscaling={"maxReplicas": 1, "scaleToZeroAfter": 900}), "After: a duration needs a unit"),
        (one(batching={"maxQueueDelay": 5}), "maxQueueDelay: a duration needs a unit"),
        (one(batching={"maxQueueDelay": "5"}), "maxQueueDelay: '5' is not a duration"),
        (one(batching={"maxBatchSize": 0}), "maxBatchSize: expected greater than or equal to 1"),
        (one(batching={"preferredBatchSizes": [64]}), "no size may exceed maxBatchSize"),
        (one(replicas=2, autoscaling={"maxReplicas": 3}), "`replicas` or `autoscaling`, not both"),
        (one(autoscaling={"minReplicas": 4, "maxReplicas": 3}), "must not exceed maxReplicas"),
        (one(colocateWith="ruter"), "colocateWith: .*did you mean 'router'"),
        (one(colocateWith="router", workers=2), "workers: .* a router has `replicas` instead"),
        (one(colocateWith="router", gpus=1), "gpus: a colocated model has no pod .* set this on spec.router"),
        (one(requirements=["--index-url=x"]), r"requirements\[0\]: .* is not a pip requirement"),
        (one(code="def predict(x:"), "code: not valid Python"),
        (one(code=CODE), "a Python model must list its `inputs`"),
        (tensor(datatype="float32"), "datatype: expected 'BOOL'"),
        (tensor(shape=["batch", "batch"]), "one axis only"),
        (tensor(shape=["batch", -2]), r"shape\[1\]: -2 is not a size"),
        (tensor(shape=["batch", 1.5]), r"shape\[1\]: 1.5 is not a whole size"),
        (tensor(shape=["batch", -1], padValue=0), "name the size to pad"),
        (tensor(datatype="INT8", shape=[], default=300), "default: 300 is not a value of INT8"),
        (
            tensor(datatype="INT64", shape=["batch", "n"], padValue=0.5),
            "padValue: 0.5 is not a value of INT64",
        ),
        (tensor(shape=["batch", 3], labels=["a", "b"]), "2 labels, but the last axis has 3"),
        (service({"models": [python_model("a", CODE, outputs={"y": "FP32 2"})]}), "`batch` must stand in"),
        (
            service({"models": [python_model("a", CODE)] * 2, "combine": {"method": "mean"}}),
            "'a' is used twice",
        ),
    ],
)
def test_a_wrong_field_is_named_with_its_fix(data, message):
    with pytest.raises(SpecError, match=message):
        parse_service(data)


FULL = service(
    {
        "models": [
            python_model("a", CODE, replicas=2, batching={"maxQueueDelay": "1ms"}, env=[{"name": "A"}]),
            python_model("b", CODE, colocateWith="a"),
            python_model("c", CODE, colocateWith="router"),
        ],
        "steps": [
            {"name": "a", "model": "a", "inputs": {"x": "request.x"}},
            {"name": "b", "model": "b", "when": {"tensor": "a", "maxBelow": 0.5}},
            {"name": "c", "model": "c", "timeout": "1s"},
            {"name": "either", "combine": {"method": "fallback", "of": ["b", "a"]}},
            {
                "name": "both",
                "combine": {"method": "mean", "of": ["either", "c"], "weights": {"either": 1, "c": 2}},
            },
        ],
        "outputs": {"out": "both"},
    }
)


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


leaves = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "a", "b.y", "request", "."])
)
values = st.recursive(
    leaves, lambda inner: st.lists(inner) | st.dictionaries(st.text("abn", max_size=2), inner), max_leaves=3
)


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(list(places(FULL))[1:]), values)
def test_any_value_anywhere_gives_pods_or_a_problem_and_never_a_traceback(path, value):
    data = parent = copy.deepcopy(FULL)
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    try:
        parsed = parse_service(data)
    except SpecError as error:
        assert all(problem.location and problem.message for problem in error.problems)
    else:
        assert config_of(parsed, pods_of(parsed)[-1], lambda _: []).name == "router"


def test_colocated_models_share_their_hosts_pod():
    pods = pods_of(parse_service(FULL))
    assert {pod.name: [model.name for model in pod.models] for pod in pods} == {
        "a": ["a", "b"],
        "router": ["c"],
    }
