import time

import numpy as np
import pytest
import torch
from torch.export import Dim

from ensemble_runtime.errors import InvalidError, LoadError
from ensemble_runtime.tensors import DTYPES
from tests.models.loading import described, floats, load, run, tensor
from tests.models.networks import BATCH, export, mlp, module_of, plain

X = floats(5, 4)
ROWS = {0: BATCH}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return export(tmp_path_factory.mktemp("mlp"), mlp(), torch.ones(2, 4), shapes=(ROWS,))


async def test_the_signature_is_read_from_the_file(exported):
    runner = await load(exported)
    assert described(runner.signature.inputs) == {"input": "FP32 [batch, 4]"}
    assert described(runner.signature.outputs) == {"output": "FP32 [batch, 3]"}
    for rows in (X[:1], X):
        np.testing.assert_array_equal((await run(runner, input=rows))["output"], plain(mlp(), rows))


async def test_the_manifest_may_rename_and_label(exported):
    runner = await load(exported, inputs=[{"name": "x"}], outputs=[{"name": "y", "labels": ["a", "b", "c"]}])
    assert runner.signature.outputs[0].labels == ("a", "b", "c")
    np.testing.assert_array_equal((await run(runner, x=X))["y"], plain(mlp(), X))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (
            {"inputs": [tensor("input", "batch", 5)]},
            r"FP32 \[batch, 5\] in the manifest, but FP32 \[batch, 4\]",
        ),
        ({"inputs": [{"name": "input", "datatype": "FP64"}]}, "FP64 .* in the manifest, but FP32"),
        ({"inputs": [{"name": "a"}, {"name": "b"}]}, "has no input 'a', 'b'; its inputs are 'input'"),
        ({"outputs": [{"name": "output", "labels": ["a"]}]}, "has 1 labels"),
    ],
)
async def test_a_manifest_that_contradicts_the_file_is_refused(exported, fields, cause):
    with pytest.raises(LoadError, match=f"model 'm': .*{cause}"):
        await load(exported, **fields)


async def test_a_dict_goes_in_and_a_dict_comes_out(tmp_path):
    def forward(self, row):
        return {"logits": row["Age"] * row["clicks"], "embedding": row["Age"].exp()}

    example = {"Age": torch.ones(2, 4), "clicks": torch.ones(2, 1, dtype=torch.int64)}
    runner = await load(
        export(tmp_path, module_of(forward), example, shapes=({"Age": ROWS, "clicks": ROWS},))
    )
    answer = await run(runner, clicks=np.full((5, 1), 2), Age=X)
    np.testing.assert_array_equal(answer["logits"], 2 * X)
    np.testing.assert_allclose(answer["embedding"], np.exp(X), rtol=1e-6)


async def test_nested_keyword_and_constant_arguments_are_named_by_their_paths(tmp_path):
    def forward(self, user, factor, pair, *, item):
        return (user["id"] - item["id"]) * factor + user["seen"]["today"], pair[0] - pair[1], None

    def one():
        return torch.ones(2, 4)

    shapes = {
        "user": {"id": ROWS, "seen": {"today": ROWS}},
        "factor": None,
        "pair": [ROWS] * 2,
        "item": {"id": ROWS},
    }
    user = {"id": one(), "seen": {"today": one()}}
    runner = await load(
        export(tmp_path, module_of(forward), user, 3, [one(), one()], item={"id": one()}, shapes=shapes)
    )
    values = {"item.id": 1, "user.id": 3, "seen.today": 100, "pair.0": 10, "pair.1": 4}
    answer = await run(runner, **{name: np.full((1, 4), value, np.float32) for name, value in values.items()})
    assert {name: array[0, 0] for name, array in answer.items()} == {"output_0": 106, "output_1": 6}


async def test_the_batch_is_found_on_any_axis(tmp_path):
    module = module_of(lambda self, x: x[0] - x[1])
    runner = await load(export(tmp_path, module, torch.ones(2, 3, 8), shapes=({1: BATCH},)))
    assert described(runner.signature.inputs) == {"x": "FP32 [2, batch, 8]"}
    x = floats(2, 5, 8)
    np.testing.assert_array_equal((await run(runner, x=x))["output"], x[0] - x[1])


