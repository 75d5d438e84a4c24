import logging

import numpy as np
import pytest

from ensemble_runtime.tensors import strings
from tests.models.loading import described, load, run, tensor
from tests.serving import python_model


def returning(result, *shapes, **fields):
    return python_model("m", f"import numpy as np\ndef predict(x): return {result}", *shapes, **fields)


@pytest.mark.parametrize(
    ("result", "shape"),
    [
        ("x - x.mean(0)", "FP32 batch 2"),
        ("x / x.max()", "FP32 batch 3 224 224"),
        ("x + 0.01 * x.mean()", "FP32 batch length"),
        ("x.cumsum(0)", "INT64 batch"),
        ("x[::-1]", "INT64 batch 16"),
        ("x * x.shape[1]", "FP16 2 batch 8"),
        ("x + x[1, 0] * 0", "FP32 batch 2"),
        ("(x - x.mean(0)) * (np.random.rand(*x.shape) < 0.5)", "FP32 batch 8"),
        ("x - x.mean(0) + [20000, 0]", "FP32 batch 2"),
        ("np.where(np.arange(8) < 6, -1e9, x - x.mean(0))", "FP32 batch 8"),
    ],
)
async def test_a_model_whose_rows_affect_each_other_is_served_unbatched(result, shape, caplog):
    runner = await load(returning(result, {"x": shape}, {"y": shape}))
    assert not runner.signature.batched
    assert "m is served unbatched, because its rows affect each other" in caplog.text


async def test_rows_are_checked_even_where_a_pass_takes_only_one():
    runner = await load(returning("x - x.mean(0)", batching={"maxBatchSize": 1}))
    assert described(runner.signature.inputs) == {"x": "FP32 [rows, 2]"}


@pytest.mark.parametrize(
    "result",
    [
        "x * 2",
        "x * (1 + 1e-6 * len(x))",
        "x * np.nan",
        "x + np.random.rand(*x.shape)",
        "x + np.random.default_rng().random(x.shape)",
        "x * [1e6, 1] + 1e-6 * len(x)",
    ],
)
async def test_rounding_and_randomness_are_not_taken_for_dependence(result):
    assert (await load(returning(result))).signature.batched


async def test_a_model_that_refuses_sample_inputs_keeps_its_promise(caplog):
    caplog.set_level(logging.INFO)
    runner = await load(returning("x if x.min() > 5 else 1 / 0"))
    assert runner.signature.batched
    assert "refused sample inputs (model 'm': ZeroDivisionError" in caplog.text


async def test_a_model_without_batch_is_never_probed():
    code = "calls = []\ndef predict(x):\n    calls.append(x)\n    return [len(calls)]"
    runner = await load(python_model("m", code, {"x": "FP32 1"}, {"y": "INT64 1"}))
    assert (await run(runner, x=np.float32([0])))["y"] == [1]


@pytest.mark.parametrize(
    ("result", "padded"),
    [
        ("x.sum(1)", ("length",)),
        ("x.mean(1)", ()),
        ("x.max(1)", ()),
        ("x.reshape(len(x), -1, 8).mean((1, 2))", ()),
        ("x.reshape(len(x), -1, 8).sum((1, 2))", ("length",)),
        ("x.sum(1) if x.min() >= 0 else 1 / 0", ("length",)),
    ],
)
async def test_a_model_that_padding_would_change_is_batched_but_not_padded(result, padded):
    model = returning(result, None, {"y": "FP32 batch"})
    runner = await load(model, inputs=[tensor("x", "batch", "length", padValue=0)])
    assert runner.signature.batched
    assert runner.signature.padded_dims == padded


async def test_padding_that_cannot_be_checked_is_logged(caplog):
    caplog.set_level(logging.INFO)
    model = returning("x @ np.ones(8)", None, {"y": "FP32 batch"})
    await load(model, inputs=[tensor("x", "batch", "length", padValue=0)])
    assert "checked against solo runs, because it took sample inputs of only one size" in caplog.text


async def test_a_float_mask_is_not_made_negative():
    code = """
import numpy as np
def predict(keep, x):
    weights = np.exp(x[..., 0].astype(float)) * (keep > 0) + 1e-30
    return (weights * x[..., 1]).sum(1) / weights.sum(1)
"""
    inputs = [tensor("keep", "batch", "length", padValue=0), tensor("x", "batch", "length", 2, padValue=0)]
    runner = await load(python_model("m", code, None, {"y": "FP32 batch"}), inputs=inputs)
    assert runner.signature.padded_dims == ("length",)


