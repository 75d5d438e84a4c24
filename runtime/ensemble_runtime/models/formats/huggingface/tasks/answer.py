"""`task: answer`: the span of a context that answers a question.

transformers has no pipeline for it since version 5. Its choice of a span remains in the one for documents.
"""

import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.pipelines.document_question_answering import select_starts_ends

from ensemble_runtime.errors import InvalidError
from ensemble_runtime.models.formats.huggingface import text
from ensemble_runtime.models.formats.huggingface.pretrained import Pretrained
from ensemble_runtime.models.formats.huggingface.tasks.task import per_row, setting
from ensemble_runtime.models.formats.huggingface.tasks.tokens import TokenTask, document, sequences_of
from ensemble_runtime.tensors import Array, strings

# In tokens, as such models are usually trained.
_WINDOW = 384
_OVERLAP = 128


class _Span(NamedTuple):
    score: float = 0.0
    start: int = 0  # in characters
    end: int = 0


class Answer(TokenTask):
    inputs = (per_row("question", broadcast=True), per_row("context", broadcast=True))
    settings = (setting("max_answer_len", 15), setting("handle_impossible_answer", False))
    outputs = (
        per_row("answer"),
        per_row("start", "INT64"),
        per_row("end", "INT64"),
        per_row("score", "FP32"),
    )

    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__(pretrained)
        self._window = min(self.most_tokens, _WINDOW)
        self._overlap = min(self._window // 3, _OVERLAP)
        self._context_place = 1 if self.tokenizer.padding_side == "right" else 0  # XLNet reads it first
        # A call with other settings changes the tokenizer, which another instance may be using.
        self._counter = copy.deepcopy(self.tokenizer)

    def forward(self, values: Mapping[str, Any]) -> torch.Tensor:
        result = self.pretrained.tensors(values)
        return torch.stack([result["start_logits"], result["end_logits"]], -1).float()

    def examples(self, rows: int) -> Sequence[Array]:
        return [strings(text.examples(rows, self._window // 3, seed), [rows]) for seed in (0, 1)]

    def run(
        self, questions: Array, contexts: Array, max_answer_len: int, handle_impossible_answer: bool
    ) -> Sequence[Array]:
        if not 1 <= max_answer_len <= self._window:
            raise InvalidError(f"max_answer_len must be from 1 to {self._window}")
        passages = list(map(document, contexts))
        windows = list(map(self._windows, map(document, questions), passages))
        logits = self.logits(itertools.chain(*map(sequences_of, windows)))
        best = []
        for own in windows:
            found = [self._read(window, next(logits), max_answer_len) for window in own.encodings]
            spans = [span for span, _ in found]
            if handle_impossible_answer:  # there is no answer only if no window has one
                spans.append(_Span(min(none for _, none in found)))
            best.append(max(spans, key=lambda span: span.score))
        answers = [passage[span.start : span.end] for passage, span in zip(passages, best, strict=True)]
        scores, starts, ends = zip(*best, strict=True)
        return [
            strings(answers, [len(answers)]),
            np.array(starts, np.int64),
            np.array(ends, np.int64),
            np.array(scores, np.float32),
        ]

    def _windows(self, question: str, context: str) -> Any:
        most = self._window // 3  # each window repeats the question, and must have room to advance
        if not 0 < len(self._counter.tokenize(question)) <= most:
            raise InvalidError(f"a question must have from 1 to {most} tokens")
        pair = (question, context) if self._context_place else (context, question)
        return self.tokenizer(
            [pair],
            truncation="only_second" if self._context_place else "only_first",
            max_length=self._window,
            stride=self._overlap,
            return_overflowing_tokens=True,
            return_attention_mask=True,
        )

    def _read(self, window: Any, logits: Array, max_answer_len: int) -> tuple[_Span, float]:
        """The best span of a window, widened to whole words, and the score of there being none."""
        place = self._context_place
        excluded = [
            sequence != place and token != self.tokenizer.cls_token_id
            for sequence, token in zip(window.sequence_ids, window.ids, strict=True)
        ]
        starts, ends, scores, none = select_starts_ends(
            logits[None, :, 0],
            logits[None, :, 1],
            np.array([excluded], np.int64),
            None,  # type: ignore[arg-type]
            handle_impossible_answer=True,
            max_answer_len=max_answer_len,
        )
        if not len(scores) or {window.sequence_ids[starts[0]], window.sequence_ids[ends[0]]} != {place}:
            return _Span(), none
        start, _ = window.word_to_chars(window.word_ids[starts[0]], place)
        _, end = window.word_to_chars(window.word_ids[ends[0]], place)
        return _Span(float(scores[0]), start, end), none
