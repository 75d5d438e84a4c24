"""Decide which objects should exist, from those that do. A restarted operator thus reaches the same plan.

A revision is a router and the model workloads that it names. At most two are kept: the one that serves
and the newest. They share every workload whose hash they share. A rollout has three stages:

1. The changed workloads start beside the old ones. The new routers stay unready.
2. Once enough of them could take traffic, the new revision is admitted (`traffic.py`), and both answer.
3. Once enough new routers are Ready, the new revision serves, and what only the old one used is deleted.

A canary (`canary/`) comes between the first two. One that fails leaves only the revision that serves.
"""

from collections.abc import Mapping
from typing import NamedTuple

from ensemble_operator import children, pins, routing, traffic, upgrade
from ensemble_operator.canary.trial import Trial, splits_to_write
from ensemble_operator.children import Revision
from ensemble_operator.objects import POLICY, Object, Workload, identity
from ensemble_operator.observed import Observed
from ensemble_operator.settings import Settings
from ensemble_operator.sleeping import keeps_offer
from ensemble_operator.template import OFFER_KEY, pod_template
from ensemble_runtime.spec.placement import LINK_PROTOCOL, PodDefinition
from ensemble_runtime.spec.wiring import steps_of


class RolloutPlan(NamedTuple):
    splits: list[tuple[Object, str | None]]  # router pods to annotate first, each with its split or none
    wanted: list[Object]  # to write in this order, stopping at the first that is refused
    to_tell: list[Object]  # pods to mark as admitted once all of those are written
    obsolete: list[Object]  # to delete after that
    abandoned: list[Object]  # those of `obsolete` that can go even if a write is refused
    serving: Workload | None  # the router that serves once the plan is carried out
    needed: dict[Workload, int]  # the replicas that the switch asks of each changed workload
    unproven: bool  # admission waits only for a new router to show that every member fits
    switches: bool  # another revision is admitted beside the old one, or takes its place
    stopping: bool  # under `Recreate`, new pods wait for the replaced ones to end
    trial: Trial | None  # under `Canary`, until the newest revision is admitted
    trial_can_begin: bool


class _Progress(NamedTuple):
    """How far the newest revision has come."""

    needed: dict[Workload, int]
    unproven: bool = False
    trial_can_begin: bool = False
    admitted: bool = False
    serves: bool = False


class _Target(NamedTuple):
    """Which revisions run, and which of them get requests."""

    old: Revision | None  # the one that serves while another is the newest, if its record is still there
    newest: Revision | None
    serving: Workload | None
    admitted: set[Workload]
    counts: dict[Workload, int]
    progress: _Progress
    stopping: bool
    trial: Trial | None

    @property
    def has_failed(self) -> bool:
        return self.trial is not None and self.trial.place.phase == "Failed"

    @property
    def revisions(self) -> list[Revision]:
        running = (self.old,) if self.has_failed else (self.old, self.newest)
        return [revision for revision in running if revision]


def decide(
    observed: Observed,
    newest: Revision | None,
    advised: Mapping[Workload, int],
    settings: Settings,
    proven: bool = False,
) -> RolloutPlan:
    """`newest` is None while the spec is invalid; `advised` holds the autoscaler's replica counts.

    `proven` says that a router of `newest` has been seen with its whole graph.
    """
    current = traffic.serving_router(observed)
    target = _target(observed, current, newest, advised, proven)
    switches = current is not None and target.admitted != set(traffic.admitted_routers(observed))
    wanted: list[Object] = []
    obsolete: list[Object] = []
    # With no valid revision, change nothing: the corrected spec may need the pods that are loading.
    if newest or target.serving:
        front = _front_objects(observed, current, target, settings)
        workloads = _workload_objects(observed, target.revisions, target.counts, settings, target.stopping)
        if newest and target.trial and not target.has_failed:
            workloads.append(children.headless_service(observed.name, newest.router))
        # The Service's name is claimed before any pod starts, but a refused object must stop a switch.
        wanted = workloads + front if target.progress.admitted and switches else front + workloads
        obsolete = _obsolete(observed, wanted, set(map(Workload.of, workloads)), target.serving)
    if newest and target.serving != newest.router and not target.has_failed:
        obsolete += _outdated(observed, target.old, newest, settings)
    return RolloutPlan(
        splits=splits_to_write(observed, target.trial),
        wanted=wanted,
        to_tell=traffic.pods_to_tell(observed, target.admitted),
        obsolete=obsolete,
        abandoned=_abandoned(observed, current, None if target.has_failed else newest, obsolete),
        serving=target.serving,
        needed=target.progress.needed,
        unproven=target.progress.unproven,
        switches=switches,
        stopping=target.stopping,
        trial=target.trial,
        trial_can_begin=target.progress.trial_can_begin,
    )


