"""`task: transcribe`: the words in a recording, from transformers' speech-recognition pipeline."""

import io
import wave
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from transformers.pipelines.automatic_speech_recognition import AutomaticSpeechRecognitionPipeline

from ensemble_runtime.errors import InvalidError
from ensemble_runtime.models.formats.huggingface.pretrained import Pretrained
from ensemble_runtime.models.formats.huggingface.tasks.pipelines import Job, PipelineTask
from ensemble_runtime.models.formats.huggingface.tasks.task import per_row, setting
from ensemble_runtime.models.formats.huggingface.tasks.writing import CHECKPOINTS, must_write_alone
from ensemble_runtime.models.media.audio import decoded
from ensemble_runtime.tensors import Array, strings

_SHORTEST_SECONDS = 0.05  # no word is as short, and a model's convolutions may not fit in less
_WINDOW_SECONDS = 30  # Whisper's. A CTC model has none, but its attention grows with the square of the length


class Transcribe(PipelineTask):
    inputs = (per_row("audio"),)
    outputs = (per_row("text"),)

    def __init__(self, pretrained: Pretrained) -> None:
        model = pretrained.model
        extractor = pretrained.feature_extractor
        pipeline = AutomaticSpeechRecognitionPipeline(
            model=model, feature_extractor=extractor, tokenizer=pretrained.tokenizer, device=model.device
        )
        super().__init__(pipeline, pretrained.setup)
        if must_write_alone(pretrained):
            self.stop_sharing()
        self._rate = extractor.sampling_rate
        self._is_whisper = pipeline.type == "seq2seq_whisper"
        self._generates = pipeline.type != "ctc"
        tokens = getattr(model.generation_config, "lang_to_id", {}) if self._is_whisper else {}
        self._languages = [token.strip("<|>") for token in tokens]
        if self._languages:
            self.settings = (setting("language", ""), setting("task", ""))

    def examples(self, rows: int) -> Sequence[Array]:
        """Silence, since a model may find no end of words in noise."""
        return [strings([_silence(self._rate, 1 + row / 10) for row in range(rows)], [rows])]

    def run(self, files: Array, language: str = "", task: str = "") -> Sequence[Array]:
        if language and language not in self._languages:
            raise InvalidError(f"unknown language {language!r:.80}; use one of {' '.join(self._languages)}")
        if task not in ("", "transcribe", "translate"):
            raise InvalidError("task must be 'transcribe' or 'translate'")
        settings = {name: value for name, value in {"language": language, "task": task}.items() if value}
        outputs: list[dict[int, Any]] = [{} for _ in files]
        jobs = (job for row, file in enumerate(files) for job in self._jobs(row, file, settings))
        for (row, chunk), output in self.forward(jobs):
            outputs[row][chunk] = output
        texts = [
            self.pipeline.postprocess([own[chunk] for chunk in sorted(own)])["text"] if own else ""
            for own in outputs
        ]
        return [strings(texts, [len(texts)])]

    def _jobs(self, row: int, file: bytes, settings: dict[str, str]) -> Iterator[Job]:
        samples = decoded(file, self._rate)
        seconds = len(samples) / self._rate
        if seconds < _SHORTEST_SECONDS:
            return
        is_long = seconds > _WINDOW_SECONDS
        keywords: dict[str, Any] = {**settings, "stopping_criteria": CHECKPOINTS} if self._generates else {}
        if self._is_whisper and is_long:  # its timestamps tell it where to go on from
            keywords["return_timestamps"] = True
        chunk_seconds = _WINDOW_SECONDS if is_long and not self._generates else 0
        for chunk, inputs in enumerate(self.pipeline.preprocess(samples, chunk_seconds)):
            yield Job((row, chunk), inputs, keywords)


def _silence(rate: int, seconds: float) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes(np.zeros(int(rate * seconds), np.int16).tobytes())
    return file.getvalue()
