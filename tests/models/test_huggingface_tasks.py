"""Each task on a tiny random model, against transformers for each row alone. See also tests/pretrained."""

import json
import string

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from ensemble_runtime.errors import DeadlineError, InvalidError, LoadError
from ensemble_runtime.models.formats.huggingface.architectures import task_of
from ensemble_runtime.models.running import watchdog
from tests.models.loading import described, load, rows, run
from tests.models.networks import SMALL, bert, edit_config, encoded
from tests.models.recordings import recording, tone

LONG = "a good film indeed a bad unknown film " * 30
TEXTS = ["a good film " * 9, "bad", "", LONG, "good é good indeed"]
TAGS = dict(enumerate(["O", "B-X", "I-X", "B-Y"]))
NLI = {"id2label": dict(enumerate(["contradiction", "neutral", "entailment"]))}
NLI["label2id"] = {name: number for number, name in NLI["id2label"].items()}


def pipeline(task, folder, **options):
    return transformers.pipeline(task, str(folder), device="cpu", **options)


def assert_same(ours, theirs):
    """Lists of dicts with a `score`."""
    assert ours == [each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in theirs]


@pytest.fixture
def calls():
    """The rows in each call of the outermost model of a class."""

    def watch(kind):
        def record(module, _, outputs):
            if type(module).__name__ == kind:
                seen.append(len(outputs["logits"]))

        handles.append(torch.nn.modules.module.register_module_forward_hook(record))
        return seen

    seen, handles = [], []
    yield watch
    for handle in handles:
        handle.remove()


@pytest.mark.parametrize(
    ("architecture", "task"),
    [
        ("WhisperForConditionalGeneration", "transcribe"),
        ("GPT2LMHeadModel", "generate"),
        ("OwnForCausalLM", "generate"),
        ("BertForMaskedLM", "embed"),
        ("LayoutLMv3ForTokenClassification", "raw"),
        ("Wav2Vec2ForAudioFrameClassification", "raw"),
    ],
)
def test_the_class_shows_the_task(architecture, task):
    assert task_of(architecture) == task


@pytest.mark.parametrize(
    "fields", [{"inputs": [{"name": "input_ids"}]}, {"outputs": [{"name": "logits"}]}], ids=["in", "out"]
)
async def test_a_manifest_that_lists_raw_tensors_keeps_raw(tmp_path, fields):
    bert(tmp_path, "BertForTokenClassification")
    signature = (await load(tmp_path, **fields)).signature
    assert (signature.inputs[0].name, signature.outputs[0].name) == ("input_ids", "logits")


async def test_tag_equals_the_pipeline_also_on_long_and_empty_texts(tmp_path, calls):
    bert(tmp_path, "BertForTokenClassification", id2label=TAGS)
    edit_config(tmp_path, "tokenizer_config.json", model_max_length=64)
    plain = pipeline("token-classification", tmp_path, aggregation_strategy="first", stride=16)
    expected = [plain(text) for text in TEXTS]
    assert expected[3][-1]["end"] > len(LONG) - 50
    runner = await load(tmp_path)
    seen = calls("BertForTokenClassification")
    answer = await run(runner, text=rows(*TEXTS))
    assert max(seen) > 1
    for ours, theirs in zip(answer["entities"], expected, strict=True):
        assert_same(json.loads(ours), theirs)
    for text, cause in [("a " * 50_001, "100,000 characters"), (b"\xff", "not UTF-8")]:
        with pytest.raises(InvalidError, match=cause):
            await run(runner, text=rows(text))


async def test_inputs_are_renamed_and_a_setting_gets_another_default_independently(tmp_path):
    bert(tmp_path, "BertForTokenClassification")
    runner = await load(
        tmp_path, inputs=[{"name": "aggregation_strategy", "default": "max"}, {"name": "story"}]
    )
    assert {t.name: t.default for t in runner.signature.inputs} == {
        "story": None,
        "aggregation_strategy": "max",
    }
    with pytest.raises(LoadError, match="aggregation_strategy must be one of"):
        await load(tmp_path, inputs=[{"name": "aggregation_strategy", "default": "all"}])


