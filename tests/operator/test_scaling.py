"""The autoscaler's decision, on simulated load."""

import asyncio
import itertools
import random

import pytest
from prometheus_client import generate_latest

from ensemble_operator import polling
from ensemble_operator.autoscaler import Autoscaler
from ensemble_operator.canary.trial import Trial
from ensemble_operator.children import Revision
from ensemble_operator.measuring import Reading, loads_of
from ensemble_operator.objects import Key
from ensemble_operator.observed import Observed
from ensemble_operator.scaling import Load, Replicas, advise
from ensemble_runtime.observability import metrics
from ensemble_runtime.spec.parse import parse_service
from ensemble_runtime.spec.placement import pods_of
from ensemble_runtime.spec.pod import Autoscaling
from ensemble_runtime.spec.split import Split
from tests.kubectl import ensemble
from tests.operator.stage import model

POLICY = Autoscaling(maxReplicas=20)
TICK, DELAY = 5, 300
MINUTE = 60 // TICK


def simulate(demands, replicas=1, start_ticks=0):
    """The replica count at each tick. A demand is in fully busy replicas; None is a failed measurement."""
    counts, history = [replicas] * (start_ticks + 1), ()
    for tick, demand in enumerate(demands):
        ready, loads = min(counts[-start_ticks - 1 :]), []
        if demand is not None:
            wait = 0.02 * demand / (ready - demand) if demand < ready else 10  # as in a single queue
            loads = [Load(min(demand, ready), 1, wait, 0.02)]
        now = Replicas(counts[-1], ready, ready if loads else 0)
        count, history = advise(POLICY, now, loads, history, tick * TICK, DELAY)
        counts.append(count)
    return counts[start_ticks + 1 :]


def test_a_tenfold_load_is_met_within_three_measurements():
    counts = simulate([0.5] * MINUTE + [5] * MINUTE)
    assert set(counts[:MINUTE]) == {1} and counts[MINUTE + 2] >= 5 / 0.77


def test_replicas_that_are_still_starting_are_not_asked_for_again():
    assert max(simulate([2] * 10 * MINUTE, start_ticks=3 * MINUTE)) == 3


def test_replicas_go_only_after_the_whole_delay_without_need_of_them():
    counts = simulate([2] * MINUTE + [0.1] * 6 * MINUTE, replicas=3)
    assert set(counts[: 6 * MINUTE - 1]) == {3} and counts[-1] == 1


def test_a_restarted_operator_also_waits_the_whole_delay():
    counts = simulate([0] * 6 * MINUTE, replicas=5)
    assert set(counts[: 5 * MINUTE]) == {5} and counts[-1] == 1


@pytest.mark.parametrize("mean", [0.6, 0.7, 0.77, 1.4, 2.1, 3.5, 7])
def test_a_noisy_load_at_a_threshold_does_not_flap(mean):
    noise = random.Random(0)
    counts = simulate([mean * noise.uniform(0.85, 1.15) for _ in range(120 * MINUTE)])[15 * MINUTE :]
    assert sum(a != b for a, b in itertools.pairwise(counts)) <= 2


def test_missing_measurements_change_nothing_and_do_not_count_as_idle_time():
    assert set(simulate([0] + [None] * 20 * MINUTE + [0] * 4 * MINUTE, replicas=4)) == {4}


def test_one_unmeasured_replica_prevents_scaling_down_but_not_up():
    idle_since_long = ((0, 1),)
    assert advise(POLICY, Replicas(4, 4, 3), [Load(0)], idle_since_long, 1000, DELAY)[0] == 4
    assert advise(POLICY, Replicas(4, 4, 3), [Load(3)], idle_since_long, 1000, DELAY)[0] == 5


def test_replicas_that_never_found_a_node_are_given_up_when_the_load_has_passed():
    assert advise(POLICY, Replicas(5, 2, 2), [Load(0)], ((0, 5),), 1000, DELAY)[0] == 1


def test_the_bounds_hold():
    assert max(simulate([100] * MINUTE)) == 20
    assert (
        advise(
            Autoscaling(minReplicas=2, maxReplicas=3), Replicas(2, 2, 2), [Load(0)], ((0, 1),), 1000, DELAY
        )[0]
        == 2
    )


@pytest.mark.parametrize(
    ("fullness", "wait", "replicas"), [(0.1, 0.001, 1), (0.9, 0.001, 2), (0.1, 0.02, 2), (0.9, 0.5, 3)]
)
def test_a_busy_batcher_grows_only_when_its_batches_fill_or_callers_wait(fullness, wait, replicas):
    assert advise(POLICY, Replicas(1, 1, 1), [Load(1, fullness, wait, 0.02)], (), 0, DELAY)[0] == replicas


