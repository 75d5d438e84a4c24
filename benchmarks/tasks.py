"""Each Hugging Face task, served with default settings, beside plain transformers at its best batch size.

Usage: python -m benchmarks.tasks. Both sides start from texts or files and end with the task's answers, which
are compared. The bare side gets its texts sorted by length; the server gets them one a request, shuffled.
"""

import io
from typing import Any

import av
import numpy as np
import transformers
from PIL import Image

from benchmarks.served import Work, by_length, main, photos, sentences
from ensemble_runtime.json_values import decode_values
from ensemble_runtime.tensors import Array, Tensors, strings
from tests.serving import EXAMPLES

_LABELS = ["errors", "numbers", "classes"]
_QUESTION = "What is evaluated first?"
_NEW_TOKENS = 32
_RATE = 16_000


def _texts(rows: Array) -> list[str]:
    return [row.decode() for row in rows]


def _work(name: str, *arguments: Any, **settings: Any) -> Work:
    return Work([f"hf://{name}"], *arguments, warms_up=False, **settings)


def _same_objects(answer: Tensors, expected: Any) -> None:
    (ours,) = answer.values()
    for found, right in zip(decode_values("answer", ours), expected, strict=True):
        assert [each | {"score": 0} for each in found] == [each | {"score": 0} for each in right]
        np.testing.assert_allclose([each["score"] for each in found], [e["score"] for e in right], atol=1e-3)


def _same_texts(answer: Tensors, expected: Any) -> None:
    assert _texts(next(iter(answer.values()))) == expected, (answer, expected)


def tag() -> Work:
    name = "dslim/bert-base-NER"
    pipeline: Any = transformers.pipeline("token-classification", name, aggregation_strategy="first")

    def bare(rows: Array) -> Any:
        return pipeline(_texts(rows), batch_size=len(rows))

    order = by_length(pipeline.tokenizer)
    return _work(name, "text", sentences()[:64], bare, (8, 16), order=order, check=_same_objects)


def answer() -> Work:
    """transformers has no pipeline for this task, so the bare side takes the best span of whole words."""
    name = "distilbert/distilbert-base-cased-distilled-squad"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(name)

    def bare(rows: Array) -> list[str]:
        texts = _texts(rows)
        tokens = tokenizer([_QUESTION] * len(texts), texts, padding=True, return_tensors="pt")
        result = model(**tokens)
        scores = result.start_logits.numpy()[:, :, None] + result.end_logits.numpy()[:, None]
        found = []
        for text, encoding, own in zip(texts, tokens.encodings, scores, strict=True):
            inside = np.array([place == 1 for place in encoding.sequence_ids])
            allowed = np.triu(np.tril(np.outer(inside, inside), 14))
            first, last = np.unravel_index(np.where(allowed, own, -np.inf).argmax(), own.shape)
            start, _ = encoding.word_to_chars(encoding.word_ids[first], 1)
            _, end = encoding.word_to_chars(encoding.word_ids[last], 1)
            found.append(text[start:end])
        return found

    passages = strings([b" ".join(some) for some in sentences()[:128].reshape(32, 4)], [32])
    settings = {"order": by_length(tokenizer), "shared": {"question": strings([_QUESTION], [1])}}
    return _work(name, "context", passages, bare, (4, 8), connections=32, check=_same_texts, **settings)


def zero_shot() -> Work:
    name = "cross-encoder/nli-MiniLM2-L6-H768"
    pipeline: Any = transformers.pipeline("zero-shot-classification", name)

    def bare(rows: Array) -> Array:
        found = pipeline(_texts(rows), _LABELS, batch_size=len(_LABELS) * len(rows))
        return np.array([[each["scores"][each["labels"].index(one)] for one in _LABELS] for each in found])

    settings = {"order": by_length(pipeline.tokenizer), "shared": {"labels": strings(_LABELS, [1, 3])}}
    fields = {"task": "zero-shot"}
    return _work(name, "text", sentences()[:32], bare, (4, 8), connections=32, fields=fields, **settings)


def detect() -> Work:
    name = "facebook/detr-resnet-50"
    pipeline: Any = transformers.pipeline("object-detection", name)

    def bare(rows: Array) -> Any:
        return pipeline([Image.open(io.BytesIO(row)) for row in rows], batch_size=len(rows))

    return _work(name, "image", photos(1).repeat(2), bare, (1, 2), connections=4, check=_same_objects)


def transcribe() -> Work:
    name = "openai/whisper-tiny"
    pipeline: Any = transformers.pipeline("automatic-speech-recognition", name)

    def samples(file: bytes) -> Array:
        resampler = av.AudioResampler("flt", "mono", _RATE)
        with av.open(io.BytesIO(file), "r") as container:
            frames = [each for frame in container.decode(audio=0) for each in resampler.resample(frame)]
        return np.concatenate([frame.to_ndarray()[0] for frame in frames])

    def bare(rows: Array) -> list[str]:
        return [each["text"] for each in pipeline(list(map(samples, rows)), batch_size=len(rows))]

    files = strings([(EXAMPLES / "speech/review.flac").read_bytes()] * 4, [4])
    return _work(name, "audio", files, bare, (1, 2, 4), connections=8, check=_same_texts)


def generate() -> Work:
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name)

    def bare(rows: Array) -> Any:
        tokens = tokenizer(_texts(rows), padding=True, return_tensors="pt")
        written = model.generate(**tokens, max_new_tokens=_NEW_TOKENS, pad_token_id=tokenizer.pad_token_id)
        return tokenizer.batch_decode(written[:, tokens.input_ids.shape[1] :], skip_special_tokens=True)

    settings = {"order": by_length(tokenizer), "shared": {"max_new_tokens": np.array(_NEW_TOKENS)}}
    return _work(name, "text", sentences()[:64], bare, (32, 64), check=_same_texts, **settings)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    tasks = (tag, answer, zero_shot, detect, transcribe, generate)
    main(__doc__, {task.__name__.replace("_", "-"): task for task in tasks}, seconds=1.5, pairs=3)
