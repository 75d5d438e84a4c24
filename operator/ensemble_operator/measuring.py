"""From pods' Prometheus counters to the load on each model."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from kubernetes.utils.quantity import parse_quantity
from prometheus_client.parser import text_string_to_metric_families

from ensemble_operator.scaling import Load
from ensemble_runtime.spec.fields import seconds
from ensemble_runtime.spec.placement import PodDefinition
from ensemble_runtime.spec.service import ROUTER

_CPU = "process_cpu_seconds_total"
_BUSY = "ensemble_busy_seconds_total"
_ROWS = "ensemble_batch_rows"
_MAX_ROWS = "ensemble_max_batch_rows"
_PASS = "ensemble_pass_duration_seconds"
_QUEUE = "ensemble_queue_duration_seconds"
_WHOLE = "ensemble_graph_whole"
_TOTALS = [f"{name}_{part}" for name in (_ROWS, _PASS, _QUEUE) for part in ("sum", "count")]
_READ = (_CPU, _BUSY, _MAX_ROWS, *_TOTALS)

Counters: TypeAlias = dict[tuple[str, str], float]  # by the metric's name and its `model` label


class Reading(NamedTuple):
    time: float
    counters: Counters
    whole: bool = False  # a router has reached every model of its graph, and their signatures fit
    workers: Mapping[str, Counters] = {}  # of a pod that has several; `counters` are then its supervisor's

    @classmethod
    def parse(cls, text: str, time: float) -> "Reading":
        # The parser is slow, so it gets only the lines that we need.
        wanted = "\n".join(line for line in text.splitlines() if line.startswith((*_READ, _WHOLE)))
        samples = [sample for family in text_string_to_metric_families(wanted) for sample in family.samples]
        processes: defaultdict[str, Counters] = defaultdict(dict)
        for s in samples:
            if s.name != _WHOLE:
                processes[s.labels.get("worker", "")][s.name, s.labels.get("model", "")] = s.value
        counters = processes.pop("", {})
        if not counters or not all(math.isfinite(sample.value) for sample in samples):
            raise ValueError("these are not a serving pod's metrics")
        whole = any(sample.value for sample in samples if sample.name == _WHOLE)
        return cls(time, counters, whole, dict(processes))

    def rates_since(self, last: "Reading") -> Counters | None:
        """Of the pod's process, or the mean of its workers. None if each has restarted in between."""
        pairs = [
            (last.workers[name], self.workers[name]) for name in last.workers.keys() & self.workers.keys()
        ]
        elapsed = self.time - last.time
        steady = []
        for before, after in pairs if self.workers else [(last.counters, self.counters)]:
            rates = {name: (value - before.get(name, 0)) / elapsed for name, value in after.items()}
            if min(rates.values()) >= 0:
                gauges = {name: value for name, value in after.items() if name[0] == _MAX_ROWS}
                steady.append(rates | gauges)
        names = {name for rates in steady for name in rates}
        return {name: statistics.fmean(rates.get(name, 0) for rates in steady) for name in names} or None


def loads_of(pod: PodDefinition, replicas: Sequence[Counters], routers: Sequence[Counters]) -> list[Load]:
    """One for each model in the pod, and one for a router's own work. The heaviest will decide."""
    if not replicas:
        return []
    loads = [Load(_busy(replicas, (_CPU, ""), _usable_cpu(pod)))] if pod.name == ROUTER else []
    for model in pod.models:
        # Most waiting is done at the routers, which hand a replica only what it can start soon.
        waits = [
            _mean(pods, _QUEUE, model.name) for pods in (replicas, () if pod.name == ROUTER else routers)
        ]
        delay = seconds(model.batching.max_queue_delay)
        # A pod of an earlier release does not say.
        full = statistics.fmean(r.get((_MAX_ROWS, model.name)) or model.batching.full_batch for r in replicas)
        loads.append(
            Load(
                busy=_busy(replicas, (_BUSY, model.name), 1),
                fullness=_mean(replicas, _ROWS, model.name) / full,
                wait_seconds=sum(max(wait - delay, 0) for wait in waits),
                pass_seconds=_mean(replicas, _PASS, model.name),
            )
        )
    return loads


def _busy(pods: Sequence[Counters], name: tuple[str, str], full: float) -> float:
    # A long pass is counted whole in the interval in which it ends.
    return sum(min(rates.get(name, 0) / full, 1) for rates in pods)


def _mean(pods: Sequence[Counters], histogram: str, model: str) -> float:
    total, count = (sum(r.get((f"{histogram}_{part}", model), 0) for r in pods) for part in ("sum", "count"))
    return total / count if count else 0


def _usable_cpu(pod: PodDefinition) -> float:
    """A router is one event loop: it can use one core, or less if its limit says so."""
    try:
        return min(float(parse_quantity((pod.settings.resources or {})["limits"]["cpu"])), 1) or 1
    except (KeyError, TypeError, ValueError):
        return 1
