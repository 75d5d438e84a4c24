import asyncio
import itertools
import json
import sys
import threading
import types

import numpy as np
import pytest
import torch
from PIL import Image

from ensemble_runtime import limits
from ensemble_runtime.errors import InvalidError, LoadError
from ensemble_runtime.models.formats.huggingface.text import groups
from ensemble_runtime.models.load import load_models
from tests.models.loading import described, load, pod, rows, run
from tests.models.networks import bert, edit_config, encoded, vit
from tests.serving import python_model

TEXTS = ["a good film " * 20, "bad", "", "a bad film indeed " * 14, "good good", "an unknown word"]
PIXELS = np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype=np.uint8)


@torch.inference_mode()
def alone(model, tokenizer, text, **options):
    return model(**tokenizer(text, return_tensors="pt", **options))


@pytest.mark.parametrize(
    ("problem", "squash"), [(None, lambda x: x.softmax(-1)), ("multi_label_classification", torch.sigmoid)]
)
async def test_texts_of_mixed_length_are_classified_as_they_would_be_alone(tmp_path, problem, squash):
    saved = bert(tmp_path, id2label={0: "sad", 1: "glad"}, problem_type=problem)
    runner = await load(tmp_path)
    assert described(runner.signature.inputs) == {"text": "BYTES [batch]"}
    assert runner.signature.outputs[0].labels == ("sad", "glad")
    expected = [squash(alone(*saved, text).logits[0]) for text in TEXTS]
    np.testing.assert_allclose((await run(runner, text=rows(*TEXTS)))["probs"], expected, atol=1e-5)


def test_texts_are_grouped_at_the_least_cost():
    def cost(calls):
        return sum(20 + len(call) * max(call) for call in calls)

    for seed in range(30):
        lengths = np.random.default_rng(seed).geometric(0.04, 8).tolist()
        found, ordered = groups(lengths, 20), sorted(lengths)
        assert sorted(itertools.chain(*found)) == list(range(8))
        cuts = (cut for count in range(8) for cut in itertools.combinations(range(1, 8), count))
        least = min(cost(np.split(ordered, cut)) for cut in cuts)
        assert cost([[lengths[row] for row in call] for call in found]) == least


@pytest.mark.parametrize("words", [63, 1_000_000])
async def test_an_over_long_text_is_refused_unless_it_may_be_truncated(tmp_path, words):
    saved, text = bert(tmp_path), "good " * words
    runner = await load(tmp_path)
    await run(runner, text=rows("good " * 62))
    with pytest.raises(InvalidError, match=r"limit of 64 tokens.*options\.truncate"):
        await run(runner, text=rows("bad", text))
    answer = await run(await load(tmp_path, options={"truncate": True}), text=rows(text))
    np.testing.assert_allclose(answer["probs"], alone(*saved, "good " * 62).logits.softmax(-1), atol=1e-5)


async def test_raw_serves_the_models_own_tensors_and_guards_its_tables(tmp_path):
    model, tokenizer = bert(tmp_path, "BertForTokenClassification")
    runner = await load(tmp_path, task="raw")
    assert described(runner.signature.outputs) == {"logits": "FP32 [batch, length, 2]"}
    assert runner.signature.padded_dims == ("length",)
    tokens = dict(tokenizer("a good film", return_tensors="np"))
    expected = alone(model, tokenizer, "a good film").logits
    np.testing.assert_allclose((await run(runner, **tokens))["logits"], expected, atol=1e-5)
    with pytest.raises(InvalidError, match="'input_ids' must hold values from 0 to 9"):
        await run(runner, **tokens | {"input_ids": tokens["input_ids"] + 5})
    with pytest.raises(InvalidError, match="1 to 64 tokens"):
        await run(runner, **{name: np.ones((1, 65), np.int64) for name in tokens})


@pytest.mark.parametrize("task", [None, "embed"])
async def test_images_of_any_kind_and_size_equal_plain_transformers(tmp_path, task):
    model, processor = vit(tmp_path)
    photo, sideways = Image.fromarray(PIXELS), Image.Exif()
    sideways[0x0112] = 6
    images = [photo, photo.convert("L"), photo.convert("RGBA"), photo.resize((1, 1)), photo.resize((9, 3))]
    files = [*map(encoded, images), encoded(photo.rotate(90, expand=True), exif=sideways)]
    with torch.inference_mode():
        pixels = processor([image.convert("RGB") for image in [*images, photo]], return_tensors="pt")
        expected = model.vit(**pixels).last_hidden_state[:, 0] if task else model(**pixels).logits.softmax(-1)
    (answer,) = (await run(await load(tmp_path, task=task), image=rows(*files))).values()
    np.testing.assert_allclose(answer, expected, atol=1e-4)


