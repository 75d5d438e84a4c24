"""Inputs for the warm-up, and the same random numbers for a model that draws some."""

import contextlib
import math
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from ensemble_runtime.models.format import Loaded
from ensemble_runtime.signature import ANY, BATCH, TensorType
from ensemble_runtime.tensors import DTYPES, FLOATS, Array, Tensors, strings

_FREE_SIZES = (8, 64, 224)  # tried in turn, since a convolution refuses what is smaller than its kernel
_MOST_ELEMENTS = 2**26
_WORDS = ("the", "film", "was", "good", "and", "not", "too", "long") * 4


def candidates(loaded: Loaded, rows: int) -> Iterator[Tensors]:
    if loaded.example:
        yield loaded.example(rows)
        return
    tensors = loaded.signature.inputs
    known = {**(loaded.sizes or {}), BATCH: rows}
    tried = []
    for free in _FREE_SIZES:
        shapes = [
            [known.get(d, free) if isinstance(d, str) else free if d == ANY else d for d in t.shape]
            for t in tensors
        ]
        if shapes not in tried and sum(map(math.prod, shapes)) <= _MOST_ELEMENTS:
            tried.append(shapes)
            source = np.random.default_rng(0)
            yield {t.name: _made_up(t, shape, source) for t, shape in zip(tensors, shapes, strict=True)}


def _made_up(tensor: TensorType, shape: list[int], source: "np.random.Generator") -> Array:
    dtype = DTYPES[tensor.datatype]
    if tensor.datatype == "BYTES":
        if tensor.default is not None:
            return strings([str(tensor.default)], ())
        # Of 1, 8, 15, 22... words, so that a tokenizer that pads to the longest shows it.
        texts = strings((" ".join(_WORDS[: 1 + 7 * n % 26]) for n in range(26)), [26])
        return np.resize(texts, shape)
    if not shape:
        return np.array(1 if tensor.default is None else tensor.default, dtype)
    # Rows differ in scale, or large ones would all have the same mean and maximum as the batch.
    scale = np.ones([size if dim == BATCH else 1 for dim, size in zip(tensor.shape, shape, strict=True)])
    scale.flat[:] = np.linspace(0.9, 0.3, scale.size)
    values = source.random(shape, np.float32)
    if tensor.datatype in FLOATS:
        return np.asarray(values * scale, dtype)
    bits = np.asarray(values < scale, dtype)  # 0 and 1 are valid as ids, indices and masks
    if bits.size and tensor.batch_axis is not None:
        by_row = np.moveaxis(bits, tensor.batch_axis, 0)
        first: Any = (slice(None), *[0] * (bits.ndim - 1))
        # No row is all padding, and rows of a single number are not all alike.
        by_row[first] = np.arange(len(by_row)) % 2 if by_row[0].size == 1 else tensor.pad_value != 1
    return bits


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The generators are put back afterwards, or every replica would draw the same numbers."""
    torch = sys.modules.get("torch")
    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        for generator in (torch.default_generator, *torch.cuda.default_generators) if torch else ():
            restore.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        yield
