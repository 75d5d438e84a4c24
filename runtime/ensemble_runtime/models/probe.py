"""Warm-up, which also checks the promise of `batch`: that a row's answer does not depend on its company."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from ensemble_runtime.errors import ServingError
from ensemble_runtime.models.calling import SignatureError
from ensemble_runtime.models.declared import resized
from ensemble_runtime.models.format import Loaded
from ensemble_runtime.models.passes import take_rows
from ensemble_runtime.signature import ANY, BATCH, Signature, TensorType
from ensemble_runtime.tensors import DTYPES, FLOATS, Array, Tensors, strings

log = logging.getLogger(__name__)

Run: TypeAlias = Callable[[Tensors], Tensors]

_FREE_SIZES = (8, 64, 224)  # tried in turn, since a convolution refuses what is smaller than its kernel
_MOST_ELEMENTS = 2**26
_ROUNDING = {"FP16": 2e-2, "BF16": 1e-1}


def probe(name: str, loaded: Loaded, run: Run, most_rows: int) -> tuple[Signature, Tensors | None]:
    """The signature that the model lives up to, and inputs that it took, if any could be made."""
    signature = loaded.signature
    if not signature.batched:
        return signature, None  # it may cost money or have side effects
    # Two rows even where a pass takes one, because slicing a request relies on the promise too.
    rows = min(max(most_rows, 2), 4, loaded.max_rows or 4)
    why = "no input can be made up for it"
    for inputs in _candidates(loaded, rows):
        try:
            together = run(inputs)
        except SignatureError:
            raise
        except ServingError as error:
            why = f"it refused made-up inputs ({error})"
            continue
        return _Check(name, loaded, run, rows, inputs, together).verdict(), inputs
    log.info("%s is not warmed up, and is trusted to keep its rows apart: %s", name, why)
    return signature, None


def _candidates(loaded: Loaded, rows: int) -> Iterator[Tensors]:
    if loaded.example:
        yield loaded.example(rows)
        return
    tensors = loaded.signature.inputs
    if any(tensor.datatype == "BYTES" and tensor.default is None for tensor in tensors):
        return
    known = {**(loaded.sizes or {}), BATCH: rows}
    tried = []
    for free in _FREE_SIZES:
        shapes = [
            [known.get(d, free) if isinstance(d, str) else free if d == ANY else d for d in t.shape]
            for t in tensors
        ]
        if shapes not in tried and sum(map(math.prod, shapes)) <= _MOST_ELEMENTS:
            tried.append(shapes)
            random = np.random.default_rng(0)
            yield {t.name: _made_up(t, shape, random) for t, shape in zip(tensors, shapes, strict=True)}


def _made_up(tensor: TensorType, shape: list[int], random: "np.random.Generator") -> Array:
    dtype = DTYPES[tensor.datatype]
    if not shape:
        if tensor.datatype == "BYTES":
            return strings([str(tensor.default)], ())
        return np.array(1 if tensor.default is None else tensor.default, dtype)
    # Rows differ in scale, or large ones would all have the same mean and maximum as the batch.
    scale = np.ones([size if dim == BATCH else 1 for dim, size in zip(tensor.shape, shape, strict=True)])
    scale.flat[:] = np.linspace(0.9, 0.3, scale.size)
    values = random.random(shape, np.float32)
    if tensor.datatype in FLOATS:
        return np.asarray(values * scale, dtype)
    bits = np.asarray(values < scale, dtype)  # 0 and 1 are valid as ids, indices and masks
    if bits.size and tensor.batch_axis is not None:
        by_row = np.moveaxis(bits, tensor.batch_axis, 0)
        first: Any = (slice(None), *[0] * (bits.ndim - 1))
        # No row is all padding, and rows of a single number are not all alike.
        by_row[first] = np.arange(len(by_row)) % 2 if by_row[0].size == 1 else tensor.pad_value != 1
    return bits


class _Check:
    def __init__(self, name: str, loaded: Loaded, run: Run, rows: int, inputs: Tensors, together: Tensors):
        self.name, self.loaded, self.run, self.rows = name, loaded, run, rows
        self.signature, self.inputs, self.together = loaded.signature, inputs, together
        self.steady = list(self.signature.outputs)
        rounding = (_ROUNDING.get(t.datatype, 0) for t in (*self.signature.inputs, *self.signature.outputs))
        self.tolerance = max(loaded.tolerance, *rounding)

    def verdict(self) -> Signature:
        signature = self.signature
        if why := self._attempt(self._batching):
            log.warning("%s is served unbatched, because its rows affect each other: %s", self.name, why)
            least, most = self.loaded.min_rows, self.loaded.max_rows
            return resized(signature, {BATCH: least}) if least == most else signature.unbatched()
        if signature.padded_dims and (why := self._attempt(self._padding)):
            log.warning(
                "%s is not padded, so only equal shapes share a pass: %s. Does it take a mask?",
                self.name,
                why,
            )
            return replace(signature, inputs=tuple(replace(t, pad_value=None) for t in signature.inputs))
        return signature

    def _attempt(self, check: Callable[[], str | None]) -> str | None:
        try:
            return check()
        except SignatureError:
            raise
        except ServingError as error:
            return f"it took a batch, but then failed on the same rows ({error})"

    def _batching(self) -> str | None:
        again = self.run(self.inputs)
        for tensor in list(self.steady):
            if not self._same(tensor, again[tensor.name], self.together[tensor.name]):
                log.info(
                    "%s: output %r is random, so it is trusted to keep rows apart", self.name, tensor.name
                )
                self.steady.remove(tensor)
        for row in sorted({0, self.rows - 1}):
            one = slice(row, row + 1)
            alone = self.run(take_rows(self.inputs, self.signature.inputs, one))
            if name := self._differing(alone, take_rows(self.together, self.signature.outputs, one)):
                return f"output {name!r} for a row alone is not what it is in a batch"
        return None

    def _padding(self) -> str | None:
        sizes = self.signature.check_inputs(self.inputs)
        shorter = {dim: max(sizes[dim] * 3 // 4, 1) for dim in self.signature.padded_dims}
        short = _cut(self.inputs, self.signature.inputs, shorter)
        try:
            unpadded = self.run(short)
        except ServingError:
            return None  # it takes no such size, so there is nothing to compare with
        padded = dict(self.inputs)
        for tensor in self.signature.inputs:
            if short[tensor.name].shape != padded[tensor.name].shape:
                padded[tensor.name] = np.full_like(padded[tensor.name], tensor.pad_value)
                padded[tensor.name][tuple(map(slice, short[tensor.name].shape))] = short[tensor.name]
        name = self._differing(unpadded, _cut(self.run(padded), self.signature.outputs, shorter))
        return f"padding changes output {name!r}" if name else None

    def _differing(self, ours: Tensors, theirs: Tensors) -> str | None:
        return next((t.name for t in self.steady if not self._same(t, ours[t.name], theirs[t.name])), None)

    def _same(self, tensor: TensorType, ours: Array, theirs: Array) -> bool:
        if ours.shape != theirs.shape or tensor.datatype not in FLOATS:
            return bool(np.array_equal(ours, theirs))
        ours, theirs, whole = (a.astype(np.float64) for a in (ours, theirs, self.together[tensor.name]))
        largest = np.abs(whole[np.isfinite(whole)]).max(initial=0)
        return bool(np.allclose(ours, theirs, rtol=0, atol=self.tolerance * largest, equal_nan=True))


def _cut(tensors: Tensors, types: tuple[TensorType, ...], sizes: Mapping[str, int]) -> Tensors:
    return {t.name: tensors[t.name][(*(slice(sizes.get(str(d))) for d in t.shape), ...)] for t in types}
