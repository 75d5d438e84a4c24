"""`task: tag`: the entities in a text, as transformers' token-classification pipeline groups them."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from transformers.pipelines.token_classification import AggregationStrategy, TokenClassificationPipeline

from ensemble_runtime.errors import InvalidError, listed
from ensemble_runtime.json_values import encode_values
from ensemble_runtime.models.formats.huggingface import text
from ensemble_runtime.models.formats.huggingface.pretrained import Pretrained
from ensemble_runtime.models.formats.huggingface.tasks.task import per_row, setting
from ensemble_runtime.models.formats.huggingface.tasks.tokens import (
    Encoded,
    TokenTask,
    document,
    sequences_of,
)
from ensemble_runtime.tensors import Array, strings

_STRATEGIES = ("simple", "first", "average", "max")
_WINDOW = 512  # for a model that states no limit
_OVERLAP = 128

warnings.filterwarnings("ignore", "Tokenizer does not support real words")


class Tag(TokenTask):
    inputs = (per_row("text"),)
    outputs = (per_row("entities", "JSON"),)

    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__(pretrained)
        model = pretrained.model
        self._pipeline = TokenClassificationPipeline(
            model=model, tokenizer=self.tokenizer, device=model.device
        )
        self._window = self.most_tokens if self.most_tokens < text.NO_LIMIT else _WINDOW
        # `first` keeps words whole. But where tokens do not show words, it takes all between spaces for one.
        shows_words = getattr(self.tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None)
        self.settings = (setting("aggregation_strategy", "first" if shows_words else "simple"),)

    def examples(self, rows: int) -> Sequence[Array]:
        return [strings(text.examples(rows, self._window), [rows])]

    def run(self, texts: Array, aggregation_strategy: str) -> Sequence[Array]:
        if aggregation_strategy not in _STRATEGIES:
            raise InvalidError(f"aggregation_strategy must be one of {listed(_STRATEGIES)}")
        strategy = AggregationStrategy(aggregation_strategy)
        sentences = list(map(document, texts))
        windows = list(map(self._windows, sentences))
        logits = self.logits(itertools.chain(*windows))
        entities: list[Any] = [
            self._pipeline.postprocess([_output(sentence, each, next(logits)) for each in own], strategy)
            if own
            else []
            for sentence, own in zip(sentences, windows, strict=True)
        ]
        return [encode_values(entities, 1)]

    def _windows(self, sentence: str) -> list[Encoded]:
        tokens = self.tokenizer(
            [sentence],
            truncation=True,
            max_length=self._window,
            stride=min(_OVERLAP, self._window // 4),
            return_overflowing_tokens=True,
            return_attention_mask=True,
            return_offsets_mapping=True,
            return_special_tokens_mask=True,
        )
        return [window for window in sequences_of(tokens) if window["input_ids"]]


def _output(sentence: str, window: Encoded, logits: Array) -> dict[str, Any]:
    """What the pipeline's own call of the model would give."""
    return {
        "sentence": sentence,
        "logits": torch.from_numpy(logits)[None],
        "input_ids": [window["input_ids"]],
        "offset_mapping": [window["offset_mapping"]],
        "special_tokens_mask": torch.tensor([window["special_tokens_mask"]]),
    }
