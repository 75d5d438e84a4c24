"""How much faster a rewritten model is."""

import time
from collections.abc import Callable
from typing import Any

from ensemble_runtime.tensors import Tensors

_SECONDS = 0.05  # of the original's time


def gain_of(before: Callable[[Tensors], Any], after: Callable[[Tensors], Any], batch: Tensors) -> float:
    times: list[list[float]] = [[], []]
    while len(times[0]) < 2 or sum(times[0]) < _SECONDS:
        for own, run in zip(times, (before, after), strict=True):
            started = time.perf_counter()
            run(batch)
            own.append(time.perf_counter() - started)
    return min(times[0]) / min(times[1])
