"""`precision: int8`: near the original, the same in any batch, and never silently float."""

import logging

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from onnx import helper, numpy_helper

from ensemble_runtime.errors import LoadError, ModelError
from ensemble_runtime.models.compiling import quantising
from tests.models.loading import floats, load, rows, run, tensor
from tests.models.networks import BATCH, WORDS, export, mlp, module_of, plain
from tests.serving import python_model

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")  # torch's own

FIRST = floats(48, 64)
SECOND = floats(40, 64)
BIAS = floats(40)
X = floats(6, 48) * np.float32([[1e-3], [1], [1e3], [0], [5], [1]])  # one scale could not serve these rows


def network(activation="Relu", opset=20, **gemm):
    """Two layers, written in the two ways that exporters write them."""
    nodes = [
        helper.make_node("Transpose", ["first"], ["transposed"]),
        helper.make_node("MatMul", ["x", "transposed"], ["product"]),
        helper.make_node(activation, ["product"], ["hidden"]),
        helper.make_node("Gemm", ["hidden", "second", "bias"], ["y"], transB=1, **gemm),
    ]
    weights = {"first": FIRST.T, "second": SECOND, "bias": BIAS}
    graph = helper.make_graph(
        nodes,
        "network",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", 48])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["n", 40])],
        [numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)


def answer(model, x):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]


def errors(ours, theirs):
    return np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)


@pytest.mark.parametrize(
    ("activation", "opset", "gemm"),
    [("Relu", 9, {}), ("Gelu", 20, {}), ("Neg", 13, {}), ("Relu", 18, {"alpha": 2.0})],
)
def test_each_row_is_near_the_original_and_exactly_what_it_is_alone(activation, opset, gemm):
    model = network(activation, opset, **gemm)
    original = answer(model, X)
    quantising.quantise(model)
    together = answer(model, X)
    assert 1e-4 < errors(together, original).max() < 0.04
    assert "first" not in [weight.name for weight in model.graph.initializer]
    if not gemm:  # that layer stays float, and its kernel depends on the number of rows
        np.testing.assert_array_equal(together, np.concatenate([answer(model, row[None]) for row in X]))


def test_the_largest_products_do_not_saturate():
    model = network("Identity")
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.ones_like(FIRST.T), "first"))
    x = np.ones((4, 48), np.float32)
    original = answer(model, x)
    quantising.quantise(model)
    assert errors(answer(model, x), original).max() < 0.03


@pytest.mark.parametrize("centres", [False, True])
def test_a_feature_in_small_units_is_not_lost_beside_one_in_large_units(centres):
    units = np.logspace(-3, 5, 48, dtype=np.float32)
    model = network("Neg")
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(FIRST.T / units, "first"))
    if centres:  # the layer does not read the input itself
        model.graph.initializer.append(numpy_helper.from_array(units / 2, "means"))
        model.graph.node[1].input[0] = "centred"
        model.graph.node.insert(0, helper.make_node("Sub", ["x", "means"], ["centred"]))
    x = floats(6, 48) * units
    original = answer(model, x)
    quantising.quantise(model)
    assert errors(answer(model, x), original).max() < 0.04


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_shows_in_its_own_row_only(value):
    model = network("Neg")
    quantising.quantise(model)
    x = X.copy()
    x[1, 5] = value
    got = answer(model, x)
    assert np.isnan(got[1]).all()
    np.testing.assert_array_equal(np.delete(got, 1, 0), np.delete(answer(model, X), 1, 0))


async def test_an_onnx_file_with_external_weights_is_quantised_and_stays_batched(tmp_path, caplog):
    caplog.set_level(logging.INFO, "ensemble_runtime")
    onnx.save(network(), tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    runner = await load(tmp_path / "model.onnx", precision="int8", instances=2)
    assert runner.signature.batched
    assert 1e-4 < errors((await run(runner, x=X))["y"], answer(network(), X)).max() < 0.04
    assert caplog.text.count("on sample inputs 'y' differs by") == 1


async def test_a_pt2_model_answers_in_int8_at_every_size_and_keeps_torchs_errors(tmp_path):
    torch.manual_seed(0)
    net = module_of(lambda self, ids: self.layer(self.table(ids)).sum(1))
    net.table = torch.nn.Embedding(100, 32)
    net.layer = torch.nn.Linear(32, 32)
    shapes = ({0: BATCH, 1: torch.export.Dim("length")},)
    path = export(tmp_path, net, torch.ones(2, 3, dtype=torch.int64), shapes=shapes)
    runner = await load(path, precision="int8", compile=True)
    for shape in ((1, 1), (1, 7), (32, 300)):
        ids = np.random.default_rng(0).integers(100, size=shape)
        assert 1e-4 < errors((await run(runner, ids=ids))["output"], plain(net, ids)).min() < 0.03
    for outside in (-1, 100):
        with pytest.raises(ModelError, match="index out of range"):
            await run(runner, ids=[[1, outside]])


async def test_a_text_gets_the_same_answer_alone_and_padded_up_to_the_longest(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(WORDS), max_position_embeddings=32, initializer_range=0.2, **sizes
    )
    # Weights in half precision are widened first.
    transformers.BertForSequenceClassification(config).bfloat16().save_pretrained(tmp_path)
    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(WORDS)}).save_pretrained(tmp_path)
    texts = ["good film " * 15, "bad film indeed " * 8, "a good film " * 9]
    original = await run(await load(tmp_path, precision="fp32"), text=rows(*texts))
    runner = await load(tmp_path, precision="int8")
    together = (await run(runner, text=rows(*texts)))["probs"]
    assert 1e-5 < abs(together - original["probs"]).max() < 0.03
    for text, expected in zip(texts, together, strict=True):
        np.testing.assert_allclose((await run(runner, text=rows(text)))["probs"][0], expected, atol=1e-6)


async def test_torchs_own_transformer_layer_runs_in_int8(tmp_path):
    torch.manual_seed(0)
    net = torch.nn.TransformerEncoderLayer(32, 2, 32, batch_first=True).eval()
    path = export(tmp_path, net, torch.ones(2, 5, 32), shapes=({0: BATCH},))
    runner = await load(path, precision="int8", batching={"maxBatchSize": 4})
    x = floats(3, 5, 32)
    assert errors((await run(runner, src=x))["output"], plain(net, x)).max() < 0.04


def module(forward):
    code = f"""
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(32, 32)
    def forward(self, x):
        return {forward}
predict = Net()
"""
    return python_model("m", code, {"x": "FP32 batch 32"}, {"y": "FP32 batch 32"})


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (module("x * 2"), "it has no linear layer .*; remove `precision`"),
        (module("self.layer(x).atan2(x)"), "it uses atan2 .*; remove `precision`"),
        (module("self.layer(x - x.mean(0))"), "it is not batched, because its rows affect each other"),
        (module("(self.layer(x) * 1e3).sin()"), r"output 'y' then differs by \d+% on sample inputs"),
        (module("x") | {"code": "predict = lambda x: x"}, "are for a torch.nn.Module"),
    ],
)
async def test_a_model_that_cannot_run_in_int8_fails_to_load(model, message):
    with pytest.raises(LoadError, match=message):
        await load(model, precision="int8")


async def test_torchscript_is_refused_even_with_compile(tmp_path):
    torch.jit.script(mlp()).save(tmp_path / "model.pt")
    signature = {"inputs": [tensor("input", "batch", 4)], "outputs": [tensor("output", "batch", 3)]}
    with pytest.raises(LoadError, match="TorchScript cannot run in int8; export it as"):
        await load(tmp_path / "model.pt", precision="int8", compile=True, **signature)
