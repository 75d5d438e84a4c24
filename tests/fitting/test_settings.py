"""`ensemblectl fit` tries settings on real models. Their timings are set here, and all else is real."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import yaml
from click.testing import CliRunner
from onnx import helper, numpy_helper

from ensemble_runtime import load
from ensemble_runtime.models.compiling import compiled
from ensemblectl.evaluation import costs
from ensemblectl.fitting import ensemble, processes, trial, trying, work
from ensemblectl.main import main
from tests.models.networks import BATCH, export, module_of
from tests.serving import python_model, service

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(6000, 64)).astype(np.float32)
WEIGHTS = RANDOM.normal(size=(64, 32)).astype(np.float32)
SEEN, NEW = slice(1000), slice(1000, None)
GROUPS = ["compile", "batch-size", "precision", "colocation", "replicas"]


@pytest.fixture(autouse=True)
def every_setting_halves_the_time(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("rows.npz", x=X[SEEN])
    monkeypatch.setattr(trial, "ROUND_SECONDS", 0)
    monkeypatch.setattr(trial, "_MOST_ROUNDS", 1)
    monkeypatch.setattr(trial, "_FEWEST_ROUNDS", 1)
    real = trial.Caller.trial

    def timed(self, loaded, rows):
        models = loaded.pod.config.models
        count = sum(
            bool(m.compile) + (m.precision == "int8") + bool(m.batching.max_batch_size) for m in models
        )
        found = real(self, loaded, rows[:64])
        shares = [each._replace(share=1 / len(models)) for each in found.models]
        return trial.Trial([1e-4 / 2**count] * 2, 1e-4 / 2**count, shares)

    monkeypatch.setattr(trial.Caller, "trial", timed)


def linear(name, output="embedding", weights=WEIGHTS, **fields):
    tensors = [
        [helper.make_tensor_value_info(tensor, onnx.TensorProto.FLOAT, ["batch", width])]
        for tensor, width in (("x", 64), (output, 32))
    ]
    node = helper.make_node("MatMul", ["x", "w"], [output])
    graph = helper.make_graph([node], name, *tensors, [numpy_helper.from_array(weights, "w")])
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), f"{name}.onnx"
    )
    return {"name": name, "uri": f"{name}.onnx", **fields}


def write(*models, **spec):
    text = yaml.safe_dump(service({"models": list(models), **spec}), sort_keys=False)
    Path("in.yaml").write_text(text.replace("  models:", "  # the models\n  models:"))


def run(group, *options, status=0):
    skipped = [f"--skip={each}" for each in GROUPS if each != group]
    arguments = ["fit", "in.yaml", "rows.npz", "-o", "out.yaml", *skipped, *options]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return " ".join(result.output.split())


def written(field):
    return [model.get(field) for model in yaml.safe_load(Path("out.yaml").read_text())["spec"]["models"]]


def served(file):
    with load(file) as loaded:
        (output,) = loaded.infer("test", {"x": X[NEW]}).values()
    return output


def test_a_lone_embedder_gets_int8_within_its_cosine():
    write(linear("net"))
    assert "too many for the bound" in run("precision", "--min-cosine=0.999999")
    assert not Path("out.yaml").exists()

    text = run("precision", "--report", "report.html")
    assert "0 of 600 held-out rows differ" in text and "cosine below 0.98" in text
    assert "precision: int8 on net" in Path("report.html").read_text()
    assert Path("out.yaml").read_text() == Path("in.yaml").read_text() + "    precision: int8\n"


@pytest.mark.parametrize(
    ("max_error", "is_kept"), [("5%", True), ("0.5%", False), ("0.5", True), ("0.05", False)]
)
def test_a_regression_may_move_by_a_share_of_its_spread_or_by_a_number(max_error, is_kept):
    write(linear("net", "prediction"))
    run("precision", f"--max-error={max_error}")
    assert Path("out.yaml").exists() == is_kept


def test_the_held_out_rows_reject_what_the_search_let_through(monkeypatch):
    monkeypatch.setattr(trying, "differing", lambda *_: np.zeros(1))
    write(linear("net", "scores"))
    text = run("precision")
    assert "Testing the result" in text and "too many for the bound" in text
    assert not Path("out.yaml").exists()


def test_with_too_few_rows_no_lower_precision_is_tried():
    write(linear("net"))
    np.savez("rows.npz", x=X[:995])
    assert "needs 996 distinct rows, and has 995" in run("precision", status=1)


def test_a_lack_of_time_is_not_taken_for_a_lack_of_rows(monkeypatch):
    monkeypatch.setattr(work, "_HELD_OUT_SECONDS", 0)
    monkeypatch.setattr(work, "_HELD_OUT_SHARE_OF_TIME", 0)
    write(linear("net"))
    assert "needs 598 rows, but had time for 64; raise --time-limit" in run("precision")


def test_a_cascade_and_int8_share_one_bound(monkeypatch):
    seconds = {"small": 1e-4, "large": 1e-2}
    monkeypatch.setattr(costs, "_wait_until_idle", lambda: None)
    monkeypatch.setattr(costs.Meter, "costs", lambda self: seconds)
    monkeypatch.setattr(ensemble, "_UNBATCHED_ROWS", 1)
    monkeypatch.setattr(work, "is_quicker", lambda *_: True)
    noisy = (WEIGHTS + np.random.default_rng(1).normal(size=WEIGHTS.shape) / 2).astype(np.float32)
    write(linear("small", "out", noisy), linear("large", "out"), combine={"method": "mean"})
    thresholds = []
    for group in (None, "precision"):
        run(group, "--max-disagreement=0.1")
        steps = yaml.safe_load(Path("out.yaml").read_text())["spec"]["steps"]
        thresholds += [step["when"]["marginBelow"] for step in steps if "when" in step]
    assert written("precision") == ["int8", "int8"]
    assert thresholds[0] < thresholds[1]
    assert 0.02 < np.mean(served("out.yaml").argmax(1) != served("in.yaml").argmax(1)) < 0.1


def test_a_pipeline_gets_a_batch_size_despite_bad_rows():
    tensors = {"inputs": {"x": "FP32 batch 64"}, "outputs": {"x": "FP32 batch 64"}}
    code = "def predict(x):\n    assert (x != 1234).all()\n    return x"
    steps = [{"name": "clean", "model": "clean"}, {"name": "net", "model": "net", "inputs": {"x": "clean"}}]
    write(python_model("clean", code, **tensors), linear("net", batching={"maxBatchSize": 16}), steps=steps)
    np.savez("rows.npz", x=np.vstack([np.full((1, 64), 1234, np.float32), X[:100]]))
    text = run("batch-size")
    assert "The first is row 1" in text and "batch-size of net the manifest sets it" in text
    assert written("batching") == [{"maxBatchSize": 64}, {"maxBatchSize": 16}]


def test_compile_is_written_only_where_it_takes_effect(monkeypatch):
    def exported(name, forward):
        Path(name).mkdir()
        path = export(Path(name), module_of(forward), torch.ones(2, 64), shapes=({0: BATCH},))
        return {"name": name, "uri": str(path)}

    monkeypatch.setattr(compiled, "gain_of", lambda *_: 2)
    models = exported("plain", lambda self, x: x * 2), exported("odd", lambda self, x: x.atan2(x + 1))
    write(*models, combine={"method": "concat"})
    assert "No weights or cascade are fitted" in run("compile")
    assert written("compile") == [True, None]


def test_colocation_is_measured_through_real_processes(monkeypatch):
    monkeypatch.setattr(processes, "ROUND_SECONDS", 0.01)
    real = processes.rounds_of
    rates = {}

    def timed(file, data, *others):
        is_colocated = "colocateWith" in json.dumps(data)
        if is_colocated not in rates:
            rates[is_colocated] = 1 / np.mean(real(file, data, *others))
        return [0.5, 0.5] if is_colocated else [1, 1]

    monkeypatch.setattr(processes, "rounds_of", timed)
    write(linear("net"), auth={"secretName": "keys"})
    assert "colocateWith: router on net 2.00x kept" in run("colocation")
    assert written("colocateWith") == ["router"] and len(rates) == 2 and min(rates.values()) > 0