@torch.inference_mode()
def best_span(model, tokenizer, question, context):
    """By trying every span of every window."""
    windows = tokenizer(
        question, context, truncation="only_second", max_length=64, stride=21, return_overflowing_tokens=True
    )
    spans = []
    for window in windows.encodings:
        output = model(torch.tensor([window.ids]), token_type_ids=torch.tensor([window.type_ids]))
        places = [place for place, sequence in enumerate(window.sequence_ids) if sequence == 1]
        starts, ends = (logits[0, [0, *places]].softmax(0)[1:] for logits in output.values())
        spans += [
            (
                float(starts[first] * ends[last]),
                window.offsets[places[first]][0],
                window.offsets[places[last]][1],
            )
            for first in range(len(places))
            for last in range(first, min(first + 15, len(places)))
        ]
    return max(spans, key=lambda span: span[0], default=(0, 0, 0))


async def test_answer_is_the_best_span_of_any_window(tmp_path):
    saved = bert(tmp_path, "BertForQuestionAnswering")
    runner = await load(tmp_path)
    answer = await run(runner, question=rows(*["a film"] * len(TEXTS)), context=rows(*TEXTS))
    for row, context in enumerate(TEXTS):
        score, start, end = best_span(*saved, "a film", context)
        expected = {"answer": context[start:end].encode(), "start": start, "end": end}
        assert {name: array[row] for name, array in answer.items()} == expected | {
            "score": pytest.approx(score, abs=1e-5)
        }
    for question in (" ", "good " * 22):
        with pytest.raises(InvalidError, match="from 1 to 21 tokens"):
            await run(runner, question=rows(question), context=rows(LONG))
    only_score = await load(tmp_path, outputs=[{"name": "score"}])
    alone = await run(only_score, question=rows("a film"), context=rows(TEXTS[0]))
    assert alone == {"score": pytest.approx(answer["score"][:1], abs=1e-5)}


@pytest.mark.parametrize("multi_label", [False, True])
async def test_zero_shot_scores_each_rows_own_labels_in_their_order(tmp_path, multi_label):
    bert(tmp_path, **NLI)
    texts = ["a good film", "bad " * 20, "indeed"]
    labels = [["good", "bad", "a film"], ["bad", "", ""], ["film", "good", ""]]
    runner = await load(tmp_path)
    padded = np.stack([rows(*own) for own in labels])
    scores = (await run(runner, text=rows(*texts), labels=padded, multi_label=multi_label))["scores"]
    plain = pipeline("zero-shot-classification", tmp_path)
    for text, own, ours in zip(texts, labels, scores, strict=True):
        ranked = plain(text, list(filter(None, own)), multi_label=multi_label)
        by_label = dict(zip(ranked["labels"], ranked["scores"], strict=True))
        np.testing.assert_allclose(ours, [by_label.get(label, 0) for label in own], atol=1e-5)
    for text, label, cause in [("good", "", "from 1 to 1,000 labels"), (LONG, "bad", "options.truncate")]:
        with pytest.raises(InvalidError, match=cause):
            await run(runner, text=rows(text), labels=rows(label)[None])


async def test_detect_equals_the_pipeline_on_images_of_mixed_sizes(tmp_path, calls):
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"]
    )
    sizes = {f"{side}_{name}": 1 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=16, num_queries=5, init_std=0.5, **sizes
    )
    transformers.DetrForObjectDetection(config).save_pretrained(tmp_path)
    settings = {
        "image_processor_type": "DetrImageProcessor",
        "size": {"shortest_edge": 32, "longest_edge": 64},
    }
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    source = np.random.default_rng(0)
    shapes = [(40, 60), (90, 50), (80, 120), (30, 30)]  # the first and the third are scaled to one size
    photos = [Image.fromarray(source.integers(256, size=(*shape, 3), dtype=np.uint8)) for shape in shapes]
    plain = pipeline("object-detection", tmp_path)
    expected = [plain(photo, threshold=0) for photo in photos]
    runner = await load(tmp_path)
    seen = calls("DetrForObjectDetection")
    answer = await run(runner, image=rows(*map(encoded, photos)), threshold=np.float32(0))
    assert sorted(seen) == [1, 1, 2]
    for ours, theirs in zip(answer["objects"], expected, strict=True):
        assert len(theirs) == 5
        assert_same(json.loads(ours), theirs)
    assert (await run(runner, image=rows(encoded(photos[0])), threshold=np.float32(1)))["objects"][0] == b"[]"


