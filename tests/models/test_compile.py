import logging
import sys
import types

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from torch.nn import functional as F

from ensemble_runtime.errors import ModelError
from ensemble_runtime.models.compiling import compiled
from ensemble_runtime.models.compiling import export as compiled_export
from ensemble_runtime.models.compiling.operations import first_unknown
from ensemble_runtime.tensors import strings
from tests.models.loading import floats, load, run, tensor
from tests.models.networks import BATCH, SMALL, bert, export, mlp, module_of, plain
from tests.serving import python_model

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")  # torch's own

TOKENS = (torch.full((2, 5), 3), torch.ones(2, 5, dtype=torch.int64))  # ids, and their mask


@pytest.fixture(autouse=True)
def answered(monkeypatch, caplog):
    """The passes that onnxruntime has answered. It wins every race, which models this small might not."""
    caplog.set_level(logging.INFO, "ensemble_runtime")
    monkeypatch.setattr(compiled, "gain_of", lambda *_: 2)
    passes, real = [], onnxruntime.InferenceSession.run

    def counted(*args):
        *outputs, trusted = real(*args)
        if trusted:
            passes.append(outputs)
        return [*outputs, trusted]

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", counted)
    return passes


@pytest.fixture
def serving(monkeypatch):
    async def start(net, x="FP32 batch 4", y="FP32 batch 4"):
        monkeypatch.setitem(sys.modules, "under_test", types.SimpleNamespace(predict=net))
        return await load(
            python_model("m", "from under_test import predict", {"x": x}, {"y": y}, compile=True)
        )

    return start


async def test_a_compiled_model_equals_its_module_and_leaves_nans_to_torch(tmp_path, answered):
    runner = await load(export(tmp_path, mlp(), torch.ones(2, 4), shapes=({0: BATCH},)), compile=True)
    answered.clear()
    for x in (floats(1, 4), floats(7, 4), floats(32, 8)[:, ::2], np.float32([[1, np.nan, 0, 0]])):
        np.testing.assert_allclose((await run(runner, input=x))["output"], plain(mlp(), x), atol=1e-5)
    assert len(answered) == 3


async def test_a_nan_that_arises_inside_the_model_does_not_vanish(serving, answered):
    runner = await serving(module_of(lambda self, x: (x + 1e4).sqrt().amax(1)), y="FP32 batch")
    answered.clear()
    assert (await run(runner, x=np.float32([[0, -9999, 0, 0]])))["y"] == [100]
    assert np.isnan((await run(runner, x=np.float32([[0, -20_000, 0, 0]])))["y"]).all()
    assert len(answered) == 1


async def test_an_id_outside_its_table_fails_as_it_does_in_torch(serving, answered):
    net = module_of(lambda self, x: self.table(x + 1).sum(1))
    net.table = torch.nn.Embedding(5, 4)
    runner = await serving(net, x="INT64 batch 2")
    answered.clear()
    np.testing.assert_allclose((await run(runner, x=[[-1, 3]]))["y"], plain(net, [[-1, 3]]), atol=1e-6)
    for wrong in (-2, 4):
        with pytest.raises(ModelError, match="IndexError: index out of range"):
            await run(runner, x=[[0, wrong]])
    assert len(answered) == 1


async def test_shapes_that_take_another_branch_run_uncompiled(serving, answered):
    net = module_of(lambda self, x: x * (2 if x.shape[1] > 10 else 3 if x.shape[1] == 1 else 4))
    runner = await serving(net, x="FP32 batch n", y="FP32 batch n")
    answered.clear()
    for x in (floats(2, 1), floats(2, 5), floats(2, 11), floats(2, 0)):
        np.testing.assert_array_equal((await run(runner, x=x))["y"], plain(net, x))
    assert len(answered) == 1


