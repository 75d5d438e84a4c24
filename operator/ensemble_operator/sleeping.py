"""Which model pods have no replica, and what the routers and the status are told of that. No I/O.

A pod with `minReplicas: 0` goes through these stages:

1. It starts like any other, and its revision comes to serve. That proves that it loads.
2. Its offer is stored beside its pins (`pins.py`), so that a router can start without it.
3. Once every router that calls it has found it idle (`demand.py`), its Deployment gets no replicas.
4. When any of them wants it, it gets one, and keeps that at least until it is ready.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ensemble_operator import faults, traffic
from ensemble_operator.children import Revision
from ensemble_operator.demand import Report, Router
from ensemble_operator.faults import Fault, fault_of, seconds_between
from ensemble_operator.objects import SLEEP_ANNOTATION, Object, Workload, has_volume, links_of
from ensemble_operator.observed import Observed, has_started, is_ready, metrics_addresses
from ensemble_operator.template import OFFER_KEY, SLEEP_VOLUME, needs_pins
from ensemble_runtime.spec.fields import seconds
from ensemble_runtime.spec.placement import PodDefinition
from ensemble_runtime.spec.sleep import OFFER_BYTES, Notice, Notices, State

_WAKING_SECONDS = 600  # after this, a pod that is not ready makes its service not ready


class _Caller(NamedTuple):
    """A router's pod that has an address."""

    pod: Object
    address: str
    report: Report


def keeps_offer(observed: Observed, workload: Workload, pod: PodDefinition) -> bool:
    """After `minReplicas` is raised from 0, routers hold requests until DNS can have shown them a replica."""
    is_available = observed.deployment(workload).get("status", {}).get("availableReplicas", 0) > 0
    return OFFER_KEY in observed.pins(workload) and (pod.settings.may_sleep or not is_available)


