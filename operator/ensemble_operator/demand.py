"""Ask routers which model pods are in use, where a service has any that may scale to zero.

Each router holds one request of ours open, and answers it when a pod is wanted. At rest that is a request
every 25 seconds. The routers keep the facts, so a new leader knows them after its first request.
"""

import asyncio
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ensemble_operator import polling
from ensemble_operator.objects import Key
from ensemble_runtime.spec.sleep import DEMAND_PATH, LONGEST_WAIT_SECONDS, Demand

_LEAST_PAUSE_SECONDS = 0.1  # a pod runs its owner's code, and may answer at once every time
_LONGEST_PAUSE_SECONDS = 5.0
_LOST_SECONDS = 15


class Report(NamedTuple):
    """What one router has said, by the name of each model pod. It is empty while the router is silent."""

    wanted: frozenset[str] = frozenset()
    idle: frozenset[str] = frozenset()  # for long enough to sleep
    offer_bytes: Mapping[str, int] = {}  # of the offers that it has for us to store
    is_lost: bool = False  # it has not answered for a while, so it may be holding requests


class Router(NamedTuple):
    address: str
    has_started: bool  # when this changes, its silence so far is forgotten
    delays: tuple[tuple[str, float], ...]  # how long each of its model pods must be idle before it sleeps


class Demands:
    def __init__(self, changed: Callable[[Key], None]) -> None:
        self._changed = changed
        self._tasks: dict[Key, dict[Router, asyncio.Task[None]]] = {}
        self._reports: dict[Key, dict[str, Report]] = {}

    def reports(self, key: Key) -> dict[str, Report]:
        """By the address of each router."""
        return dict(self._reports.get(key, {}))

    def follow(self, key: Key, routers: set[Router]) -> None:
        """Listen to these routers of the service, and to no others."""
        tasks = self._tasks.setdefault(key, {})
        reports = self._reports.setdefault(key, {})
        for router in tasks.keys() - routers:
            tasks.pop(router).cancel()
            reports.pop(router.address, None)
        for router in routers - tasks.keys():
            tasks[router] = asyncio.create_task(self._listen(key, router))
        if not routers:
            del self._tasks[key], self._reports[key]

    async def _listen(self, key: Key, router: Router) -> None:
        loop = asyncio.get_running_loop()
        delays = dict(router.delays)
        demand = None
        heard_at = loop.time()
        while True:
            if demand := await _ask(router.address, demand, delays):
                heard_at = loop.time()
                report = _report_of(demand, delays)
            else:
                report = Report(is_lost=loop.time() - heard_at > _LOST_SECONDS)
            if report != self._reports[key].get(router.address, Report()):
                self._reports[key][router.address] = report
                self._changed(key)
            silent_seconds = loop.time() - heard_at
            await asyncio.sleep(min(max(silent_seconds / 4, _LEAST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS))


async def _ask(address: str, last: Demand | None, delays: Mapping[str, float]) -> Demand | None:
    wait = _seconds_to_wait(last, delays) if last else 0
    query = f"?after={last.version}&wait={wait:.3f}" if last else ""
    # A router that stops breaks the request that it holds, which is no sign of a firewall.
    text = await polling.text_at(address, DEMAND_PATH + query, wait, counts_errors=False)
    try:
        return Demand.model_validate_json(text or "")
    except ValueError:
        return None


def _seconds_to_wait(last: Demand, delays: Mapping[str, float]) -> float:
    """Until the first pod may have been idle for long enough."""
    left = (delays.get(name, math.inf) - use.idle_seconds for name, use in last.pods.items())
    return min([LONGEST_WAIT_SECONDS, *(max(seconds, 1) for seconds in left if seconds > 0)])


def _report_of(demand: Demand, delays: Mapping[str, float]) -> Report:
    uses = {name: use for name, use in demand.pods.items() if name in delays}
    return Report(
        wanted=frozenset(name for name, use in uses.items() if use.is_wanted),
        idle=frozenset(name for name, use in uses.items() if use.idle_seconds >= delays[name]),
        offer_bytes={name: use.offer_bytes for name, use in uses.items() if use.offer_bytes > 0},
    )