def test_the_load_is_read_from_the_runtimes_own_metrics():
    batching = {"maxBatchSize": 8, "maxQueueDelay": "10ms"}
    pod = pods_of(parse_service(ensemble("demo", models=[model("measured", batching=batching)])))[0]
    before = Reading.parse(generate_latest().decode(), 0)
    metrics.BUSY_SECONDS.labels("measured").inc(3)
    for rows in (2, 6):
        metrics.BATCH_ROWS.labels("measured").observe(rows)
        metrics.PASS_SECONDS.labels("measured").observe(1.5)
        metrics.QUEUE_SECONDS.labels("measured").observe(0.11)
    after = Reading.parse(generate_latest().decode(), 5)

    rates = after.rates_since(before)
    assert loads_of(pod, [rates, rates], routers=[rates]) == [pytest.approx(Load(1.2, 0.5, 0.2, 1.5))]
    metrics.MAX_BATCH_ROWS.labels("measured").set(16)
    rates = Reading.parse(generate_latest().decode(), 5).rates_since(before)
    assert loads_of(pod, [rates], routers=[])[0].fullness == pytest.approx(0.25)
    metrics.MAX_BATCH_ROWS.remove("measured")
    restarted = Reading(10, dict.fromkeys(after.counters, 0))
    assert restarted.rates_since(after) is None


def test_a_pods_load_is_the_mean_of_the_workers_that_ran_throughout():
    def reading(time, *busy):
        lines = [f'ensemble_busy_seconds_total{{model="m",worker="{n}"}} {s}' for n, s in enumerate(busy)]
        return Reading.parse("\n".join(["process_cpu_seconds_total 1", *lines]), time)

    busy = ("ensemble_busy_seconds_total", "m")
    assert reading(10, 19, 15).rates_since(reading(0, 10, 10))[busy] == pytest.approx(0.7)
    assert reading(10, 19, 1).rates_since(reading(0, 10, 10))[busy] == 0.9  # one was replaced
    assert reading(10, 19, 500).rates_since(reading(0, 10))[busy] == 0.9  # one had not answered
    assert reading(10, 1, 1).rates_since(reading(0, 10, 10)) is None


@pytest.mark.looptime
async def test_a_service_whose_numbers_overflow_does_not_stop_the_others_from_scaling(monkeypatch):
    async def busy(_):
        now = asyncio.get_running_loop().time()
        return Reading(now, {("process_cpu_seconds_total", ""): now})

    monkeypatch.setattr(polling, "read", busy)
    monkeypatch.setattr(Observed, "addresses", lambda *_: ["pod"])
    monkeypatch.setattr(Observed, "replicas", lambda *_: 1)
    autoscaler = Autoscaler(lambda _: None, TICK, DELAY)
    for name, target in (("odd", 1e-320), ("plain", 0.5)):
        item = ensemble(name, models=[model("a")], router={"autoscaling": {"maxReplicas": 3}})
        revision = Revision.of(parse_service(item))
        vars(revision.service.spec.router.autoscaling)["target_utilization"] = target  # past validation
        autoscaler.follow(Key("space", name), Observed(item, []), revision, revision.router)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(autoscaler.run(), 3.5 * TICK)
    assert list(autoscaler.advice(Key("space", "plain")).values()) == [2]


@pytest.mark.looptime
async def test_a_canary_with_a_weight_grows_and_the_serving_revision_does_not_shrink(monkeypatch):
    async def read(address):
        now = asyncio.get_running_loop().time()
        is_busy = address == new.router.revision
        return Reading(now, {("process_cpu_seconds_total", ""): now * is_busy})

    router = {"autoscaling": {"maxReplicas": 5}}
    items = [ensemble("demo", models=[model("a", n)], router=router) for n in (1, 2)]
    old, new = (Revision.of(parse_service(item)) for item in items)
    monkeypatch.setattr(polling, "read", read)
    monkeypatch.setattr(Observed, "addresses", lambda _, workload: [workload.revision])
    monkeypatch.setattr(Observed, "replicas", lambda _, workload: 3 if workload == old.router else 1)
    monkeypatch.setattr(Observed, "recorded", lambda *_: old)
    monkeypatch.setattr("ensemble_operator.autoscaler.metrics_addresses", lambda _: [new.router.revision])
    split = Split(step="1/1", revision=new.router.revision, addresses=[], weight=90)
    autoscaler, key = Autoscaler(lambda _: None, TICK, DELAY), Key("space", "demo")

    async def advice_after(seconds, trial):
        autoscaler.follow(key, Observed(items[1], []), new, old.router, trial)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(autoscaler.run(), seconds)
        return autoscaler.advice(key)

    assert await advice_after(2 * DELAY, Trial(None, None, old.router, split)) == {
        old.router: 3,
        new.router: 2,
    }
    assert await advice_after(DELAY / 2, None) == {old.router: 3}
    assert await advice_after(DELAY, None) == {old.router: 1}


def test_a_routers_load_is_its_share_of_the_cpu_that_it_may_use():
    item = ensemble("demo", models=[model("a")], router={"resources": {"limits": {"cpu": "500m"}}})
    rates = {("process_cpu_seconds_total", ""): 0.4}
    assert loads_of(pods_of(parse_service(item))[-1], [rates], [rates]) == [Load(0.8)]
