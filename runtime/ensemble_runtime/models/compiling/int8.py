"""`precision: int8`: the quantised model is compared with the original, and then answers every pass.

The warm-up runs the original, since int8's coarse rounding would hide rows that affect each other.
`quantising.py` rewrites the graph.
"""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.calling import arrays, named
from ensemble_runtime.models.compiling.timing import gain_of
from ensemble_runtime.models.interface import Forward, Loaded, Setup
from ensemble_runtime.signature import Signature, TensorType
from ensemble_runtime.tensors import FLOATS, Array, Tensors

log = logging.getLogger(__name__)

Pass: TypeAlias = Callable[[Tensors], Tensors]

# Between batch shapes, a float's last digit can move a value to the next integer.
TOLERANCE = 1e-1
_MOST_DIFFERENCE = 0.5  # embeddings that differ by this much have a cosine of 0.87


def refusal(why: str) -> LoadError:
    return LoadError(f"it cannot run in int8: {why}; remove `precision`")


def check_device(setup: Setup) -> None:
    if setup.model.precision == "int8" and setup.device != "cpu":
        raise LoadError("int8 is for the CPU; set `precision: fp16`, or `device: cpu`")


def check_format(setup: Setup, loaded: Loaded) -> None:
    if setup.model.precision == "int8" and not loaded.prepare and setup.stand_in is None:
        raise refusal("this kind of model cannot be quantised")


def check_applied(setup: Setup, note: str | None) -> None:
    """The last line of defence against serving floats where int8 was asked for."""
    if setup.model.precision == "int8" and not setup.compiled.is_set() and setup.stand_in is None:
        raise refusal(
            f"it is not batched, because {note}"
            if note
            else "that needs a batched model that takes sample inputs, keeps no state and can be exported"
        )


def switching(setup: Setup, loaded: Loaded, quantised: Forward) -> Loaded:
    """The original for the warm-up, and then the quantised model. The original's memory is freed."""
    signature = loaded.signature
    current = loaded.forward

    def by_name(forward: Forward) -> Pass:
        return lambda inputs: arrays(named(forward(inputs), signature.outputs), signature.outputs)

    def prepare(batches: list[Tensors]) -> None:
        nonlocal current
        if current is not quantised:  # once, for all instances
            compare(setup.model.name, signature, by_name(quantised), by_name(current), batches)
            current = quantised
            setup.compiled.set()

    return replace(loaded, forward=lambda inputs: current(inputs), prepare=prepare)


def compare(name: str, signature: Signature, quantised: Pass, original: Pass, batches: list[Tensors]) -> None:
    """Logs the difference and the gain, and refuses a model that int8 ruins. The largest batch is first."""
    ends = [batches[0], batches[-1]]
    ours = list(map(quantised, ends))
    theirs = list(map(original, ends))
    said = []
    for tensor in signature.outputs:
        pairs = [(a[tensor.name], b[tensor.name]) for a, b in zip(ours, theirs, strict=True)]
        if any(a.shape != b.shape for a, b in pairs):  # such as the boxes that pass a threshold
            said.append(f"{tensor.name!r} differs in shape")
            continue
        difference = _difference(tensor, _joined(a for a, _ in pairs), _joined(b for _, b in pairs))
        if tensor.datatype in FLOATS and not difference <= _MOST_DIFFERENCE:
            raise refusal(f"output {tensor.name!r} then differs by {difference:.0%} on sample inputs")
        said.append(f"{tensor.name!r} differs by {difference:.1%}")
    gain = gain_of(original, quantised, batches[-1])
    log.log(
        logging.INFO if gain > 1 else logging.WARNING,
        "in int8, %s is %.2f times as fast on its smallest batch, and on sample inputs %s",
        *(name, gain, ", ".join(said)),
    )


def _joined(arrays: Iterable[Array]) -> Array:
    return np.concatenate([array.ravel() for array in arrays])


def _difference(tensor: TensorType, ours: Array, theirs: Array) -> float:
    """For floats, the length of the difference over that of the values. Otherwise the share that differ."""
    if tensor.datatype not in FLOATS:
        return float(np.count_nonzero(ours != theirs) / max(ours.size, 1))
    finite = np.isfinite(theirs)
    ours = ours[finite].astype(np.float64)
    theirs = theirs[finite].astype(np.float64)
    size = max(float(np.linalg.norm(ours)), float(np.linalg.norm(theirs)))
    return float(np.linalg.norm(ours - theirs)) / size if size else 0.0
