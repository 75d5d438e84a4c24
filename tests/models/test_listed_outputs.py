"""Listing some of a model's outputs serves only those."""

import dataclasses

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

from ensemble_runtime.errors import LoadError
from tests.models.loading import described, floats, load, run, tensor
from tests.models.networks import BATCH, bert, export, module_of

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

X = floats(5, 4)
INPUTS = [tensor("x", "batch", 4)]


async def assert_gives(runner, **expected):
    answer = await run(runner, x=X)
    assert runner.signature.batched
    assert list(described(runner.signature.outputs)) == list(answer) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(answer[name], array, atol=1e-6)


@pytest.mark.parametrize("fields", [{}, {"compile": True}, {"precision": "fp32"}])
async def test_pt2_is_batched_without_an_output_that_mixes_rows(tmp_path, fields):
    module = module_of(lambda self, x: {"loss": x.mean(), "twice": x * 2, "inner": (x + 1, x - 1)})
    path = export(tmp_path, module, torch.tensor(X), shapes=({0: BATCH},))
    runner = await load(path, outputs=[{"name": "twice"}, {"name": "inner.1"}], **fields)
    await assert_gives(runner, **{"twice": X * 2, "inner.1": X - 1})


async def test_torchscript_picks_from_a_tuple_by_the_position_in_a_name(tmp_path):
    class Net(torch.nn.Module):
        def forward(self, x):
            return x * 2, x + 1, [x, x]

    path = tmp_path / "model.pt"
    torch.jit.script(Net()).save(path)
    await assert_gives(await load(path, inputs=INPUTS, outputs=[tensor("y__1", "batch", 4)]), y__1=X + 1)
    with pytest.raises(LoadError, match="end each name with its position"):
        await load(path, inputs=INPUTS, outputs=[tensor("y", "batch", 4)])


async def test_python_may_return_more_keys_than_are_listed():
    model = {"name": "m", "code": "def predict(x): return {'note': object(), 'y': -x}", "inputs": INPUTS}
    await assert_gives(await load(model, outputs=[tensor("y", "batch", 4)]), y=-X)
    with pytest.raises(LoadError, match="unknown output 'note', 'y'; the outputs are 'z'"):
        await load(model, outputs=[tensor("z", "batch", 4)])


async def test_keras(tmp_path):
    from ensemble_runtime.models.formats.keras import keras

    x = keras.Input((4,), name="x")
    model = keras.Model(x, [keras.layers.Dense(2, name="a")(x), keras.layers.Dense(3, name="b")(x)])
    model.save(tmp_path / "model.keras")
    runner = await load(tmp_path / "model.keras", outputs=[{"name": "b"}])
    await assert_gives(runner, b=model.predict(X, verbose=0)[1])


@pytest.mark.parametrize("is_imported", [True, False])
async def test_an_export_of_a_transformers_model_names_its_outputs(tmp_path, monkeypatch, is_imported):
    model, _ = bert(tmp_path / "source", output_hidden_states=True)
    ids = torch.randint(10, (3, 7))
    free = {"input_ids": {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}}
    path = export(tmp_path, model, shapes=free, input_ids=ids)
    if not is_imported:
        name = "transformers.modeling_outputs.SequenceClassifierOutput"
        monkeypatch.delitem(pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE, name)
    pytree.treespec_loads.cache_clear()
    answer = await run(await load(path), input_ids=ids[:2, :5])
    pytree.treespec_loads.cache_clear()
    assert list(answer) == ["logits", "hidden_states.0", "hidden_states.1"]
    np.testing.assert_allclose(answer["logits"], model(ids[:2, :5]).logits.detach(), atol=1e-5)


async def test_an_export_that_returns_a_dataclass_loads_without_the_class(tmp_path):
    @dataclasses.dataclass
    class Result:
        twice: torch.Tensor
        absent: None
        more: torch.Tensor

    torch.export.register_dataclass(Result, serialized_type_name="training.Result")
    module = module_of(lambda self, x: Result(x * 2, None, x + 1))
    path = export(tmp_path, module, torch.tensor(X), shapes=({0: BATCH},))
    pytree._deregister_pytree_node(Result)
    await assert_gives(await load(path), twice=X * 2, more=X + 1)
