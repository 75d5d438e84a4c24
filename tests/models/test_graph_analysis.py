"""What a model's graph decides: whether it is batched, whether it may run inline, and live dropout."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models import formats
from ensemble_runtime.models.interface import Setup
from ensemble_runtime.spec.model import Model
from tests.models.loading import described, floats, load, run, tensor
from tests.models.networks import BATCH, export, mlp, module_of, plain
from tests.serving import serve, service

X = torch.tensor(floats(3, 4))
FREE = ({0: BATCH},)
SIGNATURE = {"inputs": [tensor("x", "batch", 4)], "outputs": [tensor("y", "batch", -1)]}


def to_onnx(folder, module, *args, axis="n", **options):
    path = folder / "model.onnx"
    names = ["x", "steps"][: len(args)]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            args,
            path,
            input_names=names,
            output_names=["y"],
            dynamic_axes={"x": {0: axis}, "y": {0: axis}} if axis else None,
            dynamo=False,
            **options,
        )
    return path


def to_torchscript(folder, module, trace=True):
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.trace(module, X, check_trace=False) if trace else torch.jit.script(module)
        scripted.save(folder / "model.pt")
    return folder / "model.pt"


def parsed(folder, text):
    onnx.save(
        onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> {text}'), folder / "model.onnx"
    )
    return folder / "model.onnx"


def running_total():
    return module_of(lambda self, x: x.cumsum(0))


@pytest.mark.parametrize("split", [False, True])
def test_the_banner_and_the_log_name_the_operation_and_the_line_that_would_promise(tmp_path, split):
    path = export(tmp_path, running_total(), X, shapes=FREE)
    said = (
        "totals is served unbatched, because `cumsum` works along the axis of the rows. If its rows are "
        'independent, promise it with `inputs: [{name: "x", shape: [batch, 4]}]`'
    )
    with serve(service({"models": [{"name": "totals", "uri": str(path)}]}), split=split) as served:
        log, _, banner = served.log.partition("Serving test at")
        assert said in log
        assert said in banner
        x = floats(100, 4)
        np.testing.assert_allclose(served.infer({"x": x})["output"], x.cumsum(0), atol=1e-4)


async def test_that_line_batches_a_model_whose_graph_cannot_show_it(tmp_path):
    path = export(tmp_path, module_of(lambda self, x: torch.linalg.cross(x[:, :3], x[:, 1:])), X, shapes=FREE)
    assert not (await load(path)).signature.batched
    assert (await load(path, inputs=[{"name": "x", "shape": ["batch", 4]}])).signature.batched


async def test_a_false_promise_is_caught_by_the_warm_up(tmp_path):
    path = export(tmp_path, running_total(), X, shapes=FREE)
    assert not (await load(path, inputs=[{"name": "x", "shape": ["batch", 4]}])).signature.batched


async def test_an_axis_that_the_file_calls_batch_promises_nothing(tmp_path):
    clipped = module_of(lambda self, x: x / x.abs().max().clamp(min=1e9))
    runner = await load(to_onnx(tmp_path, clipped, X, axis="batch"))
    assert described(runner.signature.inputs) == {"x": "FP32 [rows, 4]"}


@pytest.mark.parametrize("save", [export, lambda *given: to_onnx(*given, axis=None)], ids=["pt2", "onnx"])
async def test_a_fixed_batch_is_filled_only_if_its_rows_are_independent(tmp_path, save):
    assert (await load(save(tmp_path, mlp(), X))).signature.batched
    runner = await load(save(tmp_path, running_total(), X))
    assert runner.signature.inputs[0].shape == (3, 4)


@pytest.mark.parametrize("kind", ["pt2", "onnx"])
async def test_a_model_that_squeezes_its_answer_serves_a_lone_row(tmp_path, kind):
    module = module_of(lambda self, x: x.sum(1, keepdim=True).squeeze().sigmoid())
    path = export(tmp_path, module, X, shapes=FREE) if kind == "pt2" else to_onnx(tmp_path, module, X)
    runner = await load(path)
    (answer,) = (await run(runner, x=X[:1].numpy())).values()
    assert runner.signature.batched
    np.testing.assert_allclose(answer, [plain(module, X[:1].numpy())], rtol=1e-6)


async def test_two_towers_keep_their_own_numbers_of_rows(tmp_path):
    towers = module_of(lambda self, a, b: (a * 2, b * 3))
    path = export(tmp_path, towers, X, X[:2].clone(), shapes=({0: BATCH}, {0: torch.export.Dim("other")}))
    answer = await run(await load(path), a=floats(1, 4), b=floats(5, 4))
    assert [len(array) for array in answer.values()] == [1, 5]


async def test_an_onnx_output_need_not_have_the_sizes_that_the_file_gives_it(tmp_path):
    path = parsed(tmp_path, "g (float[n, w] x) => (float[n, w] y) { y = Concat <axis = 1> (x, x) }")
    runner = await load(path)
    assert runner.signature.batched
    assert (await run(runner, x=floats(2, 3)))["y"].shape == (2, 6)


@pytest.mark.parametrize("version", [9, 11, 13, 17])
async def test_older_operator_sets_are_followed_too(tmp_path, version):
    flat = module_of(lambda self, x: x[:, :, None].view(x.size(0), -1).softmax(1))
    assert (await load(to_onnx(tmp_path, flat, X, opset_version=version))).signature.batched


def test_a_lookup_that_counts_backwards_reaches_the_row_before(tmp_path):
    def lookup(step):
        def forward(self, x):
            rows, length = x.shape
            return x.reshape(-1)[torch.arange(rows)[:, None] * length + torch.arange(0, step * length, step)]

        path = to_onnx(tmp_path, module_of(forward), X)
        return formats.load(Setup(Model(name="m", uri=str(path)), path)).signature

    assert lookup(1).batched
    assert not lookup(-1).batched


async def test_a_graph_that_onnxruntime_has_fused_is_batched(tmp_path):
    layers = torch.nn.Unflatten(1, (1, 2, 2)), torch.nn.Conv2d(1, 2, 1), torch.nn.ReLU(), torch.nn.Flatten()
    module = torch.nn.Sequential(*layers, torch.nn.Linear(8, 4), mlp()).eval()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(to_onnx(tmp_path, module, X), options)
    assert {"FusedConv", "FusedGemm"} <= {
        node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node
    }
    assert (await load(tmp_path / "fused.onnx")).signature.batched


def dropping():
    return torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Dropout(0.5))


SAVERS = {
    "pt2": lambda folder, module: export(folder, module, X, shapes=FREE),
    "torchscript": to_torchscript,
    "onnx": lambda folder, module: to_onnx(
        folder, module, X, training=torch.onnx.TrainingMode.PRESERVE, do_constant_folding=False
    ),
}


@pytest.mark.parametrize("kind", SAVERS)
async def test_live_dropout_is_refused_unless_it_is_allowed(tmp_path, kind):
    fields = {"inputs": [tensor("x", "batch", 4)], "outputs": [tensor("y", "batch", 64)]}
    path = SAVERS[kind](tmp_path, dropping())
    with pytest.raises(LoadError, match=r"training mode, so `[dD]ropout`.*(eval|evaluation).*allowRandom"):
        await load(path, **fields)
    runner = await load(path, **fields, options={"allowRandom": True})
    assert runner.signature.batched
    assert (await load(SAVERS[kind](tmp_path, dropping().eval()), **fields)).signature.batched


async def test_a_scripted_model_that_was_saved_in_training_mode_is_put_in_evaluation_mode(tmp_path):
    module = dropping()
    runner = await load(to_torchscript(tmp_path, module, trace=False), **SIGNATURE)
    np.testing.assert_allclose(
        (await run(runner, x=X.numpy()))["y"], plain(module.eval(), X.numpy()), atol=1e-6
    )


async def test_dropout_is_found_in_a_decomposed_program(tmp_path):
    module = torch.nn.Sequential(torch.nn.Unflatten(1, (2, 2)), torch.nn.Dropout1d(0.5))
    torch.export.save(torch.export.export(module, (X,)).run_decompositions(), tmp_path / "model.pt2")
    with pytest.raises(LoadError, match="training mode"):
        await load(tmp_path / "model.pt2")


async def test_dropout_inside_attention_is_found_too(tmp_path):
    attention = torch.nn.functional.scaled_dot_product_attention
    module = module_of(lambda self, x: attention(x[:, None], x[:, None], x[:, None], dropout_p=0.1))
    with pytest.raises(LoadError, match="scaled_dot_product_attention"):
        await load(export(tmp_path, module, X, shapes=FREE))


async def test_a_random_output_with_a_free_size_is_never_merged(tmp_path):
    noisy = module_of(lambda self, x: x + torch.randn_like(x))
    assert (await load(export(tmp_path, noisy, X, shapes=FREE))).signature.batched
    free = ({0: BATCH, 1: torch.export.Dim("length")},)
    assert not (await load(export(tmp_path, noisy, X, shapes=free))).signature.batched


class Steps(torch.nn.Module):
    def forward(self, x: torch.Tensor):
        for _ in range(int(x.long()[0, 0])):
            x = x.tanh()
        return x


class Repeats(torch.nn.Module):
    def forward(self, x: torch.Tensor, times: int = 1):
        return x.repeat(1, times)


def is_inline(path, **fields):
    return formats.load(Setup(Model.model_validate({"name": "m", "uri": str(path), **fields}), path)).inline


def test_only_a_graph_whose_cost_follows_from_its_shapes_may_run_on_the_event_loop(tmp_path):
    assert is_inline(export(tmp_path, mlp(), X, shapes=FREE))
    assert is_inline(to_onnx(tmp_path, mlp(), X))
    assert is_inline(to_torchscript(tmp_path, mlp()), **SIGNATURE)
    assert is_inline(to_torchscript(tmp_path, mlp(), trace=False), **SIGNATURE)

    degree = module_of(lambda self, x: torch.special.legendre_polynomial_p(x, x))
    assert not is_inline(export(tmp_path, degree, X, shapes=FREE))
    assert not is_inline(to_torchscript(tmp_path, Repeats(), trace=False), **SIGNATURE)
    sized = module_of(lambda self, x: x + torch.ones(x[0, 0].long().abs().item()).sum())
    assert not is_inline(export(tmp_path, sized, X, shapes=FREE))
    assert not is_inline(to_torchscript(tmp_path, Steps(), trace=False), **SIGNATURE)
    with warnings.catch_warnings(action="ignore"):
        assert not is_inline(to_onnx(tmp_path, torch.jit.script(Steps()), X))
    assert not is_inline(parsed(tmp_path, "g (int64[1] size) => (float[n] y) { y = ConstantOfShape (size) }"))


@pytest.mark.parametrize(
    "version", [1, 3]
)  # ONNX infers no shapes in the first, which converters still write
async def test_a_tree_model_in_onnx_is_batched(tmp_path, version):
    trees = onnx.helper.make_node(
        "TreeEnsembleRegressor",
        ["x"],
        ["y"],
        domain="ai.onnx.ml",
        n_targets=1,
        nodes_treeids=[0, 0, 0],
        nodes_nodeids=[0, 1, 2],
        nodes_featureids=[1, 0, 0],
        nodes_values=[0.5, 0.0, 0.0],
        nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"],
        nodes_truenodeids=[1, 0, 0],
        nodes_falsenodeids=[2, 0, 0],
        target_treeids=[0, 0],
        target_nodeids=[1, 2],
        target_ids=[0, 0],
        target_weights=[-1.0, 1.0],
    )
    x, y = (
        onnx.helper.make_tensor_value_info(name, 1, [None, width]) for name, width in (("x", 4), ("y", 1))
    )
    versions = [onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid("ai.onnx.ml", version)]
    graph = onnx.helper.make_graph([trees], "g", [x], [y])
    onnx.save(onnx.helper.make_model(graph, ir_version=9, opset_imports=versions), tmp_path / "model.onnx")
    runner = await load(tmp_path / "model.onnx")
    (expected,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": X.numpy()})
    assert runner.signature.batched
    assert (await run(runner, x=X.numpy()))["y"].tolist() == expected.tolist()
