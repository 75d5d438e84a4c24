"""One reconcile: observe, decide, write the children, write the status.

What should exist follows from what does, and never from an earlier run.
"""

import asyncio
import contextlib
import random
from typing import NamedTuple

from ensemble_operator import (
    deadline,
    events,
    faults,
    movable,
    pins,
    polling,
    reporting,
    traffic,
    upgrade,
)
from ensemble_operator.api import TRANSIENT, Api, timestamp
from ensemble_operator.applied import dropped_by_kubectl, was_accepted
from ensemble_operator.autoscaler import Autoscaler
from ensemble_operator.canary import promotion, trial
from ensemble_operator.canary.place import CanaryStatus
from ensemble_operator.children import Revision
from ensemble_operator.faults import Fault, FaultError, seconds_between
from ensemble_operator.objects import (
    CHILDREN,
    ENSEMBLE,
    EVENT,
    PINNED_ANNOTATION,
    POD,
    SERVICE_LABEL,
    SLEEP_ANNOTATION,
    Key,
    Object,
    Workload,
)
from ensemble_operator.observed import Observed, metrics_addresses
from ensemble_operator.rollout import RolloutPlan, decide, upkeep
from ensemble_operator.settings import Settings
from ensemble_operator.sleeping import Sleepers
from ensemble_operator.status import problems_of, status_of
from ensemble_operator.writing import Writer
from ensemble_runtime.spec.parse import parse_service
from ensemble_runtime.spec.problems import Problem, SpecError

_RESYNC_SECONDS = 600
_UNWATCHED_SECONDS = 5  # for what no watch of ours reports: others' objects, quotas, events, metrics


class _Decision(NamedTuple):
    observed: Observed
    newest: Revision | None  # None while the spec is invalid
    sleepers: Sleepers
    plan: RolloutPlan


