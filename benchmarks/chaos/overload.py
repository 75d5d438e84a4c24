"""Five times what a model can take, from callers that do not wait for each other."""

import asyncio
import contextlib
import random
import time

import uvloop

from benchmarks.chaos.load import Caller, Figures, model, percentile, steady
from benchmarks.chaos.watch import watching
from tests.serving import Served, serve, service

DEADLINE = 0.5
TIMES = 5


def open_loop(served: Served, rate: float, seconds: float, deadline: float = DEADLINE) -> Caller:
    """Arrivals at random, as of independent users."""
    caller, chance = Caller(served.model_url), random.Random(0)

    async def run() -> None:
        with contextlib.closing(caller):
            async with asyncio.TaskGroup() as group:
                due = started = time.perf_counter()
                while (due := due + chance.expovariate(rate)) < started + seconds:
                    await asyncio.sleep(due - time.perf_counter())
                    group.create_task(caller.ask(timeout=int(deadline * 1e6)))

    uvloop.run(run())
    assert caller.outcomes.keys() <= {"right", "429", "504"}, caller.outcomes
    assert caller.outcomes["right"] and caller.outcomes["429"], caller.outcomes
    return caller


def _measure(split: bool, seconds: float) -> Figures:
    spec = {"models": [model(options={"seconds": 0.025}, batching={"maxBatchSize": 8})]}
    with serve(service(spec), split) as served:
        with steady(served.model_url, 64) as warm:
            time.sleep(0.5)
            before = warm.outcomes["right"]
            time.sleep(3)
            peak = (warm.outcomes["right"] - before) / 3
        rows = served.batches("victim")[1]
        with watching(served) as vitals:
            caller = open_loop(served, TIMES * peak, seconds)
        computed = served.batches("victim")[1] - rows
    # The queue takes one deadline to empty after the last arrival.
    in_time = sum(took <= DEADLINE for took in caller.seconds["right"]) / (seconds + DEADLINE)
    third = len(vitals.mib) // 3
    growth = max(vitals.mib[-third:]) - max(vitals.mib[:third])
    figures: Figures = {
        "peak, requests/s": round(peak),
        "answers within the deadline, % of peak": round(100 * in_time / peak, 1),
        "outcomes": dict(caller.outcomes),
        "rows computed": computed,
        "refusal p99, ms": round(1000 * percentile(caller.seconds["429"], 0.99), 1),
        "slowest probe or scrape, ms": round(1000 * max(vitals.seconds), 1),
        "memory growth from the first third to the last, MiB": round(growth, 1),
    }
    assert in_time >= 0.9 * peak and growth < 10 and max(vitals.seconds) < 1, figures
    return figures


def run(seconds: float = 10) -> Figures:
    return {"one process": _measure(False, seconds), "--split": _measure(True, seconds)}