async def test_only_the_sizes_that_it_wins_run_compiled(serving, answered, monkeypatch):
    monkeypatch.setattr(compiled, "gain_of", lambda _, __, batch: 2 if len(batch["x"]) <= 4 else 1)
    runner = await serving(module_of(lambda self, x: x * 2))
    answered.clear()
    for rows in (4, 5):
        np.testing.assert_array_equal((await run(runner, x=floats(rows, 4)))["y"], floats(rows, 4) * 2)
    assert [len(y) for (y,) in answered] == [4]


def counting(self, x):
    self.calls.add_(1)
    return x * (self.calls < 1e6)


def remembering(self, x):
    self.last = getattr(self, "last", 0) * 0 + x[0, 0] * 0
    return x + self.last


@pytest.mark.parametrize(
    ("forward", "gain", "cause"),
    [
        (lambda self, x: x * 2, 1, "at best 1.00 times as fast"),
        (lambda self, x: x * 2 if x.sum() > 0 else x + x, 2, "data-dependent"),
        (lambda self, x: x * (2 if torch.compiler.is_exporting() else 3), 2, "changes its output 'y'"),
        (lambda self, x: torch.nn.functional.one_hot(x[:, 0].long().abs(), 4).float(), 2, "uses one_hot"),
        (lambda self, x: x // 0.1, 2, "uses floor_divide from float32 to float32"),
        (lambda self, x: torch.atan2(x, x.flip(1)), 2, "uses atan2"),
        (
            lambda self, x: x.long().div(1000, rounding_mode="trunc").float(),
            2,
            "uses div.Tensor_mode from int64",
        ),
        (lambda self, x: (x.long() // (x.long().abs() + 1)).float(), 2, "other than a positive constant"),
        (lambda self, x: x.topk(4).indices.float(), 2, "uses topk"),
        (lambda self, x: torch.nn.functional.logsigmoid(x), 2, "uses log_sigmoid"),
        (counting, 2, "keeps no state"),
        (remembering, 2, "keeps no state"),
    ],
)
async def test_a_model_that_is_unfit_runs_uncompiled_and_the_log_says_why(
    serving, answered, monkeypatch, caplog, forward, gain, cause
):
    monkeypatch.setattr(compiled, "gain_of", lambda *_: gain)
    net = module_of(forward)
    net.register_buffer("calls", torch.zeros(()))
    runner = await serving(net)
    answered.clear()
    np.testing.assert_array_equal((await run(runner, x=floats(2, 4)))["y"], plain(net, floats(2, 4)))
    assert not answered
    assert cause in caplog.text.partition("m runs uncompiled: ")[2]


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda x: x + (3 - x.shape[2]) // 2, "floordiv of a negative size"),
        (lambda x: F.adaptive_avg_pool1d(x, 3), "adaptive_avg_pool1d on a free size"),
        (lambda x: F.max_pool1d(x, 2, ceil_mode=True), "max_pool1d on a free size"),
        (lambda x: torch.linalg.vector_norm(x, 0, 2), "linalg_vector_norm of order 0"),
        (lambda x: x.half() * 2, "mul.Tensor from float16 to float16"),
        (lambda x: F.adaptive_avg_pool1d(x, 1), None),
    ],
)
def test_an_operation_is_allowed_only_in_the_ways_that_agree(forward, cause):
    free = {"x": {2: torch.export.Dim.AUTO}}
    net = module_of(lambda self, x: forward(x))
    program = torch.export.export(net, (torch.ones(2, 2, 9),), dynamic_shapes=free)
    assert first_unknown(compiled_export.flattened(program).graph) == cause


@pytest.mark.parametrize("architecture", ["DistilBert", "Roberta", "ResNet", "ViT"])
def test_common_architectures_use_only_allowed_operations(architecture):
    config, sample = {
        "DistilBert": ({"dim": 16, "n_layers": 1, "n_heads": 2, "vocab_size": 9}, TOKENS),
        "Roberta": ({"vocab_size": 9, **SMALL}, TOKENS),
        "ResNet": ({"embedding_size": 8, "hidden_sizes": [16], "depths": [1]}, (torch.ones(2, 3, 32, 32),)),
        "ViT": ({"image_size": 32, **SMALL}, (torch.ones(2, 3, 32, 32),)),
    }[architecture]
    config = getattr(transformers, f"{architecture}Config")(**config)
    net = module_of(lambda self, *inputs: self.model(*inputs)[0])
    net.model = transformers.AutoModel.from_config(config)
    program = torch.export.export(net.eval(), sample)
    assert first_unknown(compiled_export.flattened(program).graph) is None


@pytest.mark.parametrize("faulty", [False, True])
async def test_optimised_torchscript_serves_only_if_it_equals_the_original(
    tmp_path, monkeypatch, caplog, faulty
):
    torch.jit.script(mlp()).save(tmp_path / "model.pt")
    if faulty:
        other = torch.jit.script(mlp().append(torch.nn.Tanh()))
        monkeypatch.setattr(torch.jit, "optimize_for_inference", lambda _: other)
    tensors = {"inputs": [tensor("x", "batch", 4)], "outputs": [tensor("y", "batch", 3)]}
    runner = await load(tmp_path / "model.pt", compile=True, **tensors)
    x = floats(5, 4)
    np.testing.assert_allclose((await run(runner, x=x))["y"], plain(mlp(), x), atol=1e-5)
    said = "m runs uncompiled: compiling changes its output 'y'" if faulty else "compiled, m gives the same"
    assert said in caplog.text


async def test_onnxruntimes_gpu_build_is_not_trusted_on_a_cpu(serving, monkeypatch, caplog):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CUDAExecutionProvider"])
    await serving(torch.nn.Linear(4, 4))
    assert "m runs uncompiled: on a CPU, onnxruntime-gpu miscompares" in caplog.text


async def test_weights_too_large_for_onnx_are_never_converted(serving, monkeypatch, caplog):
    monkeypatch.setattr(compiled_export, "_MOST_WEIGHT_BYTES", 80)
    monkeypatch.delattr(torch.onnx, "export")
    await serving(torch.nn.Linear(4, 4))
    assert "m runs uncompiled: it has 2 GiB of weights or more" in caplog.text


async def test_without_its_extra_the_log_names_it(serving, monkeypatch, caplog):
    monkeypatch.delitem(sys.modules, compiled.__name__)
    monkeypatch.delitem(sys.modules, compiled_export.__name__)
    monkeypatch.setitem(sys.modules, "onnxscript.optimizer", None)
    await serving(module_of(lambda self, x: x * 2))
    assert "ensemble-serving[compile]" in caplog.text


async def test_a_compiled_keras_model_equals_keras(tmp_path, answered):
    from ensemble_runtime.models.formats.keras import keras

    layers = [keras.layers.Normalization(mean=1.0, variance=2.0), keras.layers.Dense(2, "sigmoid", name="y")]
    model = keras.Sequential([keras.Input((4,), name="x"), *layers])
    model.save(tmp_path / "model.keras")
    runner = await load(tmp_path / "model.keras", compile=True)
    answered.clear()
    (found,) = (await run(runner, x=floats(3, 4))).values()
    np.testing.assert_allclose(found, model.predict(floats(3, 4), verbose=0), atol=1e-6)
    assert answered


async def test_a_compiled_classifier_equals_plain_transformers(tmp_path, answered):
    model, tokenizer = bert(tmp_path)
    runner, texts = await load(tmp_path, compile=True), ["bad", "a good film indeed " * 3, "good good"]
    answered.clear()
    with torch.inference_mode():
        expected = [model(**tokenizer(text, return_tensors="pt")).logits[0].softmax(-1) for text in texts]
    np.testing.assert_allclose((await run(runner, text=strings(texts, [3])))["probs"], expected, atol=1e-5)
    assert answered
