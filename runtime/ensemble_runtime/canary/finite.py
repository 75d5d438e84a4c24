"""Sets apart the answers with NaN or infinity, which JSON cannot carry and which are often a fault. Pure."""

from collections.abc import Collection

import numpy as np

from ensemble_runtime.canary.work import Outcome
from ensemble_runtime.errors import ServingError
from ensemble_runtime.tensors import DATATYPES, FLOATS, Array, Tensors

KIND = "not a number"  # of this error


def by_finiteness(outcome: Outcome, masked: Collection[str] = ()) -> list[tuple[Outcome, bool]]:
    """Its parts, each with whether all of its values are finite. The `masked` outputs may hold -inf."""
    is_finite = np.ones(len(outcome.places), bool)
    with np.errstate(invalid="ignore"):
        for name, array in _floats(outcome).items():
            is_finite &= _all(array < np.inf if name in masked else np.isfinite(array))
    return _divided(outcome, is_finite)


def by_having_numbers(outcome: Outcome) -> list[tuple[Outcome, bool]]:
    """Its parts, each with whether every output has a finite value. Padding and masks always leave one."""
    has_numbers = np.ones(len(outcome.places), bool)
    for array in _floats(outcome).values():
        has_numbers &= ~_all(~np.isfinite(array))
    return _divided(outcome, has_numbers)


def masked_outputs(outcome: Outcome) -> set[str]:
    """Those that hold -inf, as masked logits do."""
    return {name for name, array in _floats(outcome).items() if (array == -np.inf).any()}


def _floats(outcome: Outcome) -> Tensors:
    if isinstance(outcome.result, ServingError):
        return {}
    return {name: array for name, array in outcome.result.items() if array.size and _is_float(array)}


def _is_float(array: Array) -> bool:
    return DATATYPES[array.dtype] in FLOATS


def _all(stacked: Array) -> Array:
    return np.asarray(stacked.reshape(len(stacked), -1).all(1))


def _divided(outcome: Outcome, is_sound: Array) -> list[tuple[Outcome, bool]]:
    if is_sound.all():
        return [(outcome, True)]
    parts = [(np.flatnonzero(is_sound == kind).tolist(), kind) for kind in (True, False)]
    return [(outcome.select(indices), kind) for indices, kind in parts if indices]