class Reconciler:
    def __init__(self, api: Api, autoscaler: Autoscaler, settings: Settings) -> None:
        self._api = api
        self._autoscaler = autoscaler
        self._settings = settings
        self._writer = Writer(api)

    async def __call__(self, key: Key) -> float | None:
        ensemble = await self._api.get(ENSEMBLE, *key)
        if ensemble is None or "deletionTimestamp" in ensemble["metadata"]:
            # Owner references remove the children.
            self._autoscaler.forget(key)
            self._autoscaler.demands.follow(key, set())
            self._writer.forget(key)
            reporting.forget(key)
            return None
        dropped = dropped_by_kubectl(ensemble)
        written, refusal = _parsed(ensemble, dropped)
        decision, failure = await self._carry_out(await self._decide(ensemble, written))
        waits = await self._report(decision, refusal or (failure.fault if failure else None), dropped)
        waits += await self._record_loads(decision)
        if failure and failure.__cause__:
            raise failure.__cause__  # the queue counts it, and tries again ever more slowly
        if failure or decision.plan.unproven:
            waits.append(_UNWATCHED_SECONDS)
        waits.append(_RESYNC_SECONDS * random.uniform(0.5, 1))
        return min(wait for wait in waits if wait > 0)

    async def _decide(self, ensemble: Object, written: Revision | None) -> _Decision:
        """The API server's cache may lag, which is harmless unless something is to be switched or deleted."""
        advised = self._autoscaler.advice(Key.of(ensemble))
        reports = self._autoscaler.demands.reports(Key.of(ensemble))
        observed = await self._observe(ensemble, resourceVersion="0")
        newest = written and upgrade.as_running(observed, written)
        sleepers = Sleepers(observed, newest, reports)
        plan = decide(observed, newest, sleepers.advice(advised), self._settings)
        proven = newest is not None and plan.unproven and await _has_whole_graph(observed, newest.router)
        if proven or plan.switches or plan.to_tell or plan.obsolete:
            observed = await self._observe(ensemble)
            newest = written and upgrade.as_running(observed, written)
            sleepers = Sleepers(observed, newest, reports)
            plan = decide(observed, newest, sleepers.advice(advised), self._settings, proven)
        return _Decision(observed, newest, sleepers, plan)

    async def _carry_out(self, decision: _Decision) -> tuple[_Decision, FaultError | None]:
        """Gives the decision as far as it could be carried out, and the first write that was refused."""
        observed, newest, sleepers, plan = decision
        key = Key.of(observed.ensemble)
        advised = sleepers.advice(self._autoscaler.advice(key))
        failure = await self._writer.write_all(
            observed, plan, lambda: upkeep(observed, newest, advised, self._settings)
        )
        if failure:
            plan = plan._replace(serving=traffic.serving_router(observed), obsolete=plan.abandoned)
        not_deleted = await self._writer.delete_all(observed.ensemble, plan.obsolete)
        self._autoscaler.follow(key, observed, newest, plan.serving, plan.trial)
        self._autoscaler.demands.follow(key, sleepers.routers(self._autoscaler.down_delay))
        for deployment in sleepers.to_wake():
            await self._api.replace(deployment)
        for pod, volumes in movable.changes(observed):
            with contextlib.suppress(*TRANSIENT):  # only a hint, which the next reconcile gives again
                await self._api.annotate(pod, {movable.ANNOTATION: volumes})
        return decision._replace(plan=plan), failure or not_deleted

    async def _report(
        self, decision: _Decision, refusal: Fault | None, dropped: list[Problem]
    ) -> list[float]:
        """Tell the routers who sleeps, and write the status. Gives the seconds until each is due again."""
        observed, newest, sleepers, plan = decision
        now = timestamp()
        unexplained = list(events.unexplained(observed, now))
        told = await self._causes_in_events(unexplained, now)
        states = sleepers.states(told, now)
        notices = list(sleepers.notices(states))
        for pod, notice in notices:
            with contextlib.suppress(*TRANSIENT):  # the next reconcile comes soon, and checks
                await self._api.annotate(pod, {SLEEP_ANNOTATION: notice})

        place = await _next_place(observed, newest, plan, now)
        remarks = sleepers.remarks(states, now)
        problems = problems_of(observed, newest, plan, told, now, remarks)
        status = status_of(observed, newest, plan, refusal, problems, place, now, dropped, remarks)
        await reporting.report(self._api, observed.ensemble, status)

        waits = [fault.stalls_in for fault in problems.values()]
        if notices or any(map(events.lacks_sandbox, unexplained)):
            waits.append(_UNWATCHED_SECONDS)
        if place and place.is_in_step:
            waits.append(promotion.seconds_until_next_look(place, now))
        if newest and "waitingSince" in status:
            waits.append(deadline.seconds_left(newest.service.spec, status["waitingSince"], now))
        return waits

    async def _record_loads(self, decision: _Decision) -> list[float]:
        """Keep what new pods have loaded. Gives the seconds until each of them should be checked."""
        observed = decision.observed
        return await asyncio.gather(
            *(self._pin(observed, *each) for each in pins.unpinned(observed).items()),
            *(self._store_offer(observed, *each) for each in decision.sleepers.unstored().items()),
        )

    async def _observe(self, ensemble: Object, **query: str) -> Observed:
        namespace, name = Key.of(ensemble)
        query["labelSelector"] = f"{SERVICE_LABEL}={name}"
        lists = await asyncio.gather(*(self._api.find(kind, namespace, **query) for kind in (*CHILDREN, POD)))
        return Observed(ensemble, (item for items in lists for item in items))

    async def _pin(self, observed: Observed, workload: Workload, pods: list[Object]) -> float:
        """Record the digests that these pods have loaded. Gives the seconds until that should be checked."""
        if digests := await pins.read(pods):
            await self._writer.create(observed.ensemble, pins.config_map(observed.name, workload, digests))
            # The kubelet refreshes a pod's volumes when the pod changes, and otherwise only each minute.
            if len(staying := observed.staying(workload)) > 1:
                for pod in staying:
                    await self._api.annotate(pod, {PINNED_ANNOTATION: "true"})
        return pins.pause(pods)

    async def _store_offer(self, observed: Observed, workload: Workload, router: str) -> float:
        """Gives the seconds until that should be checked."""
        if offer := await pins.read_offer(router, workload):
            data = observed.pins(workload) | offer
            await self._writer.write(observed, pins.config_map(observed.name, workload, data))
        return _UNWATCHED_SECONDS

    async def _causes_in_events(self, pods: list[Object], now: str) -> dict[str, Fault | None]:
        told = {}
        for metadata in (pod["metadata"] for pod in pods):
            if seconds_between(metadata["creationTimestamp"], now) < _UNWATCHED_SECONDS:
                continue  # normal for a new pod, and listing events is costly
            selector = f"involvedObject.uid={metadata['uid']}"
            found = await self._api.find(EVENT, metadata["namespace"], fieldSelector=selector)
            told[metadata["uid"]] = events.cause_in(found)
        return told


def _parsed(ensemble: Object, dropped: list[Problem]) -> tuple[Revision | None, Fault | None]:
    """The newest revision, or why there is none."""
    try:
        if dropped and not was_accepted(ensemble):
            raise SpecError(dropped)
        return Revision.of(parse_service(ensemble)), None
    except SpecError as error:
        return None, FaultError(faults.INVALID_SPEC, "; ".join(map(str, error.problems))).fault


async def _next_place(
    observed: Observed, newest: Revision | None, plan: RolloutPlan, now: str
) -> CanaryStatus | None:
    if not plan.trial:
        return trial.outcome(observed, newest)
    reports = await asyncio.gather(*map(polling.evidence_at, trial.reporters(observed, plan.trial)))
    seen = trial.seen(observed, plan.trial, plan.needed, plan.trial_can_begin, reports)
    return promotion.advance(plan.trial.canary, plan.trial.place, seen, now)


async def _has_whole_graph(observed: Observed, router: Workload) -> bool:
    addresses = metrics_addresses(observed.started(router))
    readings = await asyncio.gather(*map(polling.read, addresses))
    return any(reading and reading.whole for reading in readings)
