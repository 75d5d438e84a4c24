"""Known text encoders run with oneDNN's linear layers and without padding, and answer as before."""

import itertools
import logging
import threading
from contextlib import ExitStack

import numpy as np
import pytest
import torch

from ensemble_runtime.models.compiling.quantised import Quantised
from ensemble_runtime.models.formats.huggingface import encoders
from ensemble_runtime.models.formats.huggingface.encoders import linear, packing
from tests.models.loading import load, rows, run
from tests.models.networks import SMALL, bert

TEXTS = ["a good film " * 20, "bad", "", "a bad film indeed " * 14, "good good", "bad film", "a new word"]

needs_onednn = pytest.mark.skipif(
    not linear.suits(torch.zeros(1)), reason="oneDNN's linear layers are used only on x86"
)


@pytest.fixture
def classify(tmp_path, monkeypatch, caplog):
    """Serves a tiny encoder and checks its answers. Gives the modules that ran, with their inputs' shapes."""
    import transformers

    monkeypatch.setattr(encoders, "_LEAST_WIDTH", 0)
    caplog.set_level(logging.INFO)

    async def serve(kind, settings=(), batched=True, **fields):
        _, tokenizer = bert(tmp_path)
        sizes = SMALL | {"num_hidden_layers": 2, "vocab_size": 10, "pad_token_id": 0} | dict(settings)
        config = transformers.AutoConfig.for_model(kind, **sizes, initializer_range=0.3, type_vocab_size=2)
        model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
        model.save_pretrained(tmp_path)
        tokenizer.save_pretrained(tmp_path)
        with torch.inference_mode():
            alone = [model(**tokenizer(text, return_tensors="pt")).logits[0].softmax(-1) for text in TEXTS]

        runner = await load(tmp_path, **fields)
        assert runner.signature.batched == batched
        seen = []

        def record(module, inputs, _):
            if type(module) is torch.nn.Linear and inputs[0].ndim == 3:
                seen.append((module, tuple(inputs[0].shape[:2])))

        with torch.nn.modules.module.register_module_forward_hook(record):
            together = (await run(runner, text=rows(*TEXTS)))["probs"]
        np.testing.assert_allclose(together, alone, atol=1e-5)
        np.testing.assert_allclose((await run(runner, text=rows(TEXTS[1])))["probs"], alone[1:2], atol=1e-5)
        return seen

    return serve


def is_packed(seen):
    """Whether the layers saw all the texts as one row. ELECTRA has a projection before them."""
    (texts, _), *others = {shape for _, shape in seen[1:]}
    return texts == 1 and not others


def is_prepacked(seen):
    return any("forward" in vars(layer) for layer, _ in seen)


@needs_onednn
@pytest.mark.parametrize("kind", encoders.KNOWN)
async def test_a_known_encoder_is_optimised_and_answers_as_it_does_alone(classify, kind, caplog):
    seen = await classify(kind)
    assert is_prepacked(seen)
    assert is_packed(seen) == (kind in packing.STACKS)
    assert "runs without" not in caplog.text


async def test_the_option_leaves_the_model_as_transformers_loaded_it(classify):
    seen = await classify("bert", options={"optimize": False})
    assert not is_prepacked(seen)
    assert not is_packed(seen)


@pytest.mark.parametrize("setting", ["is_decoder", "output_hidden_states"])
async def test_a_model_that_could_tell_is_not_packed(classify, setting, caplog):
    assert not is_packed(await classify("bert", {setting: True}))
    assert "packed texts" not in caplog.text


async def test_a_causal_encoder_is_not_packed(classify, caplog):
    # transformers heeds this setting only where there is no padding, so each text must run alone.
    await classify("bert", {"is_causal": True}, batched=False)
    assert "packed texts" not in caplog.text


@needs_onednn
async def test_packing_is_undone_if_it_changes_the_answers(classify, monkeypatch, caplog):
    texts_of = packing._texts_of
    monkeypatch.setattr(packing, "_texts_of", lambda packed, _, *sizes: texts_of(packed, 0, *sizes))
    seen = await classify("bert")
    assert is_prepacked(seen)
    assert not is_packed(seen)
    assert "m runs without packed texts: its answers would change" in caplog.text