def upkeep(
    observed: Observed, newest: Revision | None, advised: Mapping[Workload, int], settings: Settings
) -> list[Object]:
    """The objects of the revision that serves. They are written even if a plan stops at a refused one."""
    serving = traffic.serving_router(observed)
    revision = observed.revision_of(serving, newest) if serving else None
    if not revision:
        return []
    counts = _replica_counts(observed, revision, newest, advised)
    record = children.record(revision, admitted=True)
    return [record, *_workload_objects(observed, [revision], counts, settings)]


def _target(
    observed: Observed,
    current: Workload | None,
    newest: Revision | None,
    advised: Mapping[Workload, int],
    proven: bool,
) -> _Target:
    settled = newest is not None and current == newest.router
    recreate = newest is not None and newest.service.spec.rollout == "Recreate"
    serving = None if recreate and not settled else current
    old = observed.recorded(serving) if serving and not settled else None
    existing = {*observed.pods, *map(Workload.of, observed.deployments)}
    stopping = bool(newest and recreate and not existing.issubset(newest.pods))
    counts = _replica_counts(observed, old, newest, advised)

    trial = _trial(observed, newest, serving) if newest and serving and not settled else None

    if not newest or settled:
        progress = _Progress(needed={})
    elif serving:
        progress = _progress_beside(observed, old, newest, counts, proven, trial)
    else:  # there is no traffic to protect, so one ready router is enough
        # A revision that was admitted before the user chose `Recreate` may be answering already.
        is_admitted = not stopping or newest.router in traffic.admitted_routers(observed)
        serves = is_admitted and observed.ready(newest.router) > 0
        progress = _Progress({newest.router: 1}, admitted=is_admitted, serves=serves)

    if newest and progress.serves:
        serving, old, trial = newest.router, None, None
    admitted = {serving} if serving else set()
    if newest and progress.admitted:
        admitted.add(newest.router)
    return _Target(old, newest, serving, admitted, counts, progress, stopping, trial)


def _trial(observed: Observed, newest: Revision, serving: Workload) -> Trial | None:
    """A revision that was admitted before the user chose `Canary` may be answering already, and goes on."""
    if newest.service.spec.rollout != "Canary" or newest.router in traffic.admitted_routers(observed):
        return None
    return Trial.of(observed, newest, serving)


def _front_objects(
    observed: Observed, current: Workload | None, target: _Target, settings: Settings
) -> list[Object]:
    """Those that say where requests go."""
    only = traffic.sole_router(observed, target.serving or current, {current, *target.admitted})
    return [
        routing.public_service(observed, target.newest, target.old, only),
        *routing.policies(observed, settings),
        *(children.record(revision, revision.router in target.admitted) for revision in target.revisions),
    ]


def _workload_objects(
    observed: Observed,
    revisions: list[Revision],
    counts: dict[Workload, int],
    settings: Settings,
    stopping: bool = False,
) -> list[Object]:
    kept = {w: r for r in revisions for w in r.pods if upgrade.can_keep(observed, r, w)}
    found = []
    for workload, revision in kept.items():
        # Create a waiting Deployment with no replicas, so that it is validated before old pods are stopped.
        replicas = 0 if stopping and not observed.replicas(workload) else counts[workload]
        pod = revision.pods[workload]
        # A Deployment keeps the template that it began with, so that upgrading the operator restarts nothing.
        template = observed.first_template(workload) or pod_template(revision.service, pod, settings)
        found += children.workload_objects(revision.service, pod, template, replicas)
        digests = observed.pins(workload)
        if not keeps_offer(observed, workload, pod):
            digests.pop(OFFER_KEY, None)
        if digests:
            found.append(pins.config_map(observed.name, workload, digests))
    return found