def speech_model(tmp_path):
    torch.manual_seed(0)
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase]
    (tmp_path / "vocab.json").write_text(json.dumps({letter: index for index, letter in enumerate(letters)}))
    convolutions = {"conv_dim": [16, 16], "conv_stride": [40, 20], "conv_kernel": [40, 20]}
    config = transformers.Wav2Vec2Config(
        vocab_size=len(letters), initializer_range=0.3, **SMALL, **convolutions
    )
    model = transformers.Wav2Vec2ForCTC(config)
    model.save_pretrained(tmp_path)
    transformers.Wav2Vec2CTCTokenizer(str(tmp_path / "vocab.json")).save_pretrained(tmp_path)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    return model


async def test_a_ctc_model_transcribes_as_the_pipeline_does_short_long_and_empty(tmp_path):
    speech_model(tmp_path)
    source = np.random.default_rng(0)
    sounds = [np.float32(source.normal(0, 0.1, seconds * 16_000)) for seconds in (1, 2, 95, 1)]
    plain = pipeline("automatic-speech-recognition", tmp_path)
    expected = [plain(sound, chunk_length_s=30 if len(sound) > 1e6 else 0)["text"] for sound in sounds]
    assert len(set(expected)) == 4
    answer = await run(await load(tmp_path), audio=rows(*map(recording, [*sounds, tone(0), tone(0.01)])))
    assert [text.decode() for text in answer["text"]] == [*expected, "", ""]


@pytest.mark.parametrize(("precision", "most_rows"), [("native", 1), ("bf16", 2)])
async def test_in_half_precision_recordings_share_a_call_only_if_asked_to(
    tmp_path, monkeypatch, calls, precision, most_rows
):
    monkeypatch.setattr("ensemble_runtime.models.formats.huggingface.pretrained.widen", lambda *_: None)
    speech_model(tmp_path).bfloat16().save_pretrained(tmp_path)
    runner = await load(tmp_path, precision=precision)
    seen = calls("Wav2Vec2ForCTC")
    await run(runner, audio=rows(recording(tone(1)), recording(tone(1, 880))))
    assert max(seen) == most_rows


async def test_a_folder_without_its_processor_or_with_only_an_adapter_says_what_to_save(tmp_path):
    speech_model(tmp_path)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(LoadError, match="save the processor beside the model"):
        await load(tmp_path)
    (tmp_path / "config.json").rename(tmp_path / "adapter_config.json")
    with pytest.raises(LoadError, match="merge_and_unload"):
        await load(tmp_path)


def language_model(folder, kind, **saved):
    words = ["<unk>", "<end>", *string.ascii_lowercase]
    tokenizer = transformers.BertTokenizer(
        vocab={word: index for index, word in enumerate(words)}, unk_token="<unk>"
    )
    backend = tokenizer.backend_tokenizer
    backend.post_processor = None
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    torch.manual_seed(0)
    ids = {"vocab_size": len(words), "bos_token_id": 1, "eos_token_id": 1}
    if kind == "t5":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(**sizes, **ids, decoder_start_token_id=0, initializer_factor=2.0)
        model = transformers.T5ForConditionalGeneration(config)
    else:
        config = transformers.GPT2Config(
            n_embd=16, n_layer=1, n_head=2, n_positions=32, initializer_range=0.5, **ids
        )
        model = transformers.GPT2LMHeadModel(config)
    model.generation_config.update(**saved)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval(), tokenizer


