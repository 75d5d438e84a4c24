"""Whisper into a sentiment model, and wav2vec2, against transformers' pipelines."""

import re

import numpy as np
import pytest
import transformers

from ensemble_runtime import Client
from ensemble_runtime.errors import InvalidError
from ensemble_runtime.models.media.audio import decoded
from tests.models.loading import load, rows, run
from tests.models.recordings import RATE, recording
from tests.serving import EXAMPLES, serve

pytestmark = pytest.mark.pretrained

REVIEW = EXAMPLES / "speech/review.flac"
SPEECH = decoded(REVIEW.read_bytes(), RATE)
WORDS = "the food was wonderful and we will come back next week"
LONG = np.concatenate([SPEECH, np.zeros(33 * RATE, np.float32), SPEECH])
SOUNDS = [SPEECH, LONG, SPEECH[: len(SPEECH) // 2], SPEECH[len(SPEECH) // 2 :]]


def words(text):
    return " ".join(re.findall(r"\w+", text.decode().lower()))


@pytest.fixture(scope="module")
def served():
    with serve(EXAMPLES / "speech/ensemble.yaml") as served:
        yield served


def test_callers_share_passes_and_each_gets_what_the_pipelines_give(served):
    with Client(served.url) as client:
        futures = [client.submit("speech", {"audio": recording(sound)}) for sound in SOUNDS]
        broken = client.submit("speech", {"audio": b"review.flac"})
        answers = [future.result() for future in futures]
        with pytest.raises(InvalidError, match="must be the bytes of a WAV"):
            broken.result()
    passes, count = served.batches("whisper")
    assert passes < count
    whisper = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny", device="cpu")
    sentiment = transformers.pipeline(
        "text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", device="cpu"
    )
    for sound, answer in zip(SOUNDS, answers, strict=True):
        text = whisper(sound, return_timestamps=sound is LONG)["text"]
        assert answer["text"][0].decode() == text
        assert answer["probs"].max() == pytest.approx(sentiment(text)[0]["score"], abs=1e-4)
    assert words(answers[1]["text"][0]).count("next week") == 2


def test_every_kind_of_file_gives_the_same_words(served):
    files = [
        REVIEW.read_bytes(),
        recording(SPEECH, "wav", 44_100, "stereo"),
        recording(SPEECH, "mp3", 22_050, "stereo"),
        recording(SPEECH, "ogg", 48_000),
        recording(SPEECH, "m4a", 44_100),
    ]
    answer = served.infer({"audio": rows(*files)}, parameters={"language": "en"})
    assert list(map(words, answer["text"])) == [WORDS] * len(files)
    assert (answer["probs"][:, 1] > 0.99).all()
    with pytest.raises(InvalidError, match="unknown language 'english'; use one of af am"):
        served.infer({"audio": rows(files[0])}, parameters={"language": "english"})


def test_whisper_takes_the_pipelines_settings(served):
    plain = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny", device="cpu")
    # Told that it hears French, it writes French unless it is to translate.
    texts = set()
    for task in ("transcribe", "translate"):
        settings = {"language": "fr", "task": task, "num_beams": 1, "max_new_tokens": 8}
        (text,) = served.infer({"audio": rows(REVIEW.read_bytes())}, parameters=settings)["text"]
        assert text.decode() == plain(SPEECH, generate_kwargs=settings)["text"]
        texts.add(text)
    assert len(texts) == 2


async def test_wav2vec2_equals_its_pipeline_though_padding_would_change_it():
    name = "facebook/wav2vec2-base-960h"
    sounds = [sound for sound in SOUNDS if sound is not LONG]
    answer = await run(await load({"name": "m", "uri": f"hf://{name}"}), audio=rows(*map(recording, sounds)))
    plain = transformers.pipeline("automatic-speech-recognition", name, device="cpu")
    assert [text.decode() for text in answer["text"]] == [plain(sound)["text"] for sound in sounds]
    assert "WONDERFUL" in answer["text"][0].decode()
