"""`task: zero-shot`: a score for each of the caller's labels, from a model of entailment."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from transformers.pipelines.zero_shot_classification import ZeroShotClassificationPipeline

from ensemble_runtime import limits
from ensemble_runtime.errors import InvalidError, LoadError, listed
from ensemble_runtime.models.formats.huggingface import text
from ensemble_runtime.models.formats.huggingface.pretrained import Pretrained
from ensemble_runtime.models.formats.huggingface.tasks.task import per_row, setting
from ensemble_runtime.models.formats.huggingface.tasks.tokens import Encoded, TokenTask
from ensemble_runtime.signature import ANY, BATCH, TensorType
from ensemble_runtime.tensors import Array, strings


class ZeroShot(TokenTask):
    # An empty label is padding, so that callers with different numbers of labels share a pass.
    inputs = (per_row("text"), TensorType("labels", "BYTES", (BATCH, "labels"), pad_value="", broadcast=True))
    settings = (setting("multi_label", False), setting("hypothesis_template", "This example is {}."))
    outputs = (TensorType("scores", "FP32", (BATCH, "labels"), holds="probabilities"),)
    result_shape = (BATCH, ANY)

    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__(pretrained)
        model = pretrained.model
        self._pipeline = ZeroShotClassificationPipeline(
            model=model, tokenizer=self.tokenizer, device=model.device
        )
        if self._pipeline.entailment_id == -1:
            raise LoadError(
                f"`task: zero-shot` needs a class named entailment, but it has {listed(pretrained.labels)}"
            )
        truncate = pretrained.repository.options["truncate"]
        self._limit = text.Limit(self.most_tokens, truncate, self.tokenizer.truncation_side)

    def examples(self, rows: int) -> Sequence[Array]:
        texts = text.examples(rows, self.most_tokens // 2)
        return [strings(texts, [rows]), strings(["good", "bad"] * rows, [rows, 2])]

    def run(
        self, texts: Array, labels: Array, multi_label: bool, hypothesis_template: str
    ) -> Sequence[Array]:
        if "{}" not in hypothesis_template:
            raise InvalidError("hypothesis_template must have {} where the label goes")
        given = labels != b""
        counts = given.sum(1)
        if counts.min() < 1 or counts.max() > limits.CANDIDATE_LABELS:
            raise InvalidError(f"each text needs from 1 to {limits.CANDIDATE_LABELS:,} labels")
        logits = self.logits(self._pairs(texts, labels, hypothesis_template))
        scores = np.zeros(labels.shape, np.float32)
        for row, own in enumerate(given):
            # The pipeline sorts the labels by score, so each stands for its place.
            outputs = [
                {"sequence": "", "candidate_label": place, "logits": torch.from_numpy(next(logits))[None]}
                for place in np.flatnonzero(own)
            ]
            ranked = self._pipeline.postprocess(outputs, multi_label)
            scores[row, ranked["labels"]] = ranked["scores"]
        return [scores]

    def _pairs(self, texts: Array, labels: Array, template: str) -> Iterator[Encoded]:
        limit = self._limit
        before, _, after = template.encode().partition(b"{}")  # `format` would also read attributes
        for premise, own in zip(map(limit.decoded, texts), labels, strict=True):
            for label in filter(None, own):
                hypothesis = limit.decoded(before + label + after)
                tokens = self.tokenizer(
                    [(premise, hypothesis)],
                    truncation=True,
                    max_length=limit.max_length,
                    return_attention_mask=True,
                )
                limit.check(tokens)
                yield {name: values[0] for name, values in tokens.items()}