PROMPTS = ["a", "b c d e f g", "z y", "q q r", "k l m n o p q r s t u v w x y z a b c d e f g h i j", "c d"]


@pytest.mark.parametrize(
    ("kind", "saved", "most_rows"),
    [
        ("gpt2", {}, 5),  # the long prompt has less room, and runs apart
        ("gpt2", {"repetition_penalty": 5.0}, 5),
        ("gpt2", {"min_length": 5}, 2),  # it would count padding, so only equal lengths share a call
        ("t5", {"num_beams": 2, "no_repeat_ngram_size": 2}, 12),
    ],
)
async def test_generate_equals_each_prompt_alone_with_the_saved_settings(
    tmp_path, calls, kind, saved, most_rows
):
    model, tokenizer = language_model(tmp_path, kind, **saved)
    expected = []
    for prompt in PROMPTS:
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        start = 1 if kind == "t5" else ids.shape[1]
        tokens = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=min(12, 32 - start))
        expected.append(tokenizer.decode(tokens[0, start:], skip_special_tokens=True))
    assert len(set(expected)) > 3
    runner = await load(tmp_path)
    seen = calls(type(model).__name__)
    answer = await run(runner, text=rows(*PROMPTS), max_new_tokens=12)
    assert [text.decode() for text in answer["text"]] == expected
    assert max(seen) == most_rows


async def test_a_request_chooses_how_tokens_are_picked(tmp_path):
    model, tokenizer = language_model(tmp_path, "gpt2")
    runner = await load(tmp_path)

    def plain(prompt, **settings):
        tokens = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
        new = model.generate(**tokens, max_new_tokens=5, **settings)[0, tokens.input_ids.shape[1] :]
        return tokenizer.decode(new, skip_special_tokens=True)

    async def served(**settings):
        answer = await run(runner, text=rows(*PROMPTS), max_new_tokens=5, **settings)
        return [text.decode() for text in answer["text"]]

    greedy = list(map(plain, PROMPTS))
    assert await served(num_beams=3) == [plain(prompt, num_beams=3) for prompt in PROMPTS] != greedy
    penalised = [plain(prompt, repetition_penalty=5.0) for prompt in PROMPTS]
    assert await served(repetition_penalty=np.float32(5)) == penalised != greedy
    for narrow in ({"top_k": 1}, {"top_p": np.float32(0.001)}):
        assert await served(do_sample=True, temperature=np.float32(9), **narrow) == greedy
    assert await served(temperature=np.float32(0)) == greedy
    for name, value in [("num_beams", 9), ("top_k", -1), ("top_p", np.float32(2))]:
        with pytest.raises(InvalidError, match=f"{name} must be from"):
            await served(**{name: value})


async def test_a_model_that_writes_from_an_image_takes_one(tmp_path, calls):
    decoder, tokenizer = language_model(tmp_path, "gpt2")
    encoder = transformers.ViTConfig(image_size=16, patch_size=8, initializer_range=0.5, **SMALL)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder.config)
    model = transformers.VisionEncoderDecoderModel(config).eval()
    model.encoder.pooler = None  # as TrOCR is saved
    model.generation_config.update(decoder_start_token_id=2, pad_token_id=1, eos_token_id=1)
    model.save_pretrained(tmp_path)
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    processor.save_pretrained(tmp_path)
    photos = [Image.new("RGB", (20, 30), colour) for colour in ("red", "blue", "white")]
    tokens = [model.generate(**processor(photo, return_tensors="pt"), max_length=32)[0] for photo in photos]
    expected = [tokenizer.decode(own[1:], skip_special_tokens=True) for own in tokens]
    assert len(set(expected)) > 1
    runner = await load(tmp_path)
    seen = calls("VisionEncoderDecoderModel")
    answer = await run(runner, image=rows(*map(encoded, photos)))
    assert [text.decode() for text in answer["text"]] == expected
    assert max(seen) == 3


