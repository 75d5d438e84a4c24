"""`ensemblectl init MODEL...` and `run MODEL...`."""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile

import joblib
import numpy as np
import pytest
import yaml
from click.testing import CliRunner
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeRegressor

from ensemble_runtime import Client, load
from ensemblectl.local.models import is_manifest
from ensemblectl.main import main
from tests.serving import python_model, serve, service

KEY = "a-key-that-is-long-enough"
TENSORS = ["--input", "x:FP32:batch,2", "--output", "y:fp32:[batch, 2]"]


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: CliRunner().invoke(main, words, catch_exceptions=False)


@pytest.mark.parametrize(
    ("arguments", "service", "models"),
    [
        (["Forêt final: #2 (v1.5).joblib"], "foret-final-2-v1-5", ["foret-final-2-v1-5"]),
        (["2024.pkl.gz"], "model-2024", ["2024"]),
        (["模型.onnx", "router.pt2", "no.txt"], "ensemble", ["model", "router-2", "no"]),
        (["a/net.onnx", "b/net.onnx", "c/1/model.onnx"], "ensemble", ["a-net", "b-net", "c"]),
        (["net.onnx", "net.pt2"], "ensemble", ["net", "net-2"]),
        (["x" * 39 + "_" * 60 + "y.cbm"], "x" * 39, ["x" * 39]),
        (["hf://timm/resnet18.a1_in1k@main"], "resnet18-a1-in1k", ["resnet18-a1-in1k"]),
        (
            ["hf://org/MiniLM/onnx/model.onnx", "https://example.com/b%20c.onnx?s=1"],
            "ensemble",
            ["minilm", "b-c"],
        ),
    ],
)
def test_init_makes_valid_names(command, tmp_path, arguments, service, models):
    for file in [tmp_path / argument for argument in arguments if "://" not in argument]:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    written = command("init", *arguments).stdout
    manifest = yaml.safe_load(written)
    assert (manifest["metadata"]["name"], [m["name"] for m in manifest["spec"]["models"]]) == (
        service,
        models,
    )
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/service.yaml").write_text(written, "utf-8")
    for where in ([], ["--cluster"]):
        assert command("check", "elsewhere/service.yaml", *where).stdout.endswith(f"{service} is valid\n")


def test_functions_are_named_and_described_on_the_command_line(command, tmp_path):
    (tmp_path / "scale.py").write_text("def twice(x): return 2 * x\ndef thrice(x): return 3 * x")
    written = command("init", "scale.py:twice", "scale.py:thrice", *TENSORS, "--name", "scale").stdout
    (tmp_path / "service.yaml").write_text(written)
    with load("service.yaml") as loaded:
        assert loaded.predict({"x": [2, 4]}, model="scale") == {"y": [5, 10]}


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["scale.py:twice"], "is Python, so describe its tensors, as in --input"),
        (["scale.py", "--input", "x:float:1", "--output", "y:FP32:1"], "--input: expected 'BOOL'"),
        (["scal.py"], "scal.py does not exist; did you mean 'scale.py'"),
        (["microsoft/resnet-50"], "write hf://microsoft/resnet-50"),
        (["ftp://host/m.onnx"], "ftp://host/m.onnx: unknown scheme 'ftp'"),
        (["hf://a/b", "service.yaml"], "service.yaml is a manifest"),
        (["hf://a/b", "--name", "My Model"], "--name: 'My Model' is not a valid name"),
    ],
)
def test_a_mistake_is_told_in_terms_of_the_arguments(command, tmp_path, words, told):
    (tmp_path / "scale.py").touch()
    result = command("init", *words)
    assert (result.exit_code > 0, result.stdout) == (True, "")
    assert told in result.stderr


def test_a_json_file_is_a_manifest_or_a_model_by_its_text(tmp_path):
    (tmp_path / "a.json").write_text('{"kind": "EnsembleService"}', "utf-16")
    (tmp_path / "b.json").write_text('{"learner": {}}')
    assert [is_manifest(str(tmp_path / name)) for name in ("a.json", "b.json")] == [True, False]


