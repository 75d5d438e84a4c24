"""One request crashes or hangs its model, or holds the GIL, and every other caller must be answered."""

import time
from collections.abc import Sequence

import numpy as np

from benchmarks.chaos import faults
from benchmarks.chaos.load import Caller, Figures, model, steady
from benchmarks.chaos.subject import Order
from ensemble_runtime.errors import ServingError
from tests.serving import Served, eventually, serve, service

Rows = Sequence[tuple[int, Order]]

GOOD = [(1, Order.ANSWER)]
CRASH = [(1, Order.CRASH)]
HANG = [(1, Order.HANG)]

# Each with the numbers of replicas that must survive it.
REQUESTS: dict[str, tuple[Rows, tuple[int, ...]]] = {
    "one row crashes": (CRASH, (2, 3)),
    "every slice crashes": (CRASH * 400, (2, 3)),
    "later slices crash": (GOOD * 200 + CRASH * 400, (2, 3)),
    "one row hangs": (HANG, (3,)),
    "every slice hangs": (HANG * 400, (3,)),
    "later slices hang": (GOOD * 200 + HANG * 400, (3,)),
    "holds the GIL for 7 s": ([(7, Order.HOLD_GIL)], (2, 3)),
    "holds the GIL for 15 s": ([(15, Order.HOLD_GIL)], (2, 3)),
    "later slices hold the GIL": (GOOD * 200 + [(1, Order.HANG_WITH_GIL)] * 400, (3,)),
}


def send_among_others(served: Served, rows: Rows, seconds: float) -> tuple[int, Caller]:
    """Return the status of a request with this deadline, and what happened to the other callers."""
    # So many rows that every replica is busy, and that whole requests do not fill a batch.
    with steady(served.model_url, callers=50, rows=3) as others:
        eventually(lambda: others.outcomes["right"] > 50)
        try:
            served.call({"x": np.array(rows, np.float64)}, {"timeout": int(seconds * 1e6)})
            status = 200
        except ServingError as error:
            status = error.status
        answered = others.outcomes.total()
        eventually(lambda: others.outcomes.total() > answered + 50)
    return status, others


def trial(rows: Rows, replicas: int, seconds: float = 15) -> Figures:
    spec = {"models": [model(replicas=replicas, options={"seconds": 0.005})]}
    with serve(service(spec), split=True) as served:
        faults.wait_for_replicas(served, replicas)
        started = time.perf_counter()
        status, others = send_among_others(served, rows, seconds)
        figures: Figures = {
            "its status": status,
            "seconds": round(time.perf_counter() - started, 1),
            "links lost": faults.losses(served),
            "others": dict(others.outcomes),
            "slowest of them, s": round(max(others.seconds["right"]), 1),
        }
        assert others.outcomes.keys() == {"right"}, figures
        # Hung replicas would hold up the stop.
        for replica in served.replicas:
            if served.member(replica):
                faults.kill(served, replica)
    return figures


def run() -> Figures:
    return {
        f"{name}, {replicas} replicas": trial(rows, replicas)
        for name, (rows, counts) in REQUESTS.items()
        for replicas in counts
    }
