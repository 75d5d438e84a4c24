"""CLIP and its kin, timm, and images that are not plain 8-bit colour."""

import importlib.util
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from ensemble_runtime.errors import InvalidError, LoadError
from ensemble_runtime.models.formats.huggingface import encoders
from ensemble_runtime.models.formats.huggingface.encoders import linear
from ensemble_runtime.models.media.images import decoded
from tests.models.loading import load, rows, run
from tests.models.networks import SMALL, WORDS, encoded, vit
from tests.serving import EXAMPLES, serve, service
from tests.tools import ROOT, unavailable

TEXTS = ["a good film indeed", "bad", "a bad film " * 4]
GREY = np.random.default_rng(0).integers(256, size=(40, 60), dtype=np.uint8)
PHOTOS = [Image.fromarray(GREY).convert("RGB"), Image.new("RGB", (50, 33), "red")]
TEXT_TOWER = SMALL | {"vocab_size": len(WORDS), "max_position_embeddings": 16, "eos_token_id": 3}
IMAGE_TOWER = SMALL | {"image_size": 32, "patch_size": 16}


def saved(folder, name, **config):
    """The model, and its inputs for each of the texts and photos alone."""
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**config)).eval()
    model.save_pretrained(folder)
    siglip = name.startswith("Siglip")
    tokenizer = transformers.BertTokenizer(
        vocab={word: index for index, word in enumerate(WORDS)},
        model_input_names=["input_ids"] if siglip else ["input_ids", "attention_mask"],
    )
    tokenizer.save_pretrained(folder)
    processor = {"image_processor_type": "ViTImageProcessor", "size": 32}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    padding = {"padding": "max_length", "max_length": 16} if siglip else {}
    return model, {
        "text": [tokenizer(text, return_tensors="pt", **padding) for text in TEXTS],
        "image": [AutoImageProcessor.from_pretrained(folder)(photo, return_tensors="pt") for photo in PHOTOS],
    }