def test_run_averages_files_and_suggests_a_curl_command_that_works(tmp_path):
    rows, wanted = np.random.default_rng(0).random((20, 3)), np.arange(20)
    models = [LinearRegression().fit(rows, wanted), DecisionTreeRegressor(max_depth=2).fit(rows, wanted)]
    files = [tmp_path / "it's linear.joblib", tmp_path / "tree.pkl"]
    for model, file in zip(models, files, strict=True):
        joblib.dump(model, file)
    with serve(files[0], arguments=[files[1]]) as served, Client(served.url) as client:
        (name,) = [tensor["name"] for tensor in client.metadata("ensemble")["inputs"]]
        (got,) = client.infer("ensemble", {name: rows}).values()
        curl = shlex.split(re.search("Try: (curl .*)", served.log)[1])
        answer = subprocess.run([*curl, "--noproxy", "*"], capture_output=True, check=True).stdout
    np.testing.assert_allclose(got, np.mean([model.predict(rows) for model in models], 0))
    (suggested,) = yaml.safe_load(answer).values()
    assert suggested == pytest.approx(np.mean([model.predict(np.ones((1, 3))) for model in models]))


def test_the_suggested_curl_command_sends_a_file_and_the_key(tmp_path):
    code = "def predict(image, scale):\n    return scale * [len(each) for each in image]"
    model = python_model("m", code, {"image": "BYTES batch", "scale": "FP64 batch"}, {"size": "FP64 batch"})
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}, "stringData": {"a": KEY}}
    (tmp_path / "photo.jpg").write_bytes(bytes(range(256)))
    with serve([service({"models": [model], "auth": {"secretName": "keys"}}), secret]) as served:
        curl = re.search("Try: (curl .*)", served.log)[1]
        environment = os.environ | {"ENSEMBLE_KEY": KEY, "no_proxy": "*"}
        answer = subprocess.check_output(curl, shell=True, cwd=tmp_path, env=environment)
    assert yaml.safe_load(answer) == {"size": 256}


@pytest.fixture
def two_lines(tmp_path, monkeypatch):
    """Models of 2x and 4x, and rows whose label is their mean. Gives the folder of temporary files."""
    for slope in (2, 4):
        joblib.dump(LinearRegression().fit([[0], [1]], [0, slope]), tmp_path / f"times{slope}.joblib")
    (tmp_path / "rows.csv").write_text("features,y\n" + "".join(f"{x},{3 * x}\n" for x in range(50)))
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    return tmp_path / "temporary"


def test_score_takes_models_in_place_of_a_manifest(command, tmp_path, two_lines):
    assert command("score", "times2.joblib", "times4.joblib", "rows.csv", "-o", "out.jsonl").exit_code == 0
    answers = [json.loads(line)["prediction"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert answers == pytest.approx([3 * x for x in range(50)])
    assert list(two_lines.iterdir()) == []


def test_evaluate_compares_two_models_under_the_names_that_were_typed(command, two_lines):
    result = command("evaluate", "times2.joblib", "rows.csv", "--label", "y", "--against", "times4.joblib")
    assert result.exit_code == 0
    assert "times2.joblib" in result.stdout and "service.yaml" not in result.stdout


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["fit", "times2.joblib", "times4.joblib", "rows.csv", "-o", "times4.joblib"], "overwrite a model"),
        (["bench", "scale.py:double", "rows.csv"], "needs a manifest"),
    ],
)
def test_a_data_command_refuses_what_models_alone_cannot_do(command, two_lines, words, told):
    result = command(*words)
    assert result.exit_code == 2
    assert told in result.stderr


def test_a_failed_load_suggests_a_manifest_unless_the_fix_is_to_install_something(tmp_path):
    (tmp_path / "net.onnx").write_bytes(b"not a model")

    def failure(prelude):
        script = f"import sys; {prelude}; from ensemblectl.main import main; main()"
        words = [sys.executable, "-c", script, "run", "--port", "0", "net.onnx"]
        return subprocess.run(words, cwd=tmp_path, capture_output=True, text=True).stderr

    assert "ensemblectl init" in failure("pass")
    assert "pip install" in failure("sys.modules['onnxruntime'] = None").splitlines()[-1]
