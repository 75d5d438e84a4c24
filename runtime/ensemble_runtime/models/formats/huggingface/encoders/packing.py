"""Runs an encoder's layers on the real tokens of all its texts, joined into one row.

Only attention mixes tokens, and transformers lets us register a function for it and one for its mask. Our
mask is a `_Layout`. Hooks on the stack of layers use it to take the padding out and to put it back, so the
embeddings and the head see the usual padded batch. Attention uses it to keep each text to itself.
"""

import itertools
import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from ensemble_runtime.models.formats.huggingface.encoders import linear
from ensemble_runtime.tensors import Array

# By model type, the attribute that holds the layers. In each, positions enter only through the embeddings.
STACKS = {
    "albert": "encoder",
    "bert": "encoder",
    "camembert": "encoder",
    "distilbert": "transformer",
    "electra": "encoder",
    "roberta": "encoder",
    "xlm-roberta": "encoder",
}

_CALL_TOKENS = linear.MOST_ROWS - 64  # on average, so that a call seldom has more than oneDNN takes at once
_LEAST_SHARE_TOKENS = 96  # with fewer, threads would mostly read the weights and wait for the GIL
_MOST_IMBALANCE = 1.25  # about what one call loses by running on several threads

_NAME = "packed_sdpa"
_usual_attention = AttentionInterface()["sdpa"]
_usual_mask = AttentionMaskInterface()["sdpa"]


class _Layout:
    """Where the tokens of a padded batch lie in the packed row."""

    def __init__(self, mask: Array) -> None:
        real = np.flatnonzero(mask)
        self.filler = linear.rounded(len(real)) - len(real)  # tokens at the end, which no text attends to
        self.packing = torch.from_numpy(np.concatenate([real, real[:1].repeat(self.filler)]))
        # Padding repeats a token of its own text, so that not even a NaN can reach another.
        counts = mask.cumsum().reshape(mask.shape)
        self.unpacking = torch.from_numpy(np.where(mask, counts, counts[:, -1:]) - 1)
        # Neighbours of equal length share a call of attention.
        lengths = mask.sum(1).tolist()
        self.runs = [(len(list(texts)), length) for length, texts in itertools.groupby(lengths)]


def suits(encoder: Any) -> bool:
    config = encoder.config
    if any(getattr(config, name, False) for name in ("is_decoder", "is_causal")):  # ours attends both ways
        return False
    if config.output_hidden_states:  # those would come out packed
        return False
    return config.model_type in STACKS and config._attn_implementation == "sdpa"


def pack(encoder: Any, undo: ExitStack) -> None:
    stack = getattr(encoder, STACKS[encoder.config.model_type])
    undo.enter_context(stack.register_forward_pre_hook(_before_layers, with_kwargs=True))
    undo.enter_context(stack.register_forward_hook(_after_layers, with_kwargs=True))
    undo.callback(setattr, encoder.config, "_attn_implementation", "sdpa")
    encoder.config._attn_implementation = _NAME


def is_packed(model: Any) -> bool:
    return bool(model.config._attn_implementation == _NAME)


def shares(lengths: Sequence[int], threads: int) -> list[list[list[int]]]:
    """The rows of each call, for each thread. Work that is small or divides badly is one share."""
    total = sum(lengths)
    if threads > 1 and total >= threads * _LEAST_SHARE_TOKENS:
        calls = _calls(lengths, threads * math.ceil(total / threads / _CALL_TOKENS))
        found = [calls[thread::threads] for thread in range(threads)]
        largest = max(sum(lengths[row] for call in share for row in call) for share in found)
        if largest <= _MOST_IMBALANCE * total / threads:
            return found
    return [_calls(lengths, math.ceil(total / _CALL_TOKENS))]


def _calls(lengths: Sequence[int], count: int) -> list[list[int]]:
    """Up to so many, in order of length, with about as many tokens in each."""
    each = sum(lengths) / count
    found: dict[int, list[int]] = {}
    before = 0
    for row in sorted(range(len(lengths)), key=lengths.__getitem__):
        found.setdefault(int((before + lengths[row] / 2) / each), []).append(row)
        before += lengths[row]
    return list(found.values())


def _mask(attention_mask: Tensor | None = None, **others: Any) -> Any:
    if attention_mask is None or torch.compiler.is_exporting():
        return _usual_mask(attention_mask=attention_mask, **others)
    return _Layout(attention_mask.numpy())


def _layout_among(args: tuple[Any, ...], keywords: dict[str, Any]) -> _Layout | None:
    mask = args[1] if len(args) > 1 else keywords.get("attention_mask")
    return mask if isinstance(mask, _Layout) else None


def _before_layers(_: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    layout = _layout_among(args, keywords)
    if layout is None:
        return None
    states = args[0] if args else keywords.pop("hidden_states")
    return (states.flatten(0, 1).index_select(0, layout.packing)[None], *args[1:]), keywords


def _after_layers(_: Any, args: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> None:
    if layout := _layout_among(args, keywords):
        output.last_hidden_state = torch.embedding(output.last_hidden_state[0], layout.unpacking)


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **others: Any) -> Any:
    """Takes [1, heads, tokens, width], and gives [1, tokens, heads, width]."""
    if not isinstance(mask, _Layout):
        return _usual_attention(module, query, key, value, mask, **others)
    _, heads, _, width = query.shape
    results = []
    start = 0
    for texts, length in mask.runs:
        queries, keys, values = (_texts_of(tensor, start, texts, length) for tensor in (query, key, value))
        attended = scaled_dot_product_attention(queries, keys, values, scale=others.get("scaling"))
        results.append(attended.transpose(1, 2).flatten(0, 1))
        start += texts * length
    results.append(query.new_zeros(mask.filler, heads, width))
    return torch.cat(results)[None], None


def _texts_of(packed: Tensor, start: int, texts: int, length: int) -> Tensor:
    """A view as [texts, heads, length, width]. Slicing, reshaping and transposing would take three calls."""
    _, heads, _, width = packed.shape
    _, head_stride, token_stride, width_stride = packed.stride()
    return packed.as_strided(
        (texts, heads, length, width),
        (length * token_stride, head_stride, token_stride, width_stride),
        packed.storage_offset() + start * token_stride,
    )


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)
