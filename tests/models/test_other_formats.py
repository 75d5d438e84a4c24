import sys

import numpy as np
import pytest
import safetensors.torch
import torch

from ensemble_runtime.errors import InvalidError, LoadError
from ensemble_runtime.tensors import strings
from tests.models.loading import described, floats, load, run, tensor
from tests.models.networks import BATCH, export, mlp, module_of, plain
from tests.models.onnx_files import saved

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

X = floats(5, 4)
MLP = {"inputs": [tensor("x", "batch", 4)], "outputs": [tensor("y", "batch", 3)]}
MODULE = """
import torch
class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3), torch.nn.Dropout())
"""


@pytest.mark.parametrize("compiled", [False, True])
async def test_torchscript_equals_its_module(tmp_path, compiled):
    torch.jit.script(mlp()).save(tmp_path / "model.pt")
    runner = await load(tmp_path / "model.pt", compile=compiled, **MLP)
    np.testing.assert_allclose((await run(runner, x=X))["y"], plain(mlp(), X), atol=1e-6)


async def test_torchscript_says_that_it_takes_a_dict(tmp_path):
    class Net(torch.nn.Module):
        def forward(self, row: dict[str, torch.Tensor]):
            return {"y": row["a"] - row["b"]}

    torch.jit.script(Net()).save(tmp_path / "download")  # nothing but its contents shows the format
    inputs = [tensor("a", "batch", 4), tensor("b", "batch", 4)]
    runner = await load(tmp_path / "download", inputs=inputs, outputs=[tensor("y", "batch", 4)])
    np.testing.assert_array_equal((await run(runner, b=X, a=2 * X))["y"], X)
    with pytest.raises(LoadError, match="does not describe its inputs; list them all"):
        await load(tmp_path / "download")


@pytest.mark.parametrize(
    ("name", "save"), [("w.pt", torch.save), ("w.safetensors", safetensors.torch.save_file)]
)
async def test_a_module_gets_its_weights_and_runs_in_eval_mode(tmp_path, name, save):
    save(mlp().state_dict(), tmp_path / name)
    runner = await load(tmp_path / name, code=MODULE, entrypoint="Net", **MLP)
    np.testing.assert_array_equal((await run(runner, x=X))["y"], plain(mlp(), X))


async def test_weights_of_another_module_are_refused(tmp_path):
    torch.save(torch.nn.Linear(4, 3).state_dict(), tmp_path / "w.pt")
    with pytest.raises(LoadError, match=r"(?s)model 'm': .*Missing key"):
        await load(tmp_path / "w.pt", code=MODULE, entrypoint="Net", **MLP)


@pytest.mark.parametrize(("rows", "most"), [("N", 32), ("?", 32), (8, 8)])
async def test_onnx_gives_its_signature_and_its_batch_limit(tmp_path, rows, most):
    graph = f"g (float[{rows}, 4] a, float[{rows}, 4] b) => (float[{rows}, 4] c) {{ c = Sub(a, b) }}"
    runner = await load(saved(tmp_path, graph))
    assert described(runner.signature.inputs) == {"a": "FP32 [batch, 4]", "b": "FP32 [batch, 4]"}
    assert min(runner.max_rows, 32) == most  # with no limit, it is measured
    np.testing.assert_array_equal((await run(runner, b=X, a=2 * X))["c"], X)


async def test_onnx_takes_and_gives_strings(tmp_path):
    runner = await load(saved(tmp_path, "g (string[N] a) => (string[N] b) { b = StringConcat(a, a) }"))
    assert (await run(runner, a=strings(["é", "z"], [2])))["b"].tolist() == ["éé".encode(), b"zz"]
    with pytest.raises(InvalidError, match="input 'a' is not UTF-8"):
        await run(runner, a=strings([b"\xff"], [1]))


@pytest.fixture
def keras():
    from ensemble_runtime.models.formats.keras import keras

    return keras


@pytest.mark.parametrize("structure", [list, dict])
async def test_keras_takes_several_inputs_as_it_was_built_to(tmp_path, keras, structure):
    def arranged(tokens, mask):
        return [tokens, mask] if structure is list else {"tokens": tokens, "mask": mask}

    tokens, mask = keras.Input((None,), dtype="int32", name="tokens"), keras.Input((None,), name="mask")
    pooled = keras.layers.Dot(1, name="pooled")([keras.layers.Embedding(9, 4)(tokens), mask])
    scores = keras.layers.Dense(2, name="scores")(keras.layers.Dropout(0.5)(pooled))
    model = keras.Model(
        arranged(tokens, mask),
        [scores, pooled] if structure is list else {"scores": scores, "pooled": pooled},
    )
    model.save(tmp_path / "model.keras")
    runner = await load(tmp_path / "model.keras")
    assert described(runner.signature.inputs) == {"tokens": "INT32 [batch, -1]", "mask": "FP32 [batch, -1]"}
    ids, ones = np.int32([[3, 8, 1], [2, 2, 0]]), np.float32([[1, 1, 1], [1, 1, 0]])
    answer, expected = await run(runner, mask=ones, tokens=ids), model.predict(arranged(ids, ones), verbose=0)
    expected = expected if structure is dict else dict(zip(["scores", "pooled"], expected, strict=True))
    for name in ("scores", "pooled"):
        np.testing.assert_allclose(answer[name], expected[name], atol=1e-6)