@pytest.mark.parametrize(
    ("rows", "shapes", "most", "said"),
    [
        (1, None, 1, "exactly 1"),
        (8, None, 8, "exactly 8"),
        (2, ({0: Dim("few", max=16)},), 16, "1 to 16"),
        (6, ({0: Dim("many", min=6)},), 32, "6 to any number of"),
    ],
)
async def test_passes_keep_to_the_sizes_that_were_exported(tmp_path, caplog, rows, shapes, most, said):
    runner = await load(export(tmp_path, mlp(), torch.ones(rows, 4), shapes=shapes))
    assert runner.signature.batched
    assert min(runner.max_rows, 32) == most  # with no limit, it is measured
    assert f"exported for batches of {said} rows" in caplog.text
    assert "dynamic_shapes=" in caplog.text
    for x in (floats(1, 4), floats(most, 4)):
        np.testing.assert_allclose((await run(runner, input=x))["output"], plain(mlp(), x), atol=1e-6)


async def test_a_fixed_first_axis_that_is_not_a_batch_keeps_its_size(tmp_path):
    runner = await load(export(tmp_path, module_of(lambda self, x: x.softmax(0)), torch.ones(5, 4)))
    assert described(runner.signature.inputs) == {"x": "FP32 [5, 4]"}
    np.testing.assert_array_equal((await run(runner, x=X))["output"], torch.tensor(X).softmax(0))


async def test_a_size_outside_the_exported_range_is_the_callers_error(tmp_path):
    shapes = ({0: BATCH, 1: 2 * Dim("half", max=6)},)
    path = export(tmp_path, module_of(lambda self, x: x + 1), torch.ones(2, 4), shapes=shapes)
    runner = await load(path, inputs=[{"name": "x", "shape": ["batch", "length"], "padValue": 0}])
    assert described(runner.signature.outputs) == {"output": "FP32 [batch, length]"}
    assert (await run(runner, x=floats(1, 12)))["output"].shape == (1, 12)
    with pytest.raises(InvalidError, match="not exported for inputs of this shape"):
        await run(runner, x=floats(1, 14))


@pytest.mark.parametrize("decomposed", [False, True])
async def test_convolutions_attention_and_constants_equal_the_saved_program_bit_for_bit(tmp_path, decomposed):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = torch.nn.Sequential(
                torch.nn.Conv2d(1, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU(True)
            )
            self.block = torch.nn.TransformerEncoderLayer(8, 2, 8, activation="gelu", batch_first=True)
            self.shift = torch.arange(8)

        def forward(self, x):
            x = self.block(self.stem(x).flatten(2).transpose(1, 2)).tanh()
            x += self.shift.to(torch.float32)
            return x.reshape(x.shape[0], -1).sigmoid().softmax(1)

    net, x = Net().eval(), floats(3, 1, 4, 4)
    program = torch.export.export(net, (torch.ones(2, 1, 4, 4),), dynamic_shapes=({0: Dim.AUTO},))
    torch.export.save(program.run_decompositions({}) if decomposed else program, tmp_path / "net.pt2")
    answer = await run(await load(tmp_path / "net.pt2"), x=x)
    np.testing.assert_allclose(answer["output"], plain(net, x), atol=1e-6)
    with (tmp_path / "net.pt2").open("rb") as file:
        np.testing.assert_array_equal(answer["output"], plain(torch.export.load(file).module(), x))


async def test_bf16_tensors_pass_through(tmp_path):
    example = torch.ones(2, 4, dtype=torch.bfloat16)
    runner = await load(export(tmp_path, module_of(lambda self, x: x * 2), example, shapes=(ROWS,)))
    x = X.astype(DTYPES["BF16"])
    np.testing.assert_array_equal((await run(runner, x=x))["output"], x + x)


async def test_precision_changes_the_arithmetic_but_not_the_datatypes(exported):
    runner = await load(exported, precision="bf16")
    answer = (await run(runner, input=X))["output"]
    assert runner.signature.batched
    assert answer.dtype == np.float32
    assert 1e-5 < abs(answer - plain(mlp(), X)).max() < 2e-2


async def test_a_quick_program_comes_to_answer_at_once_and_no_differently(exported, monkeypatch):
    monkeypatch.setattr(time, "thread_time", lambda: 0.0)  # however slow this machine is
    runner = await load(exported)
    at_once = []
    for _ in range(50):
        answer = run(runner, input=X)
        at_once.append(answer.done())
        np.testing.assert_array_equal((await answer)["output"], plain(mlp(), X))
    assert not at_once[0]
    assert at_once[-1]
