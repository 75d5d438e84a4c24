"""`task: transcribe`: the words in a recording, from transformers' speech-recognition pipeline."""

import io
import wave
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from transformers.pipelines.automatic_speech_recognition import AutomaticSpeechRecognitionPipeline

from ensemble_runtime import limits
from ensemble_runtime.errors import InvalidError
from ensemble_runtime.models.formats.huggingface.pretrained import Pretrained
from ensemble_runtime.models.formats.huggingface.tasks.pipelines import Job, PipelineTask
from ensemble_runtime.models.formats.huggingface.tasks.task import per_row, setting
from ensemble_runtime.models.formats.huggingface.tasks.writing import CHECKPOINTS, must_write_alone
from ensemble_runtime.models.media.audio import decoded
from ensemble_runtime.tensors import Array, strings

_SHORTEST_SECONDS = 0.05  # no word is as short, and a model's convolutions may not fit in less
_WINDOW_SECONDS = 30  # Whisper's. A CTC model has none, but its attention grows with the square of the length
_PROMPT_TOKENS = 4  # Whisper's: the start, the language, the task and whether to write timestamps


class Transcribe(PipelineTask):
    inputs = (per_row("audio"),)
    outputs = (per_row("text"),)
    quick = {"max_new_tokens": 2}  # even in silence, a model may find no end of words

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
        # A setting that is 0 or empty is left to the pipeline.
        if self._generates:
            self.settings = (setting("max_new_tokens", 0), setting("num_beams", 0))
        if self._languages:
            self.settings = (setting("language", ""), setting("task", ""), *self.settings)
        positions = getattr(model.config, "max_target_positions", None)
        self._most_tokens = positions - _PROMPT_TOKENS if positions else limits.NEW_TOKENS

    def examples(self, rows: int) -> Sequence[Array]:
        return [strings([_silence(self._rate, 1 + row / 10) for row in range(rows)], [rows])]

    def run(self, files: Array, **given: Any) -> Sequence[Array]:
        settings = {name: value for name, value in given.items() if value}
        self._check(**settings)
        outputs: list[dict[int, Any]] = [{} for _ in files]
        jobs = (job for row, file in enumerate(files) for job in self._jobs(row, file, settings))
        for (row, chunk), output in self.forward(jobs):
            outputs[row][chunk] = output
        texts = [
            self.pipeline.postprocess([own[chunk] for chunk in sorted(own)])["text"] if own else ""
            for own in outputs
        ]
        return [strings(texts, [len(texts)])]

    def _check(self, language: str = "", task: str = "", max_new_tokens: int = 0, num_beams: int = 0) -> None:
        if language and language not in self._languages:
            raise InvalidError(f"unknown language {language!r:.80}; use one of {' '.join(self._languages)}")
        if task not in ("", "transcribe", "translate"):
            raise InvalidError("task must be 'transcribe' or 'translate'")
        if not 0 <= max_new_tokens <= self._most_tokens:
            raise InvalidError(f"max_new_tokens must be from 0 to {self._most_tokens:,}")
        if not 0 <= num_beams <= limits.BEAMS:
            raise InvalidError(f"num_beams must be from 0 to {limits.BEAMS}")

    def _jobs(self, row: int, file: bytes, settings: dict[str, Any]) -> Iterator[Job]:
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