def _progress_beside(
    observed: Observed,
    old: Revision | None,
    newest: Revision,
    counts: dict[Workload, int],
    proven: bool,
    trial: Trial | None,
) -> _Progress:
    """The progress of a revision that is to take the traffic of another."""
    before = _ready_by_name(observed, old)
    changed = [workload for workload in newest.pods if not old or workload not in old.pods]
    needed = {w: min(counts[w], before.get(w.name, counts[w]) or 1) for w in changed}
    if trial and trial.place.phase not in ("Pending", "Promoted"):
        return _Progress(needed)
    if newest.router not in traffic.admitted_routers(observed):
        if any(observed.able(workload) < count for workload, count in needed.items()):
            return _Progress(needed)
        if _has_quorum(newest) and not proven:
            return _Progress(needed, unproven=True)
        if trial and trial.place.phase == "Pending":
            are_awake = all(observed.ready(w) for w, pod in newest.pods.items() if pod.settings.may_sleep)
            return _Progress(needed, trial_can_begin=are_awake)
    # Ready is Kubernetes' own verdict, which waits for a load balancer's readiness gates too.
    is_ready = all(observed.ready(workload) >= count for workload, count in needed.items())
    return _Progress(needed, admitted=True, serves=is_ready)


def _replica_counts(
    observed: Observed, old: Revision | None, newest: Revision | None, advised: Mapping[Workload, int]
) -> dict[Workload, int]:
    """A changed workload starts with as many replicas as its predecessor has."""
    before = _ready_by_name(observed, old)
    pods = {w: pod for revision in (old, newest) if revision for w, pod in revision.pods.items()}
    counts = {}
    for workload, pod in pods.items():
        inherited = before.get(pod.name, 0) if old and workload not in old.pods else 0
        count = _bounded(pod, max(advised.get(workload, observed.replicas(workload)), inherited))
        counts[workload] = 0 if advised.get(workload) == 0 else count  # `sleeping.py` alone advises 0
    return counts


def _ready_by_name(observed: Observed, revision: Revision | None) -> dict[str, int]:
    """The ready replicas, and not the requested ones, for which there may be no room."""
    return {workload.name: observed.ready(workload) for workload in revision.pods} if revision else {}


def _outdated(observed: Observed, old: Revision | None, newest: Revision, settings: Settings) -> list[Object]:
    """New Deployments that have not come up, and that an upgraded operator may fix by recreating them."""
    if newest.link_protocol != LINK_PROTOCOL:
        return []
    return [
        observed.deployment(workload)
        for workload, pod in newest.pods.items()
        if not (observed.able(workload) or (old and workload in old.pods))
        and observed.first_template(workload) not in (None, pod_template(newest.service, pod, settings))
    ]


def _has_quorum(revision: Revision) -> bool:
    """With a quorum, a router is ready before it has reached every member, and a late one may not fit."""
    return any(step.combine and step.combine.min_members for step in steps_of(revision.service.spec))


def _bounded(pod: PodDefinition, replicas: int) -> int:
    if autoscaling := pod.settings.autoscaling:
        return min(max(replicas, pod.settings.initial_replicas), autoscaling.max_replicas)
    return pod.settings.initial_replicas


def _obsolete(
    observed: Observed, wanted: list[Object], kept: set[Workload], serving: Workload | None
) -> list[Object]:
    """A model outlives every router pod that names it, so that a draining router can still answer."""
    names = set(map(identity, wanted))
    spared = {*observed.linked(), serving} - kept
    return [
        child
        for name, child in observed.children.items()
        if name not in names
        and (Workload.of(child).revision or child["kind"] == POLICY.name)
        and Workload.of(child) not in spared
        and "deletionTimestamp" not in child["metadata"]
    ]


def _abandoned(
    observed: Observed, serving: Workload | None, newest: Revision | None, obsolete: list[Object]
) -> list[Object]:
    """Objects that neither revision uses. They may hold the quota that a refused write needs."""
    revisions = (newest, observed.recorded(serving) if serving and obsolete else None)
    used = {serving, *(workload for revision in revisions if revision for workload in revision.pods)}
    return [child for child in obsolete if Workload.of(child) not in used]