@pytest.mark.skipif(not linear.suits(torch.zeros(1)), reason="oneDNN's linear layers are used only on x86")
@pytest.mark.parametrize("family", ["ViT", "DeiT", "Dinov2"])
async def test_a_vision_transformer_runs_with_onednn_and_answers_as_before(
    tmp_path, monkeypatch, caplog, family
):
    monkeypatch.setattr(encoders, "_LEAST_WIDTH", 0)
    caplog.set_level("INFO")
    model, inputs = saved(tmp_path, f"{family}ForImageClassification", **IMAGE_TOWER, initializer_range=0.3)
    answer = await run(await load(tmp_path), image=rows(*map(encoded, PHOTOS)))
    assert "m runs with oneDNN's linear layers" in caplog.text
    with torch.inference_mode():
        alone = [model(**each).logits[0].softmax(-1) for each in inputs["image"]]
    np.testing.assert_allclose(answer["probs"], alone, atol=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")  # torch's own
async def test_dinov2_runs_in_int8_on_images_of_another_size_than_it_was_trained_on(tmp_path):
    sizes = IMAGE_TOWER | {"hidden_size": 32, "image_size": 80}
    model, inputs = saved(tmp_path, "Dinov2Model", **sizes, initializer_range=0.1)
    runner = await load(tmp_path, precision="int8", batching={"maxBatchSize": 4})
    with torch.inference_mode():
        alone = [model(**each).pooler_output[0] for each in inputs["image"]]
    np.testing.assert_allclose(await embeddings(runner, "image"), alone, atol=0.1)


async def embeddings(runner, kind):
    values = TEXTS if kind == "text" else map(encoded, PHOTOS)
    return (await run(runner, **{kind: rows(*values)}))["embedding"]


@pytest.mark.parametrize(
    ("name", "config", "kind", "output"),
    [
        ("CLIPVisionModelWithProjection", IMAGE_TOWER | {"projection_dim": 6}, "image", "image_embeds"),
        ("CLIPTextModelWithProjection", TEXT_TOWER | {"projection_dim": 6}, "text", "text_embeds"),
        ("CLIPVisionModel", IMAGE_TOWER, "image", "pooler_output"),
        ("CLIPTextModel", TEXT_TOWER, "text", "pooler_output"),
        ("SiglipTextModel", TEXT_TOWER, "text", "pooler_output"),
    ],
)
async def test_a_tower_keeps_its_own_pooling_and_projection(tmp_path, name, config, kind, output):
    model, inputs = saved(tmp_path, name, **config)
    expected = torch.cat([model(**each)[output] for each in inputs[kind]]).detach()
    np.testing.assert_allclose(
        await embeddings(await load(tmp_path, task="embed"), kind), expected, atol=1e-4
    )


@pytest.mark.parametrize("name", ["CLIPModel", "SiglipModel"])
@pytest.mark.parametrize("kind", ["text", "image"])
async def test_a_model_of_two_towers_embeds_the_input_that_the_manifest_names(tmp_path, name, kind):
    if (name, kind, transformers.__version__) == ("SiglipModel", "text", "5.0.0"):
        pytest.skip("this transformers opens no tokenizer for SigLIP without sentencepiece")
    model, inputs = saved(tmp_path, name, text_config=TEXT_TOWER, vision_config=IMAGE_TOWER)
    features = getattr(model, f"get_{kind}_features")
    expected = torch.cat([features(**each).pooler_output for each in inputs[kind]]).detach()
    runner = await load(tmp_path, inputs=[{"name": kind}])
    np.testing.assert_allclose(await embeddings(runner, kind), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, r"choose with `inputs: \[\{name: text\}\]`"),
        ({"inputs": [{"name": "text"}, {"name": "image"}]}, "list the model once for each"),
        ({"task": "raw"}, "list them all"),
        ({"task": "classify"}, "not made for `task: classify`; use `task: embed`"),
    ],
)
async def test_a_model_of_two_towers_is_never_ready_without_a_choice(tmp_path, fields, cause):
    saved(tmp_path, "CLIPModel", text_config=TEXT_TOWER, vision_config=IMAGE_TOWER)
    with pytest.raises(LoadError, match=cause):
        await load(tmp_path, **fields)


async def test_clip_in_sentence_transformers_embeds_both_and_opens_no_file_that_a_text_names(tmp_path):
    from sentence_transformers import SentenceTransformer

    base, folder = tmp_path / "base", tmp_path / "saved"
    saved(base, "CLIPModel", text_config=TEXT_TOWER, vision_config=IMAGE_TOWER)
    library = SentenceTransformer(str(base))
    library.save(str(folder), create_model_card=False)
    for kind, values in (("image", PHOTOS), ("text", TEXTS)):
        runner = await load(folder, inputs=[{"name": kind}])
        np.testing.assert_allclose(await embeddings(runner, kind), library.encode(values), atol=1e-4)
    PHOTOS[0].save(tmp_path / "private.png")
    with pytest.raises(InvalidError, match="is not opened"):
        await run(runner, text=rows(str(tmp_path / "private.png")))


DEEP = {
    "16-bit PNG": encoded(GREY.astype(np.uint16) * 257),
    "16-bit TIFF": encoded(GREY.astype(np.uint16) * 257, "TIFF"),
    "big-endian TIFF": encoded((GREY.astype(np.uint16) * 257).astype(">u2"), "TIFF"),
    "32-bit TIFF of 8 bits": encoded(GREY.astype(np.int32), "TIFF"),
    "32-bit TIFF of 16 bits": encoded(GREY.astype(np.int32) * 257, "TIFF"),
    "32-bit TIFF": encoded((GREY / 255 * (2**31 - 1)).astype(np.int32), "TIFF"),
    "floats to 1": encoded(GREY.astype(np.float32) / 255, "TIFF"),
    "floats to 255": encoded(GREY.astype(np.float32), "TIFF"),
    "white is zero": encoded((255 - GREY).astype(np.uint16) * 257, "TIFF", tiffinfo={262: 0}),
    "alpha": encoded(Image.fromarray(GREY).convert("LA")),
    "palette": encoded(Image.fromarray(GREY).convert("P"), transparency=0),
    "CMYK": encoded(Image.fromarray(GREY).convert("CMYK"), "TIFF"),
}