async def test_a_speech_model_that_finds_no_end_of_words_is_warmed_up_in_a_few_steps(tmp_path, calls):
    _, tokenizer = language_model(tmp_path, "gpt2")
    sizes = {
        f"{side}_{name}": 1
        for side in ("encoder", "decoder")
        for name in ("num_hidden_layers", "num_attention_heads")
    }
    ids = {f"{name}_token_id": 1 for name in ("bos", "eos", "pad", "decoder_start")}
    config = transformers.MoonshineConfig(
        vocab_size=len(tokenizer), hidden_size=16, intermediate_size=16, **sizes, **ids
    )
    model = transformers.MoonshineForConditionalGeneration(config)
    model.generation_config.update(suppress_tokens=[1])
    model.save_pretrained(tmp_path)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    seen = calls("MoonshineForConditionalGeneration")
    runner = await load(tmp_path, batching={"maxBatchSize": 4})
    assert 0 < len(seen) < 10
    seen.clear()
    await run(runner, audio=rows(recording(tone(1))), max_new_tokens=12, num_beams=2)
    assert seen == [2] * 12
    for name, value in [("max_new_tokens", -1), ("num_beams", 9)]:
        with pytest.raises(InvalidError, match=f"{name} must be from"):
            await run(runner, audio=rows(recording(tone(1))), **{name: value})


@pytest.mark.parametrize(
    ("precision", "do_sample", "most_rows"), [("native", False, 1), ("native", True, 3), ("bf16", False, 3)]
)
async def test_in_half_precision_replies_share_a_call_only_if_sampled_or_asked_to(
    tmp_path, monkeypatch, calls, precision, do_sample, most_rows
):
    monkeypatch.setattr("ensemble_runtime.models.formats.huggingface.pretrained.widen", lambda *_: None)
    model, _ = language_model(tmp_path, "gpt2")
    model.bfloat16().save_pretrained(tmp_path)
    runner = await load(tmp_path, precision=precision)
    seen = calls("GPT2LMHeadModel")
    await run(runner, text=rows(*PROMPTS[:3]), max_new_tokens=2, do_sample=do_sample)
    assert (runner.signature.batched, max(seen)) == (True, most_rows)


async def test_a_chat_model_gets_the_text_as_a_users_message(tmp_path):
    _, tokenizer = language_model(tmp_path, "gpt2")
    tokenizer.chat_template = "u {{ messages[0].content }}{% if add_generation_prompt %} r{% endif %}"
    tokenizer.save_pretrained(tmp_path)
    runner = await load(tmp_path)
    by_hand, bare = (await run(runner, text=rows("u b c r", "b c"), chat=False))["text"]
    assert (await run(runner, text=rows("b c")))["text"][0] == by_hand != bare


async def test_a_model_that_was_saved_to_sample_does_so_and_is_still_batched(tmp_path):
    language_model(tmp_path, "gpt2", do_sample=True, temperature=2.0)
    runner = await load(tmp_path)
    assert described(runner.signature.inputs)["text"] == "BYTES [batch]"
    assert len(set((await run(runner, text=rows(*[""] * 8)))["text"])) > 1
    assert len(set((await run(runner, text=rows(*[""] * 8), do_sample=False))["text"])) == 1
    for inputs, cause in [
        ({"text": rows("a " * 32)}, "limit of 31 tokens"),
        ({"text": rows("a"), "max_new_tokens": 0}, "from 1 to 4,096"),
        ({"text": rows("a"), "temperature": np.float32(0)}, "set do_sample to false"),
    ]:
        with pytest.raises(InvalidError, match=cause):
            await run(runner, **inputs)


async def test_each_step_of_a_pass_shows_that_it_is_not_hung_and_none_follows_the_deadline(tmp_path, calls):
    language_model(tmp_path, "gpt2", suppress_tokens=[1])
    runner = await load(tmp_path)
    hung_at = set()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda *_: hung_at.update(watchdog.running.values())
    ):
        await run(runner, text=rows("a"), max_new_tokens=5)
    assert len(hung_at) == 5
    seen = calls("GPT2LMHeadModel")
    with pytest.raises(DeadlineError):
        await run(runner, seconds=-1, text=rows("a"))
    assert len(seen) == 1
