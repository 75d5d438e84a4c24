"""The models in a bare loop on every core, with no server, no parsing and no waiting for rows."""

import multiprocessing
import os
import time

from benchmarks.harness import workloads
from benchmarks.harness.load import Load, Sample
from benchmarks.harness.table import Side

_PADDED_ROWS = 32
_SORTED_ROWS = (4, 8, 16, 32)


class Floor:
    """`sorted` orders the requests by length, at the best batch size; `padded` keeps their order.

    `whole` gives the model one request at a time, for requests that have many rows.
    """

    def __init__(self, side: Side) -> None:
        self._sort = side.form == "sorted"
        self._work = workloads.get(side.workload)
        self._work.fused()  # so that a model which must be trained is trained once
        self.settings = {"batch": 1 if side.form == "whole" else _PADDED_ROWS}
        if self._sort:
            self.settings["batch"] = max(_SORTED_ROWS, key=lambda rows: self._rate(rows, 0.6))

    def prepare(self, load: Load) -> None:
        """There is nothing to wait for."""

    def measure(self, load: Load, seconds: int) -> Sample:
        return {"rps": self._rate(self.settings["batch"], seconds), "errors": 0}

    def stop(self) -> None:
        """Its processes end with each run."""

    def _rate(self, rows: int, seconds: float) -> float:
        cores = len(os.sched_getaffinity(0))
        with multiprocessing.get_context("fork").Pool(cores) as pool:
            rates = pool.starmap(_loop, [(self._work, self._sort, rows, seconds)] * cores)
            pool.close()
            pool.join()
        return sum(rates)


def _loop(work: workloads.Workload, sort: bool, rows: int, seconds: float) -> float:
    run, requests = work.fused(), work.requests()
    if sort:
        requests.sort(key=lambda request: request[0].size)
    batches = [requests[at : at + rows] for at in range(0, len(requests), rows)]
    run(batches[-1])
    done, started = 0, time.perf_counter()
    while (spent := time.perf_counter() - started) < seconds:  # whole rounds, since batches differ in cost
        done += sum(len(run(batch)) for batch in batches)
    return done / spent
