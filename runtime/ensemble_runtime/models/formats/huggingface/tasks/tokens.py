"""What `tag`, `answer` and `zero-shot` share: a row becomes any number of token sequences for an encoder."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from ensemble_runtime import limits
from ensemble_runtime.errors import InvalidError
from ensemble_runtime.models.formats.huggingface import text
from ensemble_runtime.models.formats.huggingface.hosting import host_for
from ensemble_runtime.models.formats.huggingface.pretrained import Pretrained
from ensemble_runtime.models.formats.huggingface.tasks.task import Task
from ensemble_runtime.models.running import watchdog
from ensemble_runtime.signature import ANY, BATCH, Dim
from ensemble_runtime.tensors import Array

Encoded: TypeAlias = Mapping[str, Any]  # one sequence: a list for each of the model's inputs, with no padding

_MOST_SEQUENCES = {"cpu": 32, "cuda": 256}  # at a time, where the manifest sets no `maxBatchSize`


class TokenTask(Task):
    pads = True
    compiles = True
    result_shape: tuple[Dim, ...] = (BATCH, "length", ANY)

    def __init__(self, pretrained: Pretrained) -> None:
        setup = pretrained.setup
        self.pretrained = pretrained
        self.tokenizer = pretrained.tokenizer
        self.most_tokens = pretrained.most_tokens
        tensors = text.token_types(pretrained.model, self.tokenizer)
        self._grouper = text.Grouper(setup, pretrained.model, self.tokenizer, tensors, self.most_tokens)
        self._host = host_for(self.forward, setup, tensors, self.result_shape)
        self._most_sequences = setup.model.batching.max_batch_size or _MOST_SEQUENCES[setup.device]
        self.instances = self._host.instances

    def forward(self, values: Mapping[str, Any]) -> torch.Tensor:
        return self.pretrained.tensors(values)["logits"].float()

    def logits(self, sequences: Iterable[Encoded]) -> Iterator[Array]:
        """Of each sequence in turn. A long text has very many, so only some are taken at a time."""
        remaining = iter(sequences)
        while some := list(itertools.islice(remaining, self._most_sequences)):
            watchdog.checkpoint()
            tokens = {t.name: [each[t.name] for each in some] for t in self._grouper.tensors}
            yield from self._grouper.each(tokens, self._host)

    def prepare(self, batch_sizes: list[int]) -> None:
        # One row can become several sequences, and an export from a single one would take no more.
        sizes = [max(batch_sizes[0], 2), *batch_sizes[1:]]
        batches = [[each.decode() for each in text.examples(size, self.most_tokens)] for size in sizes]
        tokens = [self.tokenizer(batch, return_attention_mask=True) for batch in batches]
        self._grouper.prepare(tokens, self._host)

    def stop_sharing(self) -> None:
        self._grouper.stop_padding()


def sequences_of(tokens: Mapping[str, Sequence[Any]]) -> list[Encoded]:
    return [dict(zip(tokens, values, strict=True)) for values in zip(*tokens.values(), strict=True)]


def document(file: bytes) -> str:
    """A text that may be longer than the model takes, since it is read in overlapping windows."""
    decoded = text.from_utf8(file)
    if len(decoded) > limits.DOCUMENT_CHARACTERS:
        raise InvalidError(f"a text is longer than the limit of {limits.DOCUMENT_CHARACTERS:,} characters")
    return decoded