async def test_what_is_not_a_usable_image_is_the_callers_error(tmp_path, monkeypatch):
    vit(tmp_path)
    runner = await load(tmp_path)
    monkeypatch.setattr(limits, "IMAGE_PIXELS", 10_000)
    for file, cause in [
        (b"cat.jpg", "must be the bytes of a JPEG"),
        (encoded(PIXELS)[:500], "cannot be decoded"),
        (encoded(Image.new("1", (101, 100))), "more than the limit of 10,000 pixels"),
        (encoded(Image.new("1", (1, 201))), "200 times as long"),
    ]:
        with pytest.raises(InvalidError, match=cause):
            await run(runner, image=rows(encoded(PIXELS), file))


async def test_a_repositorys_code_runs_only_when_trusted(tmp_path, monkeypatch):
    folder, ran = tmp_path / "repository", tmp_path / "ran"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    bert(folder, "BertModel")
    (folder / "own.py").write_text(f"""
import transformers
open({str(ran)!r}, "w").close()
class OwnConfig(transformers.BertConfig):
    model_type = "own"
class OwnModel(transformers.BertModel):
    config_class = OwnConfig
""")
    classes = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
    edit_config(folder, model_type="own", architectures=["OwnModel"], auto_map=classes)
    with pytest.raises(LoadError, match=r"options\.trustRemoteCode"):
        await load(folder)
    assert not ran.exists()
    runner = await load(folder, options={"trustRemoteCode": True})
    assert ran.exists()
    assert (await run(runner, text=rows("good")))["embedding"].shape == (1, 16)


@pytest.mark.parametrize(
    ("damage", "fields", "cause"),
    [
        (lambda folder: edit_config(folder, num_hidden_layers=2), {}, "these would be random: 'bert.encoder"),
        (lambda folder: (folder / "tokenizer.json").unlink(), {}, "tokenizer's files are missing"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), {}, "SafetensorError"),
        (
            lambda folder: edit_config(folder, architectures=["BertModel"]),
            {"task": "classify"},
            "not made for `task: classify`; use `task: embed`",
        ),
        (lambda folder: None, {"options": {"truncat": True}}, "unknown option 'truncat'"),
    ],
)
async def test_a_broken_repository_names_the_model_and_the_cause(tmp_path, damage, fields, cause):
    bert(tmp_path)
    damage(tmp_path)
    with pytest.raises(LoadError, match=f"model 'm': .*{cause}"):
        await load(tmp_path, **fields)


async def test_a_model_borrows_the_threads_of_another_only_while_that_one_is_idle(tmp_path, monkeypatch):
    vit(tmp_path)
    release = threading.Event()
    monkeypatch.setitem(sys.modules, "under_test", types.SimpleNamespace(predict=lambda x: [release.wait()]))
    other = python_model("other", "from under_test import predict", {"x": "INT64 1"}, {"y": "BOOL 1"})
    runners = await load_models(pod({"name": "m", "uri": f"file://{tmp_path}"}, other, cpus=2.0))

    async def threads_in_two_passes():
        seen = set()
        with torch.nn.modules.module.register_module_forward_hook(
            lambda *_: seen.add(torch.get_num_threads())
        ):
            await asyncio.gather(*(run(runners["m"], image=rows(encoded(PIXELS))) for _ in range(2)))
        return seen

    busy = run(runners["other"], x=[0])
    assert await threads_in_two_passes() == {1}
    release.set()
    await busy
    assert await threads_in_two_passes() == {2}  # its own next pass takes no share


@pytest.mark.parametrize(("side", "batched"), [("left", True), ("right", False)])
async def test_a_classifier_that_reads_the_last_position_never_reads_padding(tmp_path, side, batched):
    import transformers

    _, tokenizer = bert(tmp_path)
    sizes = {"vocab_size": 10, "d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 16}
    config = transformers.XLNetConfig(**sizes, pad_token_id=0, initializer_range=0.3)
    model = transformers.XLNetForSequenceClassification(config).eval()
    model.save_pretrained(tmp_path)
    pad_on(side, tmp_path)
    runner = await load(tmp_path)
    assert runner.signature.batched == batched
    expected = [alone(model, tokenizer, text).logits[0].softmax(-1) for text in TEXTS]
    np.testing.assert_allclose((await run(runner, text=rows(*TEXTS)))["probs"], expected, atol=1e-5)


async def test_a_model_with_a_table_of_positions_is_padded_on_the_right_whatever_its_tokenizer(tmp_path):
    bert(tmp_path)
    pad_on("left", tmp_path)
    assert (await load(tmp_path)).signature.batched


def pad_on(side, folder):
    settings = folder / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"padding_side": side}))