@needs_onednn
async def test_a_kernel_that_fails_is_not_used(classify, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("could not create a primitive")

    monkeypatch.setattr(linear, "_product", fail)
    seen = await classify("bert")
    assert not is_prepacked(seen)
    assert is_packed(seen)
    assert "m runs without oneDNN's linear layers: could not create a primitive" in caplog.text


@needs_onednn
async def test_an_optimised_encoder_can_be_compiled(classify, monkeypatch, caplog):
    from ensemble_runtime.models.compiling import compiled

    monkeypatch.setattr(compiled, "gain_of", lambda *_: 2)
    await classify("bert", {"num_hidden_layers": 1}, compile=True, batching={"maxBatchSize": 3})
    assert "m runs with packed texts" in caplog.text
    assert "compiled, m is" in caplog.text


@needs_onednn
def test_any_number_of_rows_reaches_onednn_as_one_of_a_few(monkeypatch):
    layer = torch.nn.Linear(8, 4).requires_grad_(False)
    states = torch.randn(1, 2 * linear.MOST_ROWS + 20, 8)
    expected = layer(states)
    sizes = set()

    def product(given, _, bias):
        sizes.add(given.numel() // 8)
        return torch.nn.functional.linear(given, layer.weight, bias)

    with ExitStack() as undo:
        linear.prepack(layer, undo)
        torch.testing.assert_close(layer(states), expected)
        monkeypatch.setattr(linear, "_product", product)
        for count in range(1, states.shape[1]):
            assert torch.allclose(layer(states[:, :count]), expected[:, :count], atol=1e-5)
    assert len(sizes) <= 40


@pytest.mark.parametrize("threads", [1, 2, 8])
def test_every_text_is_in_one_call_of_bounded_size(threads):
    for seed in range(30):
        lengths = np.random.default_rng(seed).geometric(0.02, 1 + 3 * seed).tolist()
        calls = list(itertools.chain(*packing.shares(lengths, threads)))
        assert sorted(itertools.chain(*calls)) == list(range(len(lengths)))
        assert max(sum(lengths[row] for row in call) for call in calls) <= linear.MOST_ROWS + max(lengths)


@pytest.mark.parametrize(
    ("lengths", "count"), [([20] * 32, 2), ([20] * 4, 1), ([500, 20], 1), ([500, 480], 2)]
)
def test_threads_get_shares_only_of_work_that_is_large_and_divides_evenly(lengths, count):
    assert len(packing.shares(lengths, 2)) == count


async def test_shares_run_on_one_thread_each_and_keep_the_order_of_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(encoders, "_LEAST_WIDTH", 0)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    model, tokenizer = bert(tmp_path)
    texts = TEXTS * 3
    with torch.inference_mode():
        alone = [model(**tokenizer(text, return_tensors="pt")).logits[0].softmax(-1) for text in texts]
    runner = await load(tmp_path)
    seen = set()

    def record(*_):
        seen.add((threading.current_thread().name.startswith("m-worker"), torch.get_num_threads()))

    with torch.nn.modules.module.register_module_forward_hook(record):
        np.testing.assert_allclose((await run(runner, text=rows(*texts)))["probs"], alone, atol=1e-5)
    assert seen == {(True, 1)}


async def test_int8_divides_a_large_pass_too_and_answers_as_for_a_lone_text(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    model, _ = bert(tmp_path)
    model.config.update({"hidden_size": 32, "intermediate_size": 64})  # narrower layers are not quantised
    type(model)(model.config).save_pretrained(tmp_path)
    runner = await load(tmp_path, precision="int8")
    plain_run, seen = Quantised.run, []

    def record(self, inputs, threads):
        seen.append((threading.current_thread().name.startswith("m-worker"), threads))
        return plain_run(self, inputs, threads)

    monkeypatch.setattr(Quantised, "run", record)
    alone = [(await run(runner, text=rows(text)))["probs"][0] for text in TEXTS]
    assert set(seen) == {(False, 2)}
    seen.clear()
    np.testing.assert_allclose((await run(runner, text=rows(*TEXTS * 3)))["probs"], alone * 3, atol=1e-5)
    assert set(seen) == {(True, 1)}