@pytest.mark.parametrize("kind", DEEP)
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_an_image_of_any_depth_is_the_same_picture_in_8_bits(kind, mode):
    np.testing.assert_array_equal(decoded(DEEP[kind], mode), Image.fromarray(GREY).convert(mode))


def test_a_dark_16_bit_image_stays_dark():
    assert np.asarray(decoded(encoded(GREY.astype(np.uint16)), "L")).max() == 1


@pytest.mark.parametrize(
    "values", [np.int32([[-1000, 3000]]), np.float32([[np.nan, 1]]), np.float32([[-1, 1]])]
)
def test_an_image_whose_black_and_white_are_unknown_is_refused(values):
    with pytest.raises(InvalidError, match="scale it to 8 or 16 unsigned bits"):
        decoded(encoded(values, "TIFF"), "RGB")


async def test_a_classifier_gives_one_answer_for_every_depth(tmp_path):
    vit(tmp_path)
    probs = (await run(await load(tmp_path), image=rows(encoded(GREY), *DEEP.values())))["probs"]
    np.testing.assert_allclose(probs, np.broadcast_to(probs[0], probs.shape), atol=1e-5)


TIMM = "timm/resnet18.a1_in1k"
TIMM_ALONE = f"""
import sys, timm, torch, PIL.Image
model = timm.create_model("hf-hub:{TIMM}", pretrained=True, num_classes=1000).eval()
timm.models.save_for_hf(model, sys.argv[2], safe_serialization=True)
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
with torch.inference_mode():
    pixels = transform(PIL.Image.open(sys.argv[1]).convert("RGB"))[None]
    features = model.forward_head(model.forward_features(pixels), pre_logits=True)
    print([model(pixels).softmax(-1).tolist(), features.tolist()])
"""


def test_a_timm_model_classifies_and_embeds_as_timm_does(tmp_path):
    python = Path(os.environ.get("TOOLS_DIR", ROOT / ".tools")).resolve() / "timm/bin/run-python"
    if not python.exists():
        unavailable("timm is not installed; install micromamba and run hack/timm")
    photo = EXAMPLES / "photos/cat.jpg"
    probs, features = json.loads(subprocess.check_output([python, "-c", TIMM_ALONE, photo, tmp_path]))
    models = [
        {"name": "labels", "uri": f"hf://{TIMM}"},
        {"name": "saved", "uri": str(tmp_path)},  # as after fine-tuning
        {"name": "features", "uri": f"hf://{TIMM}", "task": "embed"},
    ]
    manifest = service({"models": models, "combine": {"method": "all"}})
    with serve(manifest, command=(python, "-m", "ensemblectl")) as served:
        answer = served.infer({"image": rows(photo.read_bytes())})
        labels = served.http.get(served.model_url).json()["outputs"][0]["labels"]
    np.testing.assert_allclose(answer["labels.probs"], probs, atol=1e-5)
    np.testing.assert_allclose(answer["saved.probs"], probs, atol=1e-5)
    np.testing.assert_allclose(answer["features.embedding"], features, atol=1e-4)
    assert "cat" in labels[np.argmax(probs)]


@pytest.mark.skipif(importlib.util.find_spec("timm") is not None, reason="timm is installed")
async def test_without_timm_the_error_says_how_to_install_it(tmp_path):
    config = {"architecture": "resnet18", "num_classes": 1000, "pretrained_cfg": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(LoadError, match=r"pip install 'ensemble-serving\[timm\]'"):
        await load(tmp_path)
