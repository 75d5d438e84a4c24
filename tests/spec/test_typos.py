"""Slips that are valid YAML are refused with their line and the fix, and their look-alikes are not."""

import pytest
import yaml

from ensemble_runtime.spec.manifest import read_manifest
from ensemble_runtime.spec.parse import parse_service
from ensemble_runtime.spec.problems import SpecError

HEAD = """\
apiVersion: ensembleserving.io/v1alpha1
kind: EnsembleService
metadata: {name: demo}
spec:
  steps:
    - {name: a, model: a}
    - {name: b, model: a, when: {tensor: a, maxBelow: 0.9}}
    - {name: c, combine: {method: fallback, of: [b, a]}}
    - {name: d, combine: {method: mean, of: [a, c], weights: {a: 3, c: 1}}}
  outputs: {p: d}
  auth: {secretName: keys}
  models:
    - name: a
      uri: s3://bucket/a.pt2
"""


def with_field(text):
    """The model gets these lines, from line 15 on."""
    return HEAD + "".join(f"      {line}\n" for line in text.split("\n"))


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "m.yaml").write_text(text)
        return read_manifest(tmp_path / "m.yaml").services[0]

    return read


@pytest.mark.parametrize(
    ("meant", "typed", "line", "told"),
    [
        ("0.9", "0,9", 7, "spec.steps[1].when: the comma in 0,9 ends the value at 0; write 0.9"),
        ("{a: 3, c: 1}", "{a:3, c:1}", 9, "write `c: 1`"),
        ("{a: 3, c: 1}", "{a: 0,5, c: 1,5}", 9, "write 1.5"),
        ("{a: 3, c: 1}", "{a: 3, c: 1, a: 2}", 9, "'a' is given twice"),
        ("{p: d}", "{p:d}", 10, "write `p: d`"),
        ("{p: d}", "{p: }", 10, "spec.outputs.p: this key has no value"),
        ("{secretName: keys}", "{secretName:keys}", 11, "write `secretName: keys`"),
        ("{name: demo}", "{name: demo, namespace:prod}", 3, "write `namespace: prod`"),
        ("{name: a, model: a}", "{name: a, model: a, nonsense}", 6, "a key with no value"),
        ("{name: a, model: a}", "{name: a, model: a, timeout: 1,5s}", 6, "write 1.5s"),
        ("{name: a, model: a}", "{name: a, model: a, inputs: {x:request.x}}", 6, "write `x: request.x`"),
        ("- {name: a, model: a}", "- name:a", 6, "write `name: a`"),
        ("a.pt2", "a.pt2\n        replicas:3", 14, "write `replicas: 3`"),
        ("spec:", "data: {a:b}\nkind: ConfigMap\nspec:", 4, "write `a: b`"),
    ],
)
def test_a_slip_in_the_graph_is_refused(read, meant, typed, line, told):
    with pytest.raises(SpecError) as refusal:
        read(HEAD.replace(meant, typed))
    assert any(f"m.yaml:{line}: " in str(p) and told in str(p) for p in refusal.value.problems)