class Sleepers:
    """The model pods of one service that may sleep, or that have yet to wake for good."""

    def __init__(self, observed: Observed, newest: Revision | None, reports: Mapping[str, Report]) -> None:
        self._observed = observed
        self._reports = reports
        serving = traffic.serving_router(observed)
        revision = observed.revision_of(serving, newest) if serving else None
        self._served = set(revision.pods) if revision else set()
        pods = {**(revision.pods if revision else {}), **(newest.pods if newest else {})}
        self._pods = {
            workload: pod
            for workload, pod in pods.items()
            if pod.settings.may_sleep or keeps_offer(observed, workload, pod)
        }
        # These belong to a replaced revision, whose routers take requests for a little longer.
        self._retiring = {w for w in observed.linked() - pods.keys() if OFFER_KEY in observed.pins(w)}
        self._recreates = newest is not None and newest.service.spec.rollout == "Recreate"
        # A wait for a pod would count against a canary, whose copies may reach other stages of a cascade.
        self._on_trial: set[Workload] = set()
        if newest and newest.service.spec.rollout == "Canary" and newest.router != serving:
            self._on_trial = set(newest.pods) if observed.deployment(newest.router) else set()
        self._asleep = set(filter(self._sleeps, self._pods.keys() - self._on_trial))

    def advice(self, advised: Mapping[Workload, int]) -> dict[Workload, int]:
        """The autoscaler's replica counts, with those of the pods that sleep."""
        return {**advised, **dict.fromkeys(self._asleep, 0)}

    def to_wake(self) -> list[Object]:
        """The Deployments to write besides the rollout's, for requests that a draining router holds."""
        wanted = [w for w in self._retiring if self._is_wanted(w) and not self._recreates]
        deployments = (self._observed.deployment(w) for w in wanted if not self._observed.replicas(w))
        return [{**each, "spec": {**each["spec"], "replicas": 1}} for each in deployments if each]

    def routers(self, default_delay: float) -> set[Router]:
        """Those to listen to. A draining one still takes requests."""
        delays = dict.fromkeys(self._retiring, default_delay)
        for workload, pod in self._pods.items():
            own = pod.settings.autoscaling and pod.settings.autoscaling.scale_to_zero_after
            delays[workload] = seconds(own) if own else default_delay
        routers = set()
        for workload in delays:
            for router, address, _ in self._callers(workload):
                called = sorted((link.name, delays[link]) for link in links_of(router) & delays.keys())
                routers.add(Router(address, has_started(router), tuple(called)))
        return routers

    def unstored(self) -> dict[Workload, str]:
        """The pods whose offer should be stored now, each with the address of a router that has it."""
        found = {}
        for workload, pod in self._pods.items():
            pins = self._observed.pins(workload)
            # Without its pins, a pod might wake with other content than its offer describes.
            if workload in self._served and OFFER_KEY not in pins and (pins or not needs_pins(pod)):
                for caller in self._callers(workload):
                    if 0 < caller.report.offer_bytes.get(workload.name, 0) <= OFFER_BYTES:
                        found[workload] = caller.address
        return found

    def states(self, told: Mapping[str, Fault | None], now: str) -> dict[Workload, State]:
        return {workload: self._state(workload, told, now) for workload in (*self._pods, *self._retiring)}

    def notices(self, states: Mapping[Workload, State]) -> Iterator[tuple[Object, str | None]]:
        """Each router's pod that needs another annotation; None removes it."""
        observed = self._observed
        for pod in (pod for pods in observed.pods.values() for pod in pods if has_volume(pod, SLEEP_VOLUME)):
            notices = {
                workload.name: Notice(state=states[workload], hosts=self._hosts(workload))
                for workload in sorted(links_of(pod) & states.keys())
            }
            wanted = Notices(pods=notices).model_dump_json() if notices else None
            if pod["metadata"].get("annotations", {}).get(SLEEP_ANNOTATION) != wanted:
                yield pod, wanted

    def remarks(self, states: Mapping[Workload, State], now: str) -> dict[Workload, Fault]:
        """For the status: the pods that have no ready replica and are well, and those that cannot sleep."""
        found = {}
        for workload, state in states.items():
            if workload in self._retiring or not self._pods[workload].settings.may_sleep:
                continue
            if state == "Asleep":
                found[workload] = Fault(faults.ASLEEP, "asleep until its next request")
            elif state == "Waking" and not self._is_overdue(workload, now):
                found[workload] = Fault(faults.WAKING, "starting from zero replicas")
            elif state == "Awake" and (obstacle := self._obstacle(workload)):
                found[workload] = Fault(faults.READY, f"cannot sleep: {obstacle}")
        return found

    def _sleeps(self, workload: Workload) -> bool:
        observed = self._observed
        if not self._pods[workload].settings.may_sleep or OFFER_KEY not in observed.pins(workload):
            return False
        if self._obstacle(workload) or self._is_wanted(workload):
            return False
        if not observed.replicas(workload):
            return True
        # A pod that cannot start is kept, so that the status shows why.
        is_up = observed.ready(workload) > 0 and any(map(is_ready, observed.staying(workload)))
        reports = [caller.report for caller in self._callers(workload) if has_started(caller.pod)]
        return is_up and bool(reports) and all(workload.name in report.idle for report in reports)

    def _is_wanted(self, workload: Workload) -> bool:
        return any(workload.name in caller.report.wanted for caller in self._callers(workload))

    def _obstacle(self, workload: Workload) -> str | None:
        templates = [deployment["spec"]["template"] for deployment in self._observed.deployments]
        if any(workload in links_of(each) and not has_volume(each, SLEEP_VOLUME) for each in templates):
            return "its router is of an earlier release; change `spec.restart` to replace it"
        for pod, _, report in self._callers(workload):
            if report.is_lost and is_ready(pod) and "deletionTimestamp" not in pod["metadata"]:
                return f"the operator cannot reach the monitoring port of {pod['metadata']['name']}"
            if (size := report.offer_bytes.get(workload.name, 0)) > OFFER_BYTES:
                return f"its signature and labels take {size:,} bytes, and only {OFFER_BYTES:,} can be stored"
        return None

    def _state(self, workload: Workload, told: Mapping[str, Fault | None], now: str) -> State:
        observed = self._observed
        if workload in self._asleep or (workload in self._retiring and not observed.replicas(workload)):
            return "Asleep"
        if observed.replicas(workload) and observed.ready(workload):
            return "Awake"
        if fault := fault_of(observed, workload, told, now):
            return "Failed" if fault.stalled else "Delayed"
        return "Waking" if OFFER_KEY in observed.pins(workload) else "Delayed"  # or it is its first start

    def _is_overdue(self, workload: Workload, now: str) -> bool:
        created = [pod["metadata"]["creationTimestamp"] for pod in self._observed.staying(workload)]
        return bool(created) and seconds_between(min(created), now) > _WAKING_SECONDS

    def _callers(self, workload: Workload) -> list[_Caller]:
        return [
            _Caller(pod, address, self._reports.get(address, Report()))
            for pods in self._observed.pods.values()
            for pod in pods
            if has_volume(pod, SLEEP_VOLUME) and workload in links_of(pod)
            for address in metrics_addresses([pod])
        ]

    def _hosts(self, workload: Workload) -> list[str]:
        pods = [] if workload in self._asleep else self._observed.staying(workload)
        return sorted(pod["status"]["podIP"] for pod in pods if pod["status"].get("podIP"))
