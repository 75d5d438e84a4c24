"""A file as people really save it reads like a clean one, or is refused with the reason."""

import json

import pytest
import yaml

from ensemble_runtime.spec.manifest import MAX_BYTES, read_manifest
from ensemble_runtime.spec.problems import SpecError

CLEAN = """\
apiVersion: ensembleserving.io/v1alpha1
kind: EnsembleService
metadata:
  name: photos
spec:
  models:
    - name: resnet
      uri: hf://microsoft/resnet-50
      batching: {maxBatchSize: 8}
    - name: vit
      uri: hf://google/vit-base-patch16-224
      batching: {maxBatchSize: 8}
  combine:
    method: mean
    weights: {resnet: 0.001, vit: 1}
"""
DATA = yaml.safe_load(CLEAN)
STORED = {
    **DATA,
    "metadata": {"name": "photos", "uid": "1", "generation": 2, "annotations": {"a": "b"}},
    "status": {"observedGeneration": 2},
}
OTHER = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: notes}\ndata: {a: b}\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "m.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_manifest(tmp_path / "m.yaml")

    return read


SAVED = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16 from PowerShell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "comments": "# caf\u00e9\n" + CLEAN.replace("mean", "mean  # of both"),
    "anchors": CLEAN.replace("batching: {", "batching: &b {", 1).replace(
        "batching: {maxBatchSize: 8}", "batching: *b"
    ),
    "merge keys": CLEAN.replace("- name: resnet", "- &m\n      name: resnet").replace(
        "- name: vit", "- <<: *m\n      name: vit"
    ),
    "other documents": f"---\n{OTHER}---\n---\n{CLEAN}...\n",
    "kubectl get": yaml.safe_dump(STORED),
    "kubectl get of many": yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [STORED]}),
    "json": json.dumps(DATA),
    "json with tabs": json.dumps(DATA, indent="\t"),
    "an exponent": CLEAN.replace("0.001", "1e-3"),
    "an empty field": CLEAN + "  steps:\n",
}


@pytest.mark.parametrize("how", SAVED)
def test_an_ordinary_file_reads_like_a_clean_one(read, how):
    assert read(SAVED[how]).services == read(CLEAN).services


def laughs(levels):
    lines = [f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 10)}]" for n in range(1, levels)]
    return "\n".join(["l0: &l0 [a]", *lines])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            CLEAN.replace("combine", "combin"),
            r"m.yaml:13: spec.combin: unknown field; did you mean 'combine'\?",
        ),
        (CLEAN.replace("maxBatchSize", "max_batch_size", 1), r"m.yaml:9: .*did you mean 'maxBatchSize'"),
        (CLEAN.replace("name: vit", "name: no"), r"m.yaml:10: spec.models\[1\].name: .*boolean; quote it"),
        (CLEAN + "  outputs: {y: combine}\n", "m.yaml:16: .*boolean; quote the name"),
        (CLEAN + "  combine: {method: vote}\n", "m.yaml:16: the key 'combine' is given twice"),
        (CLEAN.replace("  name: photos", "\tname: photos"), "m.yaml:4: .*spaces, not tabs"),
        (CLEAN.replace("v1alpha1", "v1"), "m.yaml:1: apiVersion: expected 'ensembleserving.io/v1alpha1'"),
        (
            CLEAN.replace("kind: EnsembleService", "kind: Ensemble"),
            "m.yaml:2: kind: expected 'EnsembleService'",
        ),
        (("# caf\u00e9\n" + CLEAN).encode("latin-1"), "save the file as UTF-8"),
        (f"```yaml\n{CLEAN}```\n", "m.yaml:1: this is the fence of a Markdown code block"),
        (OTHER, "no document here has `kind: EnsembleService`"),
        ("", "no document here"),
        ("just words", "expected a Kubernetes object"),
        ("a: !!python/object:os.system x", "could not determine a constructor"),
        ("a: &a [*a]", "inside its own anchor"),
        pytest.param(laughs(30), "with aliases expanded", id="aliases"),
        pytest.param("- " * 100_000, "deeper than 100", id="depth"),
        pytest.param("#" * (MAX_BYTES + 1), "larger than the limit of 4 MiB", id="size"),
    ],
)
def test_a_wrong_file_is_refused_with_its_line_and_the_cause(read, content, message):
    with pytest.raises(SpecError, match=message):
        read(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SpecError, match=r"nowhere\.yaml: No such file"):
        read_manifest(tmp_path / "nowhere.yaml")
