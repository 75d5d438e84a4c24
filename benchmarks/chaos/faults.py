"""Kill, freeze and cut off one of two replicas, under load."""

import time
from collections import defaultdict
from collections.abc import Callable

from benchmarks.chaos.load import Figures, ask, model, percentile, steady
from benchmarks.chaos.subject import Order
from tests.serving import Served, eventually, serve, service


def losses(served: Served) -> int:
    return served.log.count("lost victim at")


def wait_for_replicas(served: Served, count: int) -> None:
    eventually(
        lambda: (
            f'ensemble_replicas{{model="victim"}} {count}.0' in served.http.get(f"{served.url}/metrics").text
        )
    )


def kill(served: Served, replica: str) -> None:
    served.member(replica).kill()


def freeze(served: Served, replica: str) -> None:
    """For as long as the router takes to give up on it."""
    process, before = served.member(replica), losses(served)
    process.suspend()
    try:
        eventually(lambda: losses(served) > before)
    finally:
        process.resume()


def cut(served: Served, replica: str) -> None:
    # The order's own connection goes with the rest.
    assert ask(f"{served.replicas[replica]}/v2/models/victim", Order.CUT_LINKS) == "no reply"


FAULTS = (kill, freeze, cut)


def strike(served: Served, fault: Callable[[Served, str], None], replica: str, replicas: int) -> None:
    """Returns once the replica has been lost, is back, and works for the router again."""
    before = losses(served)
    fault(served, replica)
    eventually(lambda: losses(served) > before)
    wait_for_replicas(served, replicas)
    passes = served.metric("ensemble_batch_rows_count", replica)
    eventually(lambda: served.metric("ensemble_batch_rows_count", replica) > passes)


def run(rounds: int = 20) -> Figures:
    seconds = defaultdict(list)
    spec = {"models": [model(replicas=2, options={"seconds": 0.005}, batching={"maxBatchSize": 4})]}
    with serve(service(spec), split=True) as served:
        wait_for_replicas(served, 2)
        with steady(served.model_url) as caller:
            for turn in range(rounds):
                for fault in FAULTS:
                    started = time.perf_counter()
                    strike(served, fault, f"victim-{turn % 2}", 2)
                    seconds[fault.__name__].append(time.perf_counter() - started)
    assert caller.outcomes.keys() == {"right"}, caller.outcomes
    return {
        "rounds of each fault": rounds,
        "outcomes": dict(caller.outcomes),
        "slowest request, s": round(max(caller.seconds["right"]), 2),
        "median from fault to rejoining, s": {
            name: round(percentile(s, 0.5), 1) for name, s in seconds.items()
        },
    }
