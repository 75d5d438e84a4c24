"""Poll the serving pods of services that have `autoscaling`, and keep advice for the next reconcile."""

import asyncio
import logging
from collections.abc import Callable
from typing import NamedTuple

from ensemble_operator import polling
from ensemble_operator.canary.trial import Trial
from ensemble_operator.children import Revision
from ensemble_operator.demand import Demands
from ensemble_operator.measuring import Counters, Reading, loads_of
from ensemble_operator.objects import Key, Workload
from ensemble_operator.observed import Observed, metrics_addresses
from ensemble_operator.scaling import History, Replicas, advise
from ensemble_runtime.spec.placement import PodDefinition
from ensemble_runtime.spec.service import ROUTER

log = logging.getLogger(__name__)

_POLLS_AT_ONCE = 32


class _Followed(NamedTuple):
    pods: dict[Workload, PodDefinition]
    replicas: dict[Workload, int]
    addresses: dict[Workload, list[str]]  # of ready pods
    is_split: bool  # a canary answers a share of the requests


class Autoscaler:
    def __init__(self, changed: Callable[[Key], None], interval: float, down_delay: float) -> None:
        self._changed = changed
        self._interval = interval
        self.down_delay = down_delay
        self.demands = Demands(changed)
        self._followed: dict[Key, _Followed] = {}
        self._advice: dict[Key, dict[Workload, tuple[int, History]]] = {}
        self._readings: dict[str, Reading] = {}
        self._slots = asyncio.Semaphore(_POLLS_AT_ONCE)

    def advice(self, key: Key) -> dict[Workload, int]:
        return {workload: replicas for workload, (replicas, _) in self._advice.get(key, {}).items()}

    def forget(self, key: Key) -> None:
        self._followed.pop(key, None)
        self._advice.pop(key, None)

    def follow(
        self,
        key: Key,
        observed: Observed,
        newest: Revision | None,
        serving: Workload | None,
        trial: Trial | None = None,
    ) -> None:
        """Only the revision that serves, and a canary with a weight, have a load to measure."""
        is_split = bool(trial and trial.split and trial.split.weight)
        latest = newest.pods if newest else {}
        revision = observed.revision_of(serving, newest) if serving else None
        pods = {w: latest.get(w, pod) for w, pod in revision.pods.items()} if revision else {}
        if is_split:
            pods = latest | pods
        if not any(pod.settings.autoscaling and observed.replicas(w) for w, pod in pods.items()):
            self.forget(key)
            return
        addresses = {workload: observed.addresses(workload) for workload in pods}
        if newest and is_split:  # its routers work, but are not ready
            addresses[newest.router] = metrics_addresses(observed.started(newest.router))
        self._followed[key] = _Followed(pods, {w: observed.replicas(w) for w in pods}, addresses, is_split)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._interval)
            await self._poll()

    async def _poll(self) -> None:
        addresses = {
            address
            for followed in self._followed.values()
            for workload, pod in followed.pods.items()
            if pod.settings.autoscaling or pod.name == ROUTER
            for address in followed.addresses[workload]
        }
        found = await asyncio.gather(*map(self._read, addresses))
        last = self._readings
        self._readings = {a: r for a, r in zip(addresses, found, strict=True) if r}
        rates = {a: reading.rates_since(last[a]) for a, reading in self._readings.items() if a in last}
        for key, followed in self._followed.items():
            measured = {
                w: [r for a in found if (r := rates.get(a))] for w, found in followed.addresses.items()
            }
            try:
                self._advise(key, followed, measured)
            except Exception:  # its owner chooses the numbers, and the other services must go on scaling
                log.exception("%s/%s: cannot advise on replicas", *key)

    def _advise(self, key: Key, followed: _Followed, measured: dict[Workload, list[Counters]]) -> None:
        now = asyncio.get_running_loop().time()
        routers = [rates for workload in measured if workload.name == ROUTER for rates in measured[workload]]
        last = self._advice.get(key, {})
        advice = {}
        for workload, pod in followed.pods.items():
            if (policy := pod.settings.autoscaling) and followed.replicas[workload]:
                current, history = last.get(workload, (followed.replicas[workload], ()))
                if followed.is_split:
                    history = ()  # without one nothing shrinks, and either revision may soon get everything
                loads = loads_of(pod, measured[workload], routers)
                replicas = Replicas(current, len(followed.addresses[workload]), len(measured[workload]))
                advice[workload] = advise(policy, replicas, loads, history, now, self.down_delay)
                if advice[workload][0] != followed.replicas[workload]:
                    self._changed(key)
        self._advice[key] = advice

    async def _read(self, address: str) -> Reading | None:
        async with self._slots:
            return await polling.read(address)
