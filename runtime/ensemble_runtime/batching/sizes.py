"""The most rows in a pass, where the manifest sets none. `models/sizing.py` takes the timings.

A caller waits for its batch-mates, so a pass may grow only while it stays short, or takes a few times as
long as a lone row. These limits compare whole times and never their differences, so noise in a timing
changes the size only in proportion.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ensemble_runtime.batching.flow import has_equal_rows
from ensemble_runtime.batching.policy import Policy
from ensemble_runtime.signature import BATCH, Signature
from ensemble_runtime.spec.model import USUAL_BATCH_ROWS
from ensemble_runtime.tensors import Tensors, size_of

_LONE_ROWS = 5  # a pass may always take as long as this many passes of one row
_LONG_SECONDS = 1.0  # a pass of the usual size may take this long
_SHORT_SECONDS = 0.025  # and a larger one this long
_HAND_OFF_SECONDS = 0.0005  # what a pass costs the server, besides the model's own time
_NEAR_BEST = 1.1  # of the time for a row
_LARGE_ROW = 4  # a row of this many times a sample's bytes counts as one, and a larger one as several
_DEADLINE_SHARE = 0.25  # a request may wait for one pass, run in the next, and have further steps


@dataclass(frozen=True)
class Measured:
    rows: int
    seconds: float  # of a pass of so many sample rows
    row_bytes: int  # of a sample row


def choose(seconds_of: Callable[[int], float], most: int) -> tuple[int, float] | None:
    """The rows of a pass and its time, or None if the model fails on a batch of the usual size or less.

    `seconds_of` times a pass of so many rows, and is infinite where that fails. It is asked for few sizes,
    and for none that is likely to take too long.
    """
    lone = seconds_of(1)
    if lone == math.inf:
        return None
    # No pass takes longer than its rows would one by one, so this size needs no further evidence.
    rows = min(_power_of_two(_allowed_seconds(1, lone) / lone), USUAL_BATCH_ROWS, most)
    if lone > _LONG_SECONDS:
        return rows, rows * lone
    timings = {rows: seconds_of(rows)}
    if timings[rows] == math.inf:
        return None
    while rows < most:
        lone = min(lone, timings[rows])
        larger = min(2 * rows, most)
        allowed = _allowed_seconds(larger, lone)
        if lone + (timings[rows] - lone) * (larger - 1) / (rows - 1) > allowed:
            break
        seconds = seconds_of(larger)
        if seconds == math.inf and rows > USUAL_BATCH_ROWS:  # leave memory for other instances and models
            del timings[rows]
        if seconds > allowed:
            break
        rows = larger
        timings[rows] = seconds
    rows = _smallest_efficient(timings)
    return rows, timings[rows]


def _allowed_seconds(rows: int, lone: float) -> float:
    return max(_LONG_SECONDS if rows <= USUAL_BATCH_ROWS else _SHORT_SECONDS, _LONE_ROWS * lone)


def _smallest_efficient(timings: dict[int, float]) -> int:
    """Never below the usual size: a batch of real inputs also gains by sorting them, which samples hide."""
    least = min(max(timings), USUAL_BATCH_ROWS)
    costs = {rows: (seconds + _HAND_OFF_SECONDS) / rows for rows, seconds in timings.items() if rows >= least}
    return min(rows for rows, cost in costs.items() if cost <= _NEAR_BEST * min(costs.values()))


def _power_of_two(most: float) -> int:
    return 1 << (max(int(most), 1).bit_length() - 1)


def row_bytes(signature: Signature, inputs: Tensors) -> int:
    """Of the mean row."""
    axes = {t.name: t.shape.index(BATCH) for t in signature.inputs if BATCH in t.shape and t.name in inputs}
    rows = next((inputs[name].shape[axis] for name, axis in axes.items()), 0)
    return size_of({name: inputs[name] for name in axes}) // max(rows, 1)


def limited(policy: Policy, signature: Signature, measured: Measured | None, timeout: float) -> Policy:
    """Adds what the measurement did not know: the deadline, and that real rows may be larger than samples."""
    if measured is None:
        return policy
    share = min(_DEADLINE_SHARE * timeout / measured.seconds, 1)
    rows = max(int(measured.rows * share), 1)
    policy = policy._replace(max_rows=rows)
    if rows <= USUAL_BATCH_ROWS or has_equal_rows(signature):
        return policy
    usual_bytes = _LARGE_ROW * max(measured.row_bytes, 1)
    return policy._replace(weigh=partial(_weight, signature, usual_bytes, rows // USUAL_BATCH_ROWS))


def _weight(signature: Signature, usual_bytes: int, most: int, inputs: Tensors) -> int:
    return min(max(math.ceil(row_bytes(signature, inputs) / usual_bytes), 1), most)
