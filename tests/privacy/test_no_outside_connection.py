"""Serving local models contacts nobody, and an environment that says otherwise is obeyed."""

import json
import os
import subprocess
import sys
from typing import get_args

import onnx
import pytest
import torch

from ensemble_runtime.models.formats.tabular.files import FORMATS as TABULAR
from ensemble_runtime.spec.model import Format
from tests.models.loading import tensor
from tests.models.networks import BATCH, bert, export, mlp
from tests.privacy.closed_network import run_inside
from tests.serving import python_model, service

NUMBERS, TEXT = [[1.0, 2.0, 3.0, 4.0]], {"text": ["a good film"]}
# 192.0.2.1 is reserved for documentation, as names under .invalid are for never existing.
LEAK = """
import contextlib, socket

def predict(x):
    if x[0, 0] == 4321:  # not in the warm-up
        with contextlib.suppress(OSError):
            socket.create_connection(("192.0.2.1", 443))
        with contextlib.suppress(OSError):
            socket.getaddrinfo("telemetry.invalid", 443)
    return x
"""
TRITON_CONFIG = """
backend: "python"
input { name: "x", data_type: TYPE_FP32, dims: [-1, 4] }
output { name: "y", data_type: TYPE_FP32, dims: [-1, 4] }
"""
TRITON_MODEL = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        arrays = [pb_utils.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", array)]) for array in arrays]
"""


def save_tabular_models(folder):
    import catboost
    import joblib
    import lightgbm
    import mlflow.sklearn
    import xgboost
    from sklearn.linear_model import Ridge

    rows, target = torch.eye(4).numpy(), [0, 1, 2, 3]
    ridge = Ridge().fit(rows, target)
    joblib.dump(ridge, folder / "sklearn")
    xgboost.train({}, xgboost.DMatrix(rows, target), 1).save_model(folder / "xgboost.ubj")
    (folder / "xgboost.ubj").rename(folder / "xgboost")
    lightgbm.train({"verbose": -1}, lightgbm.Dataset(rows, target), 1).save_model(folder / "lightgbm")
    trees = catboost.CatBoostRegressor(1, verbose=0, allow_writing_files=False).fit(rows, target)
    trees.save_model(str(folder / "catboost"))
    mlflow.sklearn.save_model(ridge, folder / "mlflow", pip_requirements=[], serialization_format="pickle")


def saved_models(folder):
    """For each name, the fields of its `models` entry and the inputs of a request."""
    from sentence_transformers import SentenceTransformer

    from ensemble_runtime.models.formats.keras import keras

    graph = '<ir_version: 9, opset_import: ["" : 20]> g (float[N, 4] x) => (float[N, 4] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(graph), folder / "model.onnx")
    export(folder, mlp(), torch.zeros(2, 4), shapes=[{0: BATCH}])
    torch.jit.script(mlp()).save(folder / "model.pt")
    keras.Sequential([keras.Input((4,), name="x"), keras.layers.Dense(3)]).save(folder / "model.keras")
    save_tabular_models(folder)
    (folder / "triton/1").mkdir(parents=True)
    (folder / "triton/config.pbtxt").write_text(TRITON_CONFIG)
    (folder / "triton/1/model.py").write_text(TRITON_MODEL)
    bert(folder / "classifier")
    bert(folder / "encoder", "BertModel")
    embedder = SentenceTransformer(str(folder / "encoder"), local_files_only=True)
    embedder.save(str(folder / "embedder"), create_model_card=False)

    def file(name, **fields):
        return {"uri": f"file://{folder / name}", **fields}

    signature = {"inputs": [tensor("x", "batch", 4)], "outputs": [tensor("y", "batch", 3)]}
    return {
        "onnx": (file("model.onnx"), {"x": NUMBERS}),  # first, since onnxruntime uploads on a timer
        "pt2": (file("model.pt2"), {"input": NUMBERS}),
        "compiled": (file("model.pt2", compile=True), {"input": NUMBERS}),
        "torchscript": (file("model.pt", **signature), {"x": NUMBERS}),
        "keras": (file("model.keras"), {"x": NUMBERS}),
        **{name: (file(name), {"features": NUMBERS}) for name in TABULAR},
        "triton": (file("triton"), {"x": NUMBERS}),
        "huggingface": (file("classifier"), TEXT),
        "sentences": (file("embedder"), TEXT),
        "python": (python_model("python", "def predict(x):\n    return x"), {"x": [[1, 2]]}),
        "leaky": (python_model("leaky", LEAK), {"x": [[4321, 0]]}),
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Where one server has served every model in the closed network, and attempts.json has the result."""
    folder = tmp_path_factory.mktemp("closed")
    models = saved_models(folder)
    spec = {
        "models": [{"name": name, "expose": True, **fields} for name, (fields, _) in models.items()],
        "steps": [{"name": name, "model": name, "inputs": wired(name, models[name][1])} for name in models],
        "outputs": {name: name for name in models},
    }
    (folder / "service.json").write_text(json.dumps(service(spec)))
    (folder / "requests.json").write_text(json.dumps({name: inputs for name, (_, inputs) in models.items()}))
    (folder / "home").mkdir()
    # No switch is inherited. Nor are CI and pytest's variables, which some libraries take as a switch.
    environment = {"HOME": str(folder / "home"), "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    run_inside([sys.executable, "-m", "tests.privacy.watched_server", folder], environment)
    return folder


def wired(step, inputs):
    return {name: f"request.{step}_{name}" for name in inputs}


def test_no_format_attempts_a_connection_or_a_name_lookup(folder):
    attempts = json.loads((folder / "attempts.json").read_text())
    assert attempts.keys() >= {"start", "stop", "compiled", *get_args(Format)}
    assert {phase: found for phase, found in attempts.items() if found and phase != "leaky"} == {}


def test_a_model_that_does_attempt_them_is_noticed(folder):
    attempts = json.loads((folder / "attempts.json").read_text())["leaky"]
    assert "tcp 192.0.2.1 443" in attempts
    assert any(attempt.endswith(" 53") for attempt in attempts)


def test_onnxruntime_stores_no_events_to_send_later(folder):
    assert [path for path in (folder / "home").rglob("*") if "onnxruntime" in str(path).lower()] == []


def printed_by(script, **environment):
    environment["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
    return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()


def test_a_value_in_the_environment_wins():
    script = """import os, ensemble_runtime.models
print(os.environ["USE_HUB_KERNELS"], os.environ["ORT_DISABLE_TELEMETRY"])"""
    assert printed_by(script, USE_HUB_KERNELS="yes") == ["yes", "1"]


def test_the_client_leaves_its_programs_environment_alone():
    script = """import os
before = dict(os.environ)
from ensemble_runtime import AsyncClient, Client
Client("localhost:8000").close()
print(os.environ == before)"""
    assert printed_by(script) == ["True"]