@pytest.mark.parametrize(
    ("typed", "told"),
    [
        ("batching: {maxBatchSize:1}", "write `maxBatchSize: 1`"),
        ("batching: {maxBatchSize=1}", "write `maxBatchSize: 1`"),
        ("batching: {maxQueuedRows: 10,000}", "write 10000"),
        ("batching: {preferredBatchSizes: [1,024]}", "write 1024"),
        ("batching: {'maxBatchSize:1': null}", "write `maxBatchSize: 1`"),  # after a YAML formatter
        ("options: {threshold: 0, '9': null}", "write 0.9 for 0,9"),
        ("replcas:", "did you mean 'replicas'"),
        ("autoscaling:\n  maxReplicas:3", "write `maxReplicas: 3`"),
        ("autoscaling:\n  maxReplicas: 3\n  targetUtilization: 0,5", "write 0.5"),
        ("replicas:3\ngpus: 1", "a colon and a space"),
        ("options: {threshold: 0,9}", "write 0.9"),
        ("options: {threshold:0.9}", "write `threshold: 0.9`"),
        ("options: {prompt: hello, world}", "quote a value that has a comma"),
        ("options: {limit: .inf}", "JSON has no inf"),
        ("options: {low: 1 high:2}", "write `high: 2`"),
        ("options: {low:1 high: 2}", "write `low: 1`"),
        ("options: {n: 3}", "quote the name"),
        ("options:\n  threshold: 0,9", "write 0.9"),
        ("options:\n  limits:\n    low:1\n    high:2", "write `high: 2`"),
        ("options: {mean: [0,485, 0,456]}", "write 0.456"),
        ("options: {rate: [0,05]}", "write 0.05"),
        ("options: {a: &a {p: 1}, b: {p: 2, <<: *a}}", "put `<<` first"),
        ("inputs:\n  - name: heat\n    shape: []\n    default: 0,5", "write 0.5"),
        ("resources: {limits: {memory:4Gi}}", "write `memory: 4Gi`"),
        ("resources: {limits: {memory: 1,5Gi}}", "write 1.5Gi"),
        ("resources:\n  limits:\n    cpu: 0,5", "write 0.5"),
        ("env: [{name: A, value:b}]", "write `value: b`"),
        ("env: [{name: CUDA_VISIBLE_DEVICES, value: 0,1}]", "quote it if it is text"),
        ("env: [{name: A, vaule: b}]", "did you mean 'value'"),
        ("env: [{name: VERSION, value: 1.10}]", "quote it"),
        ("env: [A=b]", "expected a mapping"),
        ("nodeSelector: {example.com/pool:gpu}", "write `example.com/pool: gpu`"),
        ("nodeSelector:\n  pool:", "give it one"),
        ("podTemplate: {spec: {priorityClassName:high}}", "write `priorityClassName: high`"),
        ("image: {{ .Values.image }}", "render the template first"),
    ],
)
def test_a_slip_in_a_model_is_refused(read, typed, told):
    with pytest.raises(SpecError, match=r"m\.yaml:1[5-8]: ") as refusal:
        read(with_field(typed))
    assert told in str(refusal.value)


@pytest.mark.parametrize(
    "typed",
    [
        "image: registry:5000/name:tag",
        "replicas:",
        "batching: {maxBatchSize: }",
        "inputs: [{name: x, shape: [batch, 3,224,224]}, {name: z, shape: [batch, 3,4]}]",
        "outputs: [{name: p, labels: [a:b, '0,5']}]",
        "options: {size: [64,64], hosts: [db:5432], none: null, text: '0,9', url: http://a:1/b}",
        "options: {size: [3, 224,224], anchors: [10,13, 16,30, 33,23]}",
        'options: {"json":1, names: {"0": null, "1": cat}}',
        "options:\n  prompt: a long text,\n    folded in two",
        "options:\n  a: {b: &b {<<: {p: 1}, p: 2}}\n  c: {<<: *b, p: 3}",
        "env:\n  - name: CUDA_VISIBLE_DEVICES\n    value: 0,1",
        "podTemplate: {spec: {securityContext: null, shareProcessNamespace: }}",
    ],
)
def test_what_only_looks_like_a_slip_is_read_as_written(read, typed):
    assert read(with_field(typed)) == parse_service(yaml.safe_load(with_field(typed)))


def test_a_stored_object_with_a_slip_still_opens():
    stored = yaml.safe_load(with_field("options: {t:1}\nresources: {limits: {memory:4Gi}}"))
    model = parse_service(stored).spec.models[0]
    assert (model.options, model.resources) == ({"t:1": None}, {"limits": {}})


def test_two_services_of_one_name_are_refused(read):
    with pytest.raises(SpecError, match=r"m\.yaml:18: metadata\.name: an earlier service here has this name"):
        read(f"{HEAD}---\n{HEAD}")
