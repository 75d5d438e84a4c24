"""`check` finds the models that could never load."""

import json

import pytest
from click.testing import CliRunner

from ensemblectl.main import main
from tests.serving import python_model, service

CODE = "def predict(x): return x"
STORED = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "code"}, "data": {"m.py": CODE}}


@pytest.fixture
def check(tmp_path):
    (tmp_path / "code").mkdir()
    for name in ("net.onnx", "code/model.py", "code/utils.py"):
        (tmp_path / name).touch()

    def check(model, *options):
        (file := tmp_path / "m.yaml").write_text(
            f"{json.dumps(service({'models': [model]}))}\n---\n{json.dumps(STORED)}"
        )
        return CliRunner().invoke(main, ["check", *options, str(file)], catch_exceptions=False)

    return check


@pytest.mark.parametrize(
    ("model", "told"),
    [
        ({"name": "a", "uri": "nett.onnx"}, "did you mean 'net.onnx'"),
        ({"name": "a", "uri": "cod/deep/a.onnx"}, "did you mean 'code'"),
        ({"name": "a", "uri": "~nobody-at-all/a.onnx"}, "cannot read it"),
        (python_model("a", None, uri="code", entrypoint="modle.py:f"), "did you mean 'model.py'"),
        (python_model("a", None, uri="code", entrypoint="f"), "has 2 Python files"),
        (python_model("a", CODE, entrypoint="model.py:predict"), "there is no `uri`"),
        (python_model("a", None, uri="configmap://code/n.py"), "has no key 'n.py'"),
        (python_model("a", None, uri="configmap://code", entrypoint="n.py:f"), "has no 'n.py'"),
    ],
)
def test_a_missing_file_is_reported(check, model, told):
    result = check(model)
    assert result.exit_code == 1 and "m.yaml:1: spec.models[0]." in result.stderr and told in result.stderr


@pytest.mark.parametrize(
    "model",
    [
        {"name": "a", "uri": "net.onnx"},
        {"name": "a", "uri": "pvc://claim/a.onnx"},
        python_model("a", None, uri="code", entrypoint="model.py:f"),
        python_model("a", CODE, uri="code"),
        python_model("a", None, uri="configmap://code/m.py"),
        python_model("a", None, uri="configmap://in-the-cluster/m.py"),
    ],
)
def test_a_file_that_is_there_or_may_be_is_accepted(check, model):
    assert check(model).exit_code == 0


def test_a_file_uri_is_on_this_machine_unless_the_check_is_for_a_cluster(check, tmp_path):
    assert check({"name": "a", "uri": f"file://{tmp_path}/net.onnx"}).exit_code == 0
    absent = {"name": "a", "uri": f"file://{tmp_path}/other.onnx"}
    assert "check with --cluster" in check(absent).stderr
    assert check(absent, "--cluster").exit_code == 0
