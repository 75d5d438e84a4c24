"""Decide what should exist. A function of what does, so a restarted operator carries on where it was.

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
from ensemble_runtime.spec.placement import Pod


class Plan(NamedTuple):
    wanted: list[Object]  # to write in this order, stopping at the first that is refused
    obsolete: list[Object]  # to delete once all of those are written
    serving: Workload | None  # the router that serves after that
    switches: bool
    stopping: bool  # under `Recreate`, new pods wait for the replaced ones to end


def decide(
    observed: Observed, newest: Revision | None, advised: Mapping[Workload, int], settings: Settings
) -> Plan:
    """`newest` is None while the spec is invalid; `advised` holds the autoscaler's replica counts."""
    serving = observed.serving()
    recreate = newest is not None and newest.service.spec.rollout == "Recreate"
    if newest and recreate and serving != newest.router:
        serving = None
    settled = newest is not None and serving == newest.router
    old = observed.recorded(serving) if serving and not settled else None
    revisions = [revision for revision in (old, newest) if revision]
    pods = {workload: (r.service, pod) for r in revisions for workload, pod in r.pods.items()}

    # What the pods being replaced have now, by name.
    before = {w.name: observed.replicas(w) for w in old.pods} if old else {}
    in_service = old.pods if old else pods if settled else {}
    existing = {*observed.pods, *map(Workload.of, observed.deployments)}
    stopping = recreate and not existing.issubset(pods)

    wanted = [children.network_policy(observed.name, settings)] if revisions else []
    wanted += map(children.record, revisions)
    counts, outdated = {}, []
    for workload, (service, pod) in pods.items():
        current = observed.replicas(workload)
        inherited = 0 if workload in in_service else before.get(pod.name, 0)
        counts[workload] = _bounded(pod, max(advised.get(workload, current), inherited))
        # A Deployment keeps the template that it began with, so that upgrading the operator restarts
        # nothing. One that has yet to work starts over instead: the upgrade may be what mends it.
        fresh = pod_template(service, pod, settings)
        template = observed.first_template(workload) or fresh
        if template != fresh and workload not in in_service and not observed.ready(workload):
            outdated.append(observed.deployment(workload))
        # Even while it waits it is created, so that the API server checks it before anything is stopped.
        replicas = 0 if stopping and not current else counts[workload]
        wanted += children.workload_objects(service, pod, template, replicas)

    kept = set(pods)
    if newest and not settled:
        changed = [workload for workload in newest.pods if workload not in in_service]
        needed = {w: min(counts[w], before.get(w.name) or counts[w]) for w in changed}
        if not serving:  # there is nothing to protect, so whatever can answer may
            needed = {newest.router: 1}
        if all(observed.ready(workload) >= count for workload, count in needed.items()):
            serving, kept = newest.router, set(newest.pods)
            retired = pods.keys() - kept
            wanted = [item for item in wanted if Workload.of(item) not in retired]

    selected, switches = serving or (newest.router if newest else None), False
    if selected:
        switches = observed.selected() not in (None, selected)
        # First, to claim the name before anything is started; but a switch waits for all else to be accepted.
        wanted.insert(len(wanted) if switches else 0, children.public_service(observed.name, selected))
    return Plan(wanted, outdated + _obsolete(observed, wanted, kept, serving), serving, switches, stopping)


def _bounded(pod: Pod, replicas: int) -> int:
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
