"""Texts of mixed length: tokenised together, then run in a few groups of similar length."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ensemble_runtime.errors import InvalidError, LoadError
from ensemble_runtime.models.formats.huggingface.encoders import optimize, packing
from ensemble_runtime.models.formats.huggingface.hosting import Workers, free_threads
from ensemble_runtime.models.interface import Setup, bucket
from ensemble_runtime.models.torch_hosts.host import Host
from ensemble_runtime.signature import BATCH, TensorType
from ensemble_runtime.tensors import Array, Tensors

Tokens: TypeAlias = Mapping[str, list[list[int]]]  # by the model's input, each row without padding

CHARACTERS_PER_TOKEN = 100  # more text than this for each token that fits is not even tokenised
NO_LIMIT = 1_000_000

# What one more call of the model costs, in tokens: reading the weights, or launching the kernels.
_CALL_TOKENS = {"cpu": 32, "cuda": 2048, "cuda graph": 256}
_POSITION_TABLES = ("position_embeddings", "embed_positions", "wpe")
_WORDS = (
    *("a", "good", "film", "the", "bad", "boat", "leaves", "at", "noon", "indeed", "why", "is", "water"),
    *("cold", "in", "winter", "we", "love", "music", "not", "very", "long", "city"),
)


def groups(lengths: Sequence[int], call_tokens: int) -> list[list[int]]:
    """The rows of each call, such that padded tokens and calls together cost the least."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    if max(lengths) * len(lengths) - sum(lengths) <= call_tokens:
        return [order]
    sizes, counts = np.unique(lengths, return_counts=True)
    ends = np.concatenate([[0], counts.cumsum()])
    cost = np.zeros(len(ends))  # of the best way to run all rows up to each end
    starts = [0]
    for end, size in enumerate(sizes, 1):
        ways = cost[:end] + (ends[end] - ends[:end]) * size + call_tokens
        starts.append(int(ways.argmin()))
        cost[end] = ways[starts[end]]
    found = []
    end = len(sizes)
    while end:
        found.append(order[ends[starts[end]] : ends[end]])
        end = starts[end]
    return found