async def test_a_sequential_keras_model_equals_predict(tmp_path, keras):
    model = keras.Sequential([keras.Input((4,), name="x"), keras.layers.Dense(3, name="y")])
    model.save(tmp_path / "model.keras")
    answer = await run(await load(tmp_path / "model.keras"), x=X)
    np.testing.assert_allclose(answer["y"], model.predict(X, verbose=0), atol=1e-6)


@pytest.mark.parametrize("name", ["model.pt", "model.pt2"])
@pytest.mark.parametrize("value", [mlp().state_dict(), mlp()], ids=["state_dict", "module"])
async def test_what_torch_save_wrote_gets_the_lines_that_would_export_it(tmp_path, name, value):
    torch.save(value, tmp_path / name)
    with pytest.raises(LoadError, match=r"(?s)state_dict or a pickled module.*torch\.export\.save"):
        await load(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("model.pt2", "corrupt, or was cut short"),
        ("model.pt", "corrupt, or was cut short"),
        ("model.onnx", "corrupt, or was cut short"),
        ("model.keras", "corrupt, or was cut short"),
        ("model.joblib", "corrupt, or was cut short"),
    ],
)
async def test_a_corrupt_file_names_the_model_and_the_cause(tmp_path, name, cause):
    (tmp_path / name).write_bytes(export(tmp_path, mlp(), torch.ones(2, 4)).read_bytes()[:2000])
    with pytest.raises(LoadError, match=f"model 'm': .*{cause}"):
        await load(tmp_path / name)


async def test_a_missing_file_names_the_model_and_the_path(tmp_path):
    with pytest.raises(LoadError, match=r"^model 'm': (?!model 'm').*absent\.pt2"):
        await load(tmp_path / "absent.pt2")


async def test_a_missing_extra_names_the_pip_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    for module in ("onnx", "onnx.session"):
        monkeypatch.delitem(sys.modules, f"ensemble_runtime.models.formats.{module}", raising=False)
    (tmp_path / "model.onnx").write_bytes(b"unread")
    with pytest.raises(LoadError, match=r"run: pip install 'ensemble-serving\[onnx\]'"):
        await load(tmp_path / "model.onnx")


async def test_a_module_from_a_folder_gets_the_weights_beside_it_or_is_refused(tmp_path):
    (tmp_path / "net.py").write_text(MODULE)
    torch.save(mlp().state_dict(), tmp_path / "w.pt")
    runner = await load(tmp_path, entrypoint="net.py:Net", **MLP)
    np.testing.assert_array_equal((await run(runner, x=X))["y"], plain(mlp(), X))
    with pytest.raises(LoadError, match=r"whether 'w\.pt' holds its weights"):
        await load(tmp_path / "net.py", entrypoint="Net", **MLP)
    (tmp_path / "older.pth").touch()
    with pytest.raises(LoadError, match="give the class a `path` parameter"):
        await load(tmp_path, entrypoint="net.py:Net", **MLP)


async def test_a_wrong_guess_of_the_batch_gives_way_to_the_files_own_shapes(tmp_path):
    pairs = "g (float[Q, 4] q, float[D, 4] d) => (float[Q, D] y) { t = Transpose(d) y = MatMul(q, t) }"
    runner = await load(saved(tmp_path, pairs))
    assert described(runner.signature.inputs) == {"q": "FP32 [Q, 4]", "d": "FP32 [D, 4]"}
    np.testing.assert_allclose((await run(runner, q=X[:2], d=X))["y"], X[:2] @ X.T, atol=1e-5)


@pytest.mark.parametrize("threshold", [0.0, 0.5])
async def test_a_program_that_filters_its_rows_is_not_batched(tmp_path, threshold):
    module = module_of(lambda self, x: x[x[:, 0] > threshold])
    runner = await load(export(tmp_path, module, torch.tensor(X), shapes=({0: BATCH},)))
    assert not runner.signature.batched
    np.testing.assert_array_equal((await run(runner, x=X))["output"], X[X[:, 0] > threshold])


@pytest.mark.parametrize(("result", "batched"), [("x", True), ("x - x.mean(0)", False)])
async def test_torchs_dropout_does_not_hide_whether_rows_are_mixed(result, batched):
    code = f"import torch\ndef predict(x): return torch.dropout(torch.tensor({result}), 0.5, True)"
    shapes = {"inputs": [tensor("x", "batch", 16)], "outputs": [tensor("y", "batch", 16)]}
    assert (await load({"name": "m", "code": code}, **shapes)).signature.batched == batched
