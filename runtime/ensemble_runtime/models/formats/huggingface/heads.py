"""`classify` and `embed` with transformers: from texts or images to `probs` or an `embedding`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ensemble_runtime.errors import LoadError, listed
from ensemble_runtime.models.formats.huggingface import images, text
from ensemble_runtime.models.formats.huggingface.encoders import optimize
from ensemble_runtime.models.formats.huggingface.hosting import host_for, tolerance_for
from ensemble_runtime.models.formats.huggingface.pretrained import Pretrained
from ensemble_runtime.models.formats.huggingface.tasks.task import per_row
from ensemble_runtime.models.interface import Loaded
from ensemble_runtime.models.signatures.declared import signature_of
from ensemble_runtime.models.torch_hosts.host import Host
from ensemble_runtime.signature import BATCH, TOKEN_COUNTS, Holds, Signature, TensorType
from ensemble_runtime.tensors import Array, Tensors, strings


def load(pretrained: Pretrained) -> Loaded:
    setup = pretrained.setup
    task = pretrained.repository.task
    if pretrained.kind is None:
        raise LoadError(f"`task: {task}` is for text and images, but this takes neither; use raw")
    reader = _Texts(pretrained) if pretrained.kind == "text" else images.Images(pretrained)
    if pretrained.kind == "image":
        optimize(pretrained.model, setup)
    host = host_for(partial(_probs if task == "classify" else _embedding, pretrained), setup, reader.tensors)
    width = reader.run(reader.examples(1), host).shape[1]
    if task == "classify":
        holds: Holds = "logits" if _problem(pretrained) == "regression" else "probabilities"
        output = TensorType("probs", "FP32", (BATCH, width), labels=pretrained.labels, holds=holds)
    else:
        output = TensorType("embedding", "FP32", (BATCH, width))
    found = Signature((per_row(pretrained.kind),), (output,))
    signature = signature_of(setup.model, found)
    takes = signature.inputs[0].name
    gives = signature.outputs[0].name
    counts_tokens = task == "embed" and isinstance(reader, _Texts)

    def forward(inputs: Tensors) -> Tensors:
        rows = list(inputs[takes])
        if counts_tokens and isinstance(reader, _Texts):
            tokens = reader.tokens(rows)
            return {gives: reader.run_tokens(tokens, host), TOKEN_COUNTS.name: text.counts_of(tokens)}
        return {gives: reader.run(rows, host)}

    return Loaded(
        replace(signature, counts_tokens=counts_tokens),
        forward,
        isolated=True,
        measurable=True,
        instances=host.instances,
        tolerance=tolerance_for(pretrained.model, setup),
        # Texts are padded, which the warm-up checks.
        independent=pretrained.kind == "image" and not pretrained.repository.trusted,
        example=lambda rows: {takes: strings(reader.examples(rows), [rows])},
        prepare=lambda batches: reader.prepare([list(batch[takes]) for batch in batches], host),
        on_unbatched=reader.grouper.stop_padding if isinstance(reader, _Texts) else None,
    )


def _problem(pretrained: Pretrained) -> str | None:
    return getattr(pretrained.config, "problem_type", None)


def _probs(pretrained: Pretrained, values: Mapping[str, Any]) -> torch.Tensor:
    """As transformers' pipelines do it."""
    logits = pretrained.tensors(values)["logits"].float()
    if _problem(pretrained) == "regression":
        return logits
    independent = _problem(pretrained) == "multi_label_classification" or logits.shape[-1] == 1
    return logits.sigmoid() if independent else logits.softmax(-1)


def _embedding(pretrained: Pretrained, values: Mapping[str, Any]) -> torch.Tensor:
    """The projection of a model that has one, such as CLIP; else its pooler's output, or its first token."""
    result = pretrained.tensors(values)
    for name in ("image_embeds", "text_embeds", *(["pooler_output"] if pretrained.has_pooler else [])):
        if name in result and result[name].shape[2:].numel() == 1:  # a convolution leaves [batch, n, 1, 1]
            return result[name].flatten(1).float()
    states = result.get("last_hidden_state")
    if pretrained.kind == "image" and not pretrained.has_towers and states is not None and states.ndim == 3:
        return states[:, 0].float()
    raise LoadError(f"none of its outputs ({listed(result)}) is one embedding a row; use `task: raw`")


class _Texts:
    def __init__(self, pretrained: Pretrained) -> None:
        self._tokenizer = tokenizer = pretrained.tokenizer
        truncate = pretrained.repository.options["truncate"]
        self._limit = text.Limit(pretrained.most_tokens, truncate, tokenizer.truncation_side)
        # SigLIP was trained on texts that are padded to its full length, and reads the last position.
        self._full_length = pretrained.config.model_type.startswith("siglip")
        names = tokenizer.model_input_names if self._full_length else None
        self.tensors = text.token_types(pretrained.model, tokenizer, names)
        self.grouper = text.Grouper(
            pretrained.setup, pretrained.model, tokenizer, self.tensors, self._limit.most
        )

    def examples(self, rows: int) -> list[bytes]:
        return text.examples(rows, self._limit.most)

    def run(self, texts: list[bytes], host: Host) -> Array:
        return self.run_tokens(self.tokens(texts), host)

    def run_tokens(self, tokens: text.Tokens, host: Host) -> Array:
        return self.grouper.run(self._filled(tokens), host)

    def prepare(self, batches: list[list[bytes]], host: Host) -> None:
        self.grouper.prepare([self._filled(self.tokens(batch)) for batch in batches], host)

    def tokens(self, texts: list[bytes]) -> text.Tokens:
        tokens: text.Tokens = self._tokenizer(
            list(map(self._limit.decoded, texts)),
            truncation=True,
            max_length=self._limit.max_length,
            return_attention_mask=True,
        )
        self._limit.check(tokens)
        return tokens

    def _filled(self, tokens: text.Tokens) -> text.Tokens:
        if self._full_length:
            tokens = self._tokenizer.pad(tokens, padding="max_length", max_length=self._limit.most)
        return tokens