def examples(rows: int, most_tokens: int, seed: int = 0) -> list[bytes]:
    """Short enough to be cheap, and to fit even where each letter is a token."""
    source = np.random.default_rng(seed)
    most_words = min(max(most_tokens // 8, 1), 12)
    return [" ".join(source.choice(_WORDS, 1 + (2 + 5 * row) % most_words)).encode() for row in range(rows)]


def counts_of(tokens: Tokens) -> Array:
    return np.array(list(map(len, tokens["input_ids"])), np.int64)


def from_utf8(text: bytes) -> str:
    try:
        return text.decode()
    except UnicodeDecodeError:
        raise InvalidError("a text is not UTF-8") from None


def refuse_empty_tokenizer(tokenizer: Any) -> None:
    # Without its files, transformers makes one that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise LoadError("its tokenizer's files are missing; save the tokenizer beside the model")


def most_tokens(model: Any, configured: int) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or -1
    # RoBERTa and its kin count positions from after the padding's.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(table, "padding_idx", None)) is not None:
        positions -= padding + 1
    return int(min(configured, positions if positions > 0 else NO_LIMIT))


def token_types(model: Any, tokenizer: Any, names: Iterable[str] | None = None) -> tuple[TensorType, ...]:
    names = names or dict.fromkeys(["input_ids", "attention_mask", *tokenizer.model_input_names])
    # A decoder's classifier finds the last real token by the padding id in the model's configuration.
    ids = (getattr(model.config, "pad_token_id", None), tokenizer.pad_token_id, 0)
    padding = {"input_ids": next(value for value in ids if value is not None and value >= 0)}
    return tuple(TensorType(name, "INT64", (BATCH, "length"), padding.get(name, 0)) for name in names)


class Limit:
    """How long a text may be. A longer one is refused, or cut if `truncate` is set."""

    def __init__(self, most: int, truncate: bool, side: str = "right") -> None:
        self.most = most
        self.max_length = most + (not truncate)  # one token too many shows that a text is too long
        self._truncate = truncate
        self._side = side

    def truncating(self) -> "Limit":
        return Limit(self.most, True, self._side)

    def decoded(self, text: bytes) -> str:
        decoded = from_utf8(text)
        most = self.most * CHARACTERS_PER_TOKEN
        if len(decoded) > most and not self._truncate:
            raise self._too_long()
        return decoded[-most:] if self._side == "left" else decoded[:most]

    def check(self, tokens: Tokens) -> None:
        for ids in tokens["input_ids"]:
            if len(ids) > self.most:
                raise self._too_long()
            if not ids:
                raise InvalidError("a text is empty, and this model needs at least one token")

    def _too_long(self) -> InvalidError:
        return InvalidError(
            f"a text is longer than the limit of {self.most} tokens; shorten it, "
            "or set options.truncate on the model"
        )


class Grouper:
    """Pads the tokens of a transformers model, and runs them in groups."""

    def __init__(
        self, setup: Setup, model: Any, tokenizer: Any, tensors: tuple[TensorType, ...], most: int
    ) -> None:
        self.tensors = tensors
        self._setup = setup
        self._workers = Workers(setup.model.name)
        self._most = most
        unpadded = getattr(model.config, "pad_token_id", None) is None
        # Such a classifier could not tell padding from text.
        self._alone = unpadded and type(model).__name__.endswith("ForSequenceClassification")
        self._buckets = setup.model.compile and setup.device == "cuda" and not self._alone
        optimize(model, setup, most)
        self._is_packed = packing.is_packed(model)
        self._is_int8 = setup.model.precision == "int8"
        self._way = "cuda graph" if self._buckets else setup.device
        # Padding on the left would move each token to another place in a table of positions.
        absolute = any(name.endswith(_POSITION_TABLES) for name, _ in model.named_modules())
        self._left = tokenizer.padding_side == "left" and not absolute

    def stop_padding(self) -> None:
        self._alone = True
        self._buckets = False

    def run(self, tokens: Tokens, host: Host) -> Array:
        order, answers = self._answers(tokens, host)
        return np.concatenate(answers)[np.argsort(order)]

    def each(self, tokens: Tokens, host: Host) -> list[Array]:
        """The answer for each row. One that has a vector for each token comes without the padding's."""
        order, answers = self._answers(tokens, host)
        by_row = {}
        for row, answer in zip(order, itertools.chain(*answers), strict=True):
            length = len(tokens["input_ids"][row])
            real = slice(-length, None) if self._left else slice(length)
            by_row[row] = answer[real] if answer.ndim > 1 else answer
        return [by_row[row] for row in sorted(by_row)]

    def prepare(self, batches: list[Tokens], host: Host) -> None:
        padded = [self._padded(each, range(1 if self._alone else len(each["input_ids"]))) for each in batches]
        host.divides_passes = self._is_int8 and not self._alone
        host.prepare(padded)

    def _answers(self, tokens: Tokens, host: Host) -> tuple[list[int], list[Array]]:
        """The rows in the order that they were run in, and the answer of each call."""

        def call(rows: list[int]) -> Array:
            (answer,) = host(self._padded(tokens, rows)).values()
            return answer

        shares = self._shares(list(map(len, tokens["input_ids"])))
        order = [row for share in shares for rows in share for row in rows]
        return order, self._workers.run(call, shares)

    def _shares(self, lengths: list[int]) -> list[list[list[int]]]:
        """The rows of each call, for each thread."""
        if self._alone:
            return [[[row] for row in range(len(lengths))]]
        if self._is_packed:
            return packing.shares(lengths, free_threads(self._setup))
        # Unlike a model of transformers, onnxruntime may always be called by several threads.
        if self._is_int8:
            shares = packing.shares(lengths, free_threads(self._setup))
            return [self._groups(list(itertools.chain(*share)), lengths) for share in shares]
        return [self._groups(range(len(lengths)), lengths)]

    def _groups(self, rows: Sequence[int], lengths: list[int]) -> list[list[int]]:
        found = groups([lengths[row] for row in rows], _CALL_TOKENS[self._way])
        return [[rows[place] for place in group] for group in found]

    def _padded(self, tokens: Tokens, rows: Sequence[int]) -> Tensors:
        length = max(len(tokens["input_ids"][row]) for row in rows)
        if self._buckets:
            length = min(bucket(max(length, 16)), self._most)
        padded = {t.name: np.full((len(rows), length), t.pad_value, np.int64) for t in self.tensors}
        for name, array in padded.items():
            for index, row in enumerate(rows):
                values = tokens[name][row]
                start = length - len(values) if self._left else 0
                array[index, start : start + len(values)] = values
        return padded
