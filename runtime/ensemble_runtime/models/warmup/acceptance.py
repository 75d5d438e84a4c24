"""Finds, by trial, inputs that a model takes: which sizes, and how large their values may be."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ensemble_runtime.errors import LoadError, ServingError
from ensemble_runtime.models.calling import SignatureError
from ensemble_runtime.models.interface import CheckedPass, Loaded
from ensemble_runtime.models.warmup.samples import Samples, is_mask, largest
from ensemble_runtime.signature import ANY, BATCH, Signature, TensorType
from ensemble_runtime.tensors import FLOATS

FEW_ROWS = 4
MOST_ELEMENTS = 2**26
FREE_SIZES = (8, 64, 224)  # tried in turn, since a convolution refuses what is smaller than its kernel

_LEVELS = (4, 30, 300, 3_000, 30_000, 300_000)
_SEPARATE_INPUTS = 8  # integer inputs whose range is found one by one
_SLOWER_TIMES = 3
_SLOWER_SECONDS = 0.02

# No input could get past these.
_BROKEN_CODE = (": NameError: ", ": ImportError: ", ": ModuleNotFoundError: ")
_BROKEN_FOR_FLOATS = (": AttributeError: ", ": FileNotFoundError: ")  # an id or a text might be a key
# How torch, NumPy and scikit-learn say that a tensor has the wrong size or type.
_MISFITS = (
    "shapes cannot be multiplied",
    "must have the same dtype",
    "channels, but got",
    "mismatch in its core dimension",
    "features, but",
)


class RefusedError(Exception):
    """The model takes none of the samples, which need not be a fault of its own."""


def accepted(loaded: Loaded, run: CheckedPass) -> Samples:
    """Samples of which the model has taken a few rows."""
    why = "no sample input can be generated for it"
    for samples in _candidates(loaded):
        try:
            run(samples.make(min(FEW_ROWS, loaded.max_rows or FEW_ROWS)))
        except ServingError as error:
            why = str(error)
            if isinstance(error, SignatureError) and not takes_unknown_bytes(loaded.signature):
                raise
        else:
            return samples
    # A model of one row at a time is served rightly where `maxBatchSize` is 1.
    if not any(seconds_for_a_row(samples, run) for samples in _candidates(loaded)):
        _refuse_if_broken(loaded, why)
    raise RefusedError(why)


def _refuse_if_broken(loaded: Loaded, why: str) -> None:
    """Fails the load where the error cannot have come from the samples' values."""
    inputs = loaded.signature.inputs
    takes_floats = all(tensor.datatype in FLOATS for tensor in inputs)
    if any(text in why for text in (*_BROKEN_CODE, *(_BROKEN_FOR_FLOATS if takes_floats else ()))):
        raise LoadError(why)
    # A graph that may run inline reads no values, and one that is not pure has its shapes from the manifest.
    misfits = any(text in why for text in _MISFITS) or (takes_floats and loaded.inline and not loaded.pure)
    if misfits and not free_dims(inputs):
        given = ", ".join(f"{tensor.name} as {tensor}" for tensor in inputs)
        raise LoadError(f"{why}. It was given {given}; correct `inputs` if it takes something else")


def takes_unknown_bytes(signature: Signature) -> bool:
    """Such an input may be meant to hold an image or a key, so what comes of a text proves nothing."""
    return any(t.datatype == "BYTES" and (t.default is None or t.shape) for t in signature.inputs)


def free_dims(tensors: tuple[TensorType, ...]) -> set[int | str]:
    return {dim for t in tensors for dim in t.shape if dim == ANY or isinstance(dim, str)} - {BATCH}


def _candidates(loaded: Loaded) -> Iterator[Samples]:
    signature = loaded.signature
    tried = []
    zeros = {tensor.name: 0 for tensor in _varying(signature) if tensor.datatype not in FLOATS}
    for highest in ({}, zeros):
        for free in FREE_SIZES:
            samples = Samples(signature, loaded.sizes or {}, free, highest)
            key = [samples.shape(tensor, FEW_ROWS) for tensor in signature.inputs], highest
            if key not in tried and samples.elements(FEW_ROWS) <= MOST_ELEMENTS:
                tried.append(key)
                yield samples


def _varying(signature: Signature) -> list[TensorType]:
    numbers = [tensor for tensor in signature.inputs if tensor.shape and tensor.datatype != "BYTES"]
    return [tensor for tensor in numbers if not is_mask(tensor)]


def widened(samples: Samples, run: CheckedPass, usual_seconds: float, cost_follows_shapes: bool) -> Samples:
    """The same samples with values as large as the model takes, such as token ids up to its vocabulary.

    An input without rows may be a setting, such as the length of a speech, with which one pass takes hours.
    """
    tensors = [t for t in _varying(samples.signature) if cost_follows_shapes or BATCH in t.shape]
    integers = [tensor for tensor in tensors if tensor.datatype not in FLOATS]
    groups = [
        [tensor for tensor in tensors if tensor.datatype in FLOATS],
        *([tensor] for tensor in integers[:_SEPARATE_INPUTS]),
        integers[_SEPARATE_INPUTS:],
    ]
    limit = _SLOWER_TIMES * usual_seconds + _SLOWER_SECONDS
    for group in filter(None, groups):
        for level in _LEVELS:
            if level > min(map(largest, group)):
                break
            higher = replace(samples, highest={**samples.highest, **{t.name: level for t in group}})
            if not _is_taken(higher, group, run, limit):
                break
            samples = higher
    return samples


def _is_taken(samples: Samples, group: list[TensorType], run: CheckedPass, limit: float) -> bool:
    """A value may be a number of steps, so values stop growing where a pass starts to take longer."""
    seconds = seconds_for_a_row(samples, run, group)
    if seconds is not None and limit < seconds < limit + 1:  # perhaps it only waited for a core
        seconds = seconds_for_a_row(samples, run, group)
    return seconds is not None and seconds <= limit


def seconds_for_a_row(samples: Samples, run: CheckedPass, highest: Sequence[TensorType] = ()) -> float | None:
    """With the given inputs at their highest values. None if the row is refused."""
    inputs = samples.make(1)
    inputs |= {t.name: np.full_like(inputs[t.name], samples.highest[t.name]) for t in highest}
    started = time.perf_counter()
    try:
        run(inputs)
    except ServingError:
        return None
    return time.perf_counter() - started