async def test_the_warm_up_leaves_the_random_generators_unseeded():
    runners = (returning("x + np.random.rand(*x.shape)") for _ in range(2))
    first, second = [await run(await load(model), x=np.float32([[0, 0]])) for model in runners]
    assert not np.array_equal(first["y"], second["y"])


@pytest.mark.parametrize(
    ("result", "width", "batched"),
    [
        ("np.ones((len(x), max(len(text.split()) for text in x)), int)", "length", False),
        ("np.ones((len(x), 1 + max(map(int, x))), int)", "length", False),
        ("np.ones((len(x), 4), int)", "length", True),
        ("[[int(text)] for text in x]", "1", True),
        ("[[int(text) if text.isdigit() else None] for text in x]", "1", True),
    ],
)
async def test_texts_share_a_pass_only_if_the_width_is_known_not_to_depend_on_them(result, width, batched):
    runner = await load(returning(result, {"x": "BYTES batch"}, {"y": f"INT64 batch {width}"}))
    assert runner.signature.batched == batched
    assert len((await run(runner, x=strings(["1", "2"], [2])))["y"]) == 2


@pytest.mark.parametrize(
    ("result", "shape"),
    [
        ("x / max(1, np.abs(x).max() / 1000)", "FP32 batch 2"),
        ("np.where(np.isnan(x), np.nan_to_num(np.nanmean(x, 0)), x)", "FP32 batch 2"),
        ("x - min(0, x.min())", "FP32 batch 2"),
        ("np.pad(x, (20, 0))[: len(x)]", "FP32 batch"),
        ("x + (np.arange(len(x)) == 17)", "FP32 batch"),
        ("x + (len(x) == 32)", "FP32 batch"),
        ("x - (x.max() > 500)", "INT64 batch 4"),
        ("x.cumsum(0) + 0.01 * np.random.default_rng().normal(size=x.shape)", "FP32 batch"),
        ("x.cumsum(0) * (np.random.rand(*x.shape) < 0.5)", "FP32 batch 8"),
    ],
)
async def test_dependence_that_shows_only_in_some_rows_or_for_some_values_is_found(result, shape):
    assert not (await load(returning(result, {"x": shape}, {"y": shape}))).signature.batched


async def test_rounding_that_large_values_magnify_is_not_taken_for_dependence():
    assert (await load(returning("np.sin(x * np.float32(1 + 1e-6 * (len(x) > 1)))"))).signature.batched


async def test_a_random_output_with_a_free_size_is_never_merged():
    model = returning("np.random.rand(len(x), 5)", None, {"y": "FP32 batch tokens"})
    assert not (await load(model)).signature.batched


TABLE = "import numpy as np\ntable = np.random.default_rng(0).normal(size=(1000, 16))\ntable[0] = 0\n"
LENGTHS = [tensor("lengths", "batch", datatype="INT64")]
KEPT = "(np.arange(ids.shape[1]) < lengths[:, None])"


@pytest.mark.parametrize(
    ("result", "more_inputs", "datatype", "padded"),
    [
        ("table[ids].sum((1, 2))", [], "FP32", True),
        ("table[ids[:, -64:]].sum((1, 2))", [], "FP32", False),
        ("table[ids].max(1).sum(1)", [], "FP32", False),
        ("(table[ids].mean(1) + table[1]).argmax(1)", [], "INT64", False),
        (f"((table[ids] + 1).sum(2) * {KEPT}).sum(1)", LENGTHS, "FP32", True),
        (f"(np.roll(table[ids], -1, 1).sum(2) * {KEPT}).sum(1)", LENGTHS, "FP32", False),
    ],
)
async def test_padding_is_checked_with_real_token_ids_and_lengths(result, more_inputs, datatype, padded):
    model = python_model("m", f"{TABLE}def predict(ids, lengths=None): return {result}")
    inputs = [tensor("ids", "batch", "length", datatype="INT64", padValue=0), *more_inputs]
    runner = await load(model, inputs=inputs, outputs=[tensor("y", "batch", datatype=datatype)])
    assert runner.signature.batched
    assert bool(runner.signature.padded_dims) == padded
