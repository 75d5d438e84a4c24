"""Runs linear layers with oneDNN, on weights that are laid out for it once.

torch's own float32 kernel is MKL's, which lays the weights out anew in every call, and on AMD's processors
reaches half of oneDNN's speed. These private operators are the ones that `torch.compile` emits.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

# oneDNN generates half a megabyte of code for each shape, and keeps it. So it is given only a few numbers of
# rows, and none above this one, past which it gets no faster.
MOST_ROWS = 512


def suits(model: Any) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_x86 and model.dtype is torch.float32 and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]


def prepack(model: torch.nn.Module, undo: ExitStack) -> None:
    for layer in model.modules():
        if type(layer) is torch.nn.Linear:
            prepacked = torch.ops.mkldnn._reorder_linear_weight(layer.weight, MOST_ROWS)
            layer.forward = partial(_forward, layer.weight, prepacked, layer.bias)  # type: ignore[method-assign]
            undo.callback(delattr, layer, "forward")


def rounded(rows: int) -> int:
    """The next number of rows that needs no filling."""
    step = 4 if rows <= 32 else 8 if rows <= 64 else 16
    return -(-rows // step) * step


def _forward(weight: Tensor, prepacked: Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
    if torch.compiler.is_exporting():
        return torch.nn.functional.linear(states, weight, bias)
    rows = states.numel() // states.shape[-1]
    if rows <= MOST_ROWS and rows == rounded(rows):
        return _product(states, prepacked, bias)

    parts = []
    for part in states.reshape(rows, -1).split(MOST_ROWS):  # type: ignore[no-untyped-call]
        count = part.shape[0]
        missing = rounded(count) - count
        filled = torch.nn.functional.pad(part, (0, 0, 0, missing)) if missing else part
        parts.append(_product(filled, prepacked, bias)[:count])
    whole = torch.cat(parts) if len(parts) > 1 else parts[0]
    return whole.view(*states.shape[:-1], -1)


def _product(states: Tensor, prepacked: Tensor, bias: Tensor | None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(states, prepacked, bias, "none", [], "")
    return result
