"""Poll the serving pods of services that have `autoscaling`, and keep advice for the next reconcile."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

import httpx

from ensemble_operator import metrics
from ensemble_operator.children import Revision
from ensemble_operator.measuring import Reading, Series, loads_of
from ensemble_operator.objects import Key, Workload, condition_of
from ensemble_operator.observed import Observed
from ensemble_operator.scaling import History, Replicas, advise
from ensemble_runtime.spec.placement import HTTP_PORT, Pod
from ensemble_runtime.spec.service import ROUTER

_POLLS_AT_ONCE = 32
_POLL_TIMEOUT_SECONDS = 3
_MOST_BYTES = 4 * 2**20  # a pod runs its owner's code, and may answer with anything


class _Followed(NamedTuple):
    pods: dict[Workload, Pod]  # the router is last
    replicas: dict[Workload, int]
    addresses: dict[Workload, list[str]]  # of ready pods


class Autoscaler:
    def __init__(self, changed: Callable[[Key], None], interval: float, down_delay: float) -> None:
        self._changed, self._interval, self._down_delay = changed, interval, down_delay
        self._followed: dict[Key, _Followed] = {}
        self._advice: dict[Key, dict[Workload, tuple[int, History]]] = {}
        self._readings: dict[str, Reading] = {}
        self._slots = asyncio.Semaphore(_POLLS_AT_ONCE)

    def advice(self, key: Key) -> dict[Workload, int]:
        return {workload: replicas for workload, (replicas, _) in self._advice.get(key, {}).items()}

    def forget(self, key: Key) -> None:
        self._followed.pop(key, None)
        self._advice.pop(key, None)

    def follow(self, key: Key, observed: Observed, newest: Revision | None, serving: Workload | None) -> None:
        """Only the revision that serves has a load to measure."""
        latest = newest.pods if newest else {}
        revision = newest if serving in latest else observed.recorded(serving) if serving else None
        pods = {w: latest.get(w, pod) for w, pod in revision.pods.items()} if revision else {}
        if not any(pod.settings.autoscaling for pod in pods.values()):
            self.forget(key)
            return
        addresses = {
            workload: [
                pod["status"]["podIP"]
                for pod in observed.staying(workload)
                if condition_of(pod, "Ready").get("status") == "True" and "podIP" in pod["status"]
            ]
            for workload in pods
        }
        self._followed[key] = _Followed(pods, {w: observed.replicas(w) for w in pods}, addresses)

    async def run(self) -> None:
        limits = httpx.Limits(max_keepalive_connections=0)
        async with httpx.AsyncClient(trust_env=False, limits=limits) as client:
            while True:
                await asyncio.sleep(self._interval)
                await self._poll(client)

    async def _poll(self, client: httpx.AsyncClient) -> None:
        addresses = {
            address
            for followed in self._followed.values()
            for workload, pod in followed.pods.items()
            if pod.settings.autoscaling or pod.name == ROUTER
            for address in followed.addresses[workload]
        }
        found = await asyncio.gather(*(self._read(client, address) for address in addresses))
        last, self._readings = self._readings, {a: r for a, r in zip(addresses, found, strict=True) if r}
        rates = {a: reading.rates_since(last[a]) for a, reading in self._readings.items() if a in last}
        for key, followed in self._followed.items():
            measured = {
                w: [r for a in found if (r := rates.get(a))] for w, found in followed.addresses.items()
            }
            self._advise(key, followed, measured)

    def _advise(self, key: Key, followed: _Followed, measured: dict[Workload, list[Series]]) -> None:
        now, routers = asyncio.get_running_loop().time(), measured[next(reversed(followed.pods))]
        last, advice = self._advice.get(key, {}), {}
        for workload, pod in followed.pods.items():
            if policy := pod.settings.autoscaling:
                current, history = last.get(workload, (followed.replicas[workload], ()))
                loads = loads_of(pod, measured[workload], routers)
                replicas = Replicas(current, len(followed.addresses[workload]), len(measured[workload]))
                advice[workload] = advise(policy, replicas, loads, history, now, self._down_delay)
                if advice[workload][0] != followed.replicas[workload]:
                    self._changed(key)
        self._advice[key] = advice

    async def _read(self, client: httpx.AsyncClient, address: str) -> Reading | None:
        url = httpx.URL(scheme="http", host=address, port=HTTP_PORT, path="/metrics")
        try:
            async with (
                self._slots,
                asyncio.timeout(_POLL_TIMEOUT_SECONDS),
                client.stream("GET", url, headers={"Accept-Encoding": "identity"}) as response,
            ):
                body = bytearray()
                async for chunk in response.raise_for_status().aiter_raw():
                    body += chunk
                    if len(body) > _MOST_BYTES:
                        raise ValueError("too many metrics")
            return Reading.parse(body.decode(), asyncio.get_running_loop().time())
        except Exception:  # whatever one pod answers, the other services must go on scaling
            metrics.POLL_ERRORS.inc()
            return None
