"""Decide which objects should exist, from those that do. A restarted operator thus reaches the same plan.

A revision is a router and the model workloads that it names. At most two are kept: the one that serves
and the newest. They share every workload whose hash they share.
"""

from collections.abc import Mapping
from typing import NamedTuple

from ensemble_operator import children
from ensemble_operator.children import Revision
from ensemble_operator.objects import Object, Workload
from ensemble_operator.observed import Observed
from ensemble_operator.settings import Settings
from ensemble_operator.template import pod_template
from ensemble_runtime.spec.placement import PodDefinition
from ensemble_runtime.spec.wiring import steps_of


class RolloutPlan(NamedTuple):
    wanted: list[Object]  # to write in this order, stopping at the first that is refused
    obsolete: list[Object]  # to delete once all of those are written
    abandoned: list[Object]  # those of `obsolete` that can go even if a write is refused
    serving: Workload | None  # the router that serves once the plan is carried out
    needed: dict[Workload, int]  # the ready replicas that the switch asks of each changed workload
    unproven: bool  # the switch waits only for a new router to show that every member fits
    switches: bool  # the public Service moves to another router
    stopping: bool  # under `Recreate`, new pods wait for the replaced ones to end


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
    serving = observed.serving()
    recreate = newest is not None and newest.service.spec.rollout == "Recreate"
    if newest and recreate and serving != newest.router:
        serving = None
    settled = newest is not None and serving == newest.router
    old = observed.recorded(serving) if serving and not settled else None
    revisions = [revision for revision in (old, newest) if revision]
    pods = {workload: (r.service, pod) for r in revisions for workload, pod in r.pods.items()}

    # Count the ready replicas of the old pods, not the requested ones, for which there may be no room.
    before = {w.name: observed.ready(w) for w in old.pods} if old else {}
    in_service = old.pods if old else pods if settled else {}
    existing = {*observed.pods, *map(Workload.of, observed.deployments)}
    stopping = recreate and not existing.issubset(pods)

    wanted = [children.network_policy(observed.name, settings)] if revisions else []
    wanted += map(children.record, revisions)
    counts = {}
    outdated = []
    for workload, (service, pod) in pods.items():
        current = observed.replicas(workload)
        inherited = 0 if workload in in_service else before.get(pod.name, 0)
        counts[workload] = _bounded(pod, max(advised.get(workload, current), inherited))
        # A Deployment keeps the template that it began with, so that upgrading the operator restarts
        # nothing. One that has never been ready is recreated, because the upgrade may be what fixes it.
        fresh = pod_template(service, pod, settings)
        template = observed.first_template(workload) or fresh
        if template != fresh and workload not in in_service and not observed.ready(workload):
            outdated.append(observed.deployment(workload))
        # Create a waiting Deployment with no replicas, so that it is validated before old pods are stopped.
        replicas = 0 if stopping and not current else counts[workload]
        wanted += children.workload_objects(service, pod, template, replicas)

    kept = set(pods)
    needed = {}
    unproven = False
    if newest and not settled:
        changed = [workload for workload in newest.pods if workload not in in_service]
        needed = {w: min(counts[w], before.get(w.name, counts[w]) or 1) for w in changed}
        if not serving:  # no older revision is serving, so one ready router is enough
            needed = {newest.router: 1}
        up = all(observed.ready(workload) >= count for workload, count in needed.items())
        unproven = up and serving is not None and _has_quorum(newest) and not proven
        if up and not unproven:
            serving = newest.router
            kept = set(newest.pods)
            retired = pods.keys() - kept
            wanted = [item for item in wanted if Workload.of(item) not in retired]

    selected = serving or (newest.router if newest else None)
    switches = False
    if selected:
        switches = observed.selected() not in (None, selected)
        # Write the Service first, to claim its name before any pod starts. When it switches revisions, write
        # it last, so that a refused object stops the switch.
        wanted.insert(len(wanted) if switches else 0, children.public_service(observed.name, selected))
    # Delete nothing while there is no valid revision: the corrected spec may need the pods that are loading.
    obsolete = outdated + _obsolete(observed, wanted, kept, serving) if selected else []
    abandoned = _abandoned(observed, newest, obsolete)
    return RolloutPlan(
        wanted=wanted,
        obsolete=obsolete,
        abandoned=abandoned,
        serving=serving,
        needed=needed,
        unproven=unproven,
        switches=switches,
        stopping=stopping,
    )


def _has_quorum(revision: Revision) -> bool:
    """With a quorum, a router is ready before it has reached every member, and a late one may not fit."""
    return any(step.combine and step.combine.min_members for step in steps_of(revision.service.spec))


def _bounded(pod: PodDefinition, replicas: int) -> int:
    if autoscaling := pod.settings.autoscaling:
        return min(max(replicas, autoscaling.min_replicas), autoscaling.max_replicas)
    return pod.settings.initial_replicas


def _obsolete(
    observed: Observed, wanted: list[Object], kept: set[Workload], serving: Workload | None
) -> list[Object]:
    """A model outlives every router pod that names it, so that a draining router can still answer."""
    names = {(item["kind"], item["metadata"]["name"]) for item in wanted}
    spared = {*observed.linked(), serving} - kept
    return [
        child
        for name, child in observed.children.items()
        if name not in names
        and Workload.of(child).revision
        and Workload.of(child) not in spared
        and "deletionTimestamp" not in child["metadata"]
    ]


def _abandoned(observed: Observed, newest: Revision | None, obsolete: list[Object]) -> list[Object]:
    """Objects that neither revision uses. They may hold the quota that a refused write needs."""
    serving = observed.serving()
    revisions = (newest, observed.recorded(serving) if serving and obsolete else None)
    used = {serving, *(workload for revision in revisions if revision for workload in revision.pods)}
    return [child for child in obsolete if Workload.of(child) not in used]
