"""The status of an EnsembleService, as a function of what was observed and decided.

`Reconciling` and `Stalled` follow kstatus, which Flux and Helm use: at most one is true, and neither
when `Ready` is.
"""

from collections.abc import Mapping, Sequence
from typing import Literal

from ensemble_operator import deadline, faults
from ensemble_operator.canary.place import CanaryStatus
from ensemble_operator.children import Revision
from ensemble_operator.faults import Fault, fault_of
from ensemble_operator.objects import SERVICE, Object, Workload, condition_of
from ensemble_operator.observed import Observed
from ensemble_operator.rollout import RolloutPlan
from ensemble_runtime.spec.fields import Section
from ensemble_runtime.spec.placement import HTTP_PORT, MONITORING_PORT
from ensemble_runtime.spec.problems import Problem
from ensemble_runtime.spec.service import REQUEST, ROUTER
from ensemble_runtime.spec.wiring import in_order, references_of, source_of, steps_of, unread

_WELL = (faults.READY, faults.ASLEEP, faults.WAKING)


class StatusCondition(Section):
    """One aspect of the service's state."""

    type: str
    """`Ready`: the newest spec serves in full. `Available`: some revision serves. `Reconciling`: it is on
    its way to Ready. `Stalled`: it is unlikely to get there without help."""
    status: Literal["True", "False"]
    """Whether the condition holds."""
    reason: str
    """Why, in one word."""
    message: str
    """Why, in a sentence."""
    observed_generation: int
    """The generation that this describes."""
    last_transition_time: str
    """When `status` last changed."""


class PodStatus(Section):
    """The state of a model of the newest spec, or of the router. A colocated model has its host's."""

    name: str
    """The model's name, or `router`."""
    revision: str
    """The revision of its pod."""
    replicas: int
    """How many replicas it should have."""
    ready_replicas: int
    """How many are ready."""
    sha256: str | None = None
    """The digest that every replica's artifact must have: the model's own, or that of its first replica."""
    reason: str
    """`Ready`, `Asleep` or `Waking`, or else why it is not ready."""
    message: str | None = None
    """The cause, in the words of the scheduler, the kubelet or the model."""
    since: str | None = None
    """When a fault began that counts as stalled once it has lasted ten minutes."""


class Status(Section):
    """What the operator last saw."""

    observed_generation: int | None = None
    """The generation that this status describes; -1 until the operator has seen the service."""
    url: str | None = None
    """Where the service answers inside the cluster."""
    serving_revision: str | None = None
    """The revision that requests go to."""
    waiting_since: str | None = None
    """When the clock of `spec.progressDeadline` started, while it runs."""
    ready_models: str | None = None
    """How many of the newest spec's models are ready, as in 2/3."""
    models: list[PodStatus] = []
    """Each model of the newest spec."""
    router: PodStatus | None = None
    """The router of the newest spec."""
    canary: CanaryStatus | None = None
    """The newest revision's trial, under `rollout: Canary`."""
    conditions: list[StatusCondition] = []
    """`Ready`, `Available`, `Reconciling` and `Stalled`."""


def problems_of(
    observed: Observed,
    newest: Revision | None,
    plan: RolloutPlan,
    told: Mapping[str, Fault | None],
    now: str,
    remarks: Mapping[Workload, Fault] = {},
) -> dict[Workload, Fault]:
    """An autoscaled pod that is growing is not at fault, unless the switch waits for it or it never can."""
    problems = {}
    for workload, pod in (newest.pods if newest else {}).items():
        fault = fault_of(observed, workload, told, now) or Fault(faults.STARTING, "starting")
        least = max(pod.settings.initial_replicas, plan.needed.get(workload, 0))
        is_short = observed.ready(workload) < least and workload not in remarks
        if is_short or fault.reason == faults.ARTIFACT_CHANGED:
            problems[workload] = fault
    return problems


def status_of(
    observed: Observed,
    newest: Revision | None,
    plan: RolloutPlan,
    refusal: Fault | None,
    problems: dict[Workload, Fault],
    place: CanaryStatus | None,
    now: str,
    dropped: Sequence[Problem] = (),
    remarks: Mapping[Workload, Fault] = {},
) -> Object:
    """`remarks` say which pods are asleep or waking, or cannot sleep. None of that is a fault."""
    serving = plan.serving
    metadata = observed.ensemble["metadata"]
    pods = newest.pods if newest else {}
    trial_fault = _fault_of_canary(place)

    def entry(name: str, workload: Workload, sha256: str | None = None) -> Object:
        fault = problems.get(workload) or remarks.get(workload)
        replicas = max(observed.replicas(workload), pods[workload].settings.initial_replicas)
        if fault and trial_fault and workload in plan.needed:
            fault = _on_trial(observed, workload, fault, trial_fault)
        return {
            "name": name,
            "revision": workload.revision,
            **({"sha256": sha256} if sha256 else {}),
            "replicas": 0 if fault and fault.reason == faults.ASLEEP else replicas,
            "readyReplicas": observed.ready(workload),
            **({"reason": fault.reason, "message": fault.message} if fault else {"reason": faults.READY}),
            **({"since": fault.since} if fault and fault.since else {}),
        }

    def condition(name: str, holds: bool, reason: str, message: str) -> Object:
        last = condition_of(observed.ensemble, name)
        return {
            "type": name,
            "status": str(holds),
            "reason": reason,
            "message": message,
            "observedGeneration": metadata["generation"],
            "lastTransitionTime": last["lastTransitionTime"] if last.get("status") == str(holds) else now,
        }

    status: Object = {"observedGeneration": metadata["generation"]}
    has_address = (SERVICE.name, observed.name) in observed.children or not refusal
    if has_address:
        status["url"] = f"http://{observed.name}.{metadata['namespace']}.svc:{HTTP_PORT}"
    if serving:
        status["servingRevision"] = serving.revision
    if newest:
        models = [
            entry(model.name, workload, model.sha256 or observed.pins(workload).get(model.name))
            for workload, pod in pods.items()
            for model in pod.models
        ]
        ready = sum(model["reason"] in _WELL for model in models)
        status.update(models=models, readyModels=f"{ready}/{len(models)}")
        status["router"] = entry(ROUTER, newest.router)

    if place:
        status["canary"] = place.model_dump(exclude_none=True)

    fault = refusal or (_summary(newest, plan, problems, trial_fault) if newest else None)
    if newest and fault and (since := deadline.waiting_since(observed.ensemble, fault, now)):
        status["waitingSince"] = since
        if deadline.seconds_left(newest.service.spec, since, now) <= 0:
            fault = deadline.overdue(fault, newest.service.spec)
    reason, message = fault[:2] if fault else _without_fault(remarks)
    if dropped and not fault:
        message += f", but mend this before the next edit: {dropped[0]!s:.500}"
    stalled = bool(fault and fault.stalled)
    reconciling = bool(fault and not fault.stalled)
    if serving and has_address and _can_answer(observed, serving, newest, remarks):
        available = condition("Available", True, "Serving", f"revision {serving.revision} serves")
    else:
        available = condition("Available", False, "NotServing", "no revision can answer")
    status["conditions"] = [
        condition("Ready", not fault, reason, message),
        available,
        condition("Reconciling", reconciling, reason, message if reconciling else ""),
        condition("Stalled", stalled, reason, message if stalled else ""),
    ]
    return status


def _without_fault(remarks: Mapping[Workload, Fault]) -> tuple[str, str]:
    reasons = {remark.reason for remark in remarks.values()}
    reason = next((each for each in (faults.WAKING, faults.ASLEEP) if each in reasons), faults.READY)
    said = [f"model {workload.name!r}: {remark.message}" for workload, remark in remarks.items()]
    return reason, "; ".join(["the newest spec serves in full", *said[:5]])


def _fault_of_canary(place: CanaryStatus | None) -> Fault | None:
    if not place or place.phase in ("Pending", "Promoted"):
        return None
    return Fault(faults.CANARY_REASONS[place.phase], place.message, stalled=place.phase == "Failed")


def _on_trial(observed: Observed, workload: Workload, fault: Fault, trial_fault: Fault) -> Fault:
    """Why a changed pod is not ready during a canary."""
    if trial_fault.stalled:
        return Fault(trial_fault.reason, "stopped, since the canary failed")
    if workload.name == ROUTER and fault.reason == faults.STARTING and observed.able(workload):
        return Fault(trial_fault.reason, "unready until the canary has passed")
    return fault


def _summary(
    newest: Revision, plan: RolloutPlan, problems: dict[Workload, Fault], trial_fault: Fault | None
) -> Fault | None:
    """The worst of the pods' problems, as the service's."""
    failing = [workload for workload, fault in problems.items() if fault.reason != faults.STARTING]
    if trial_fault and (trial_fault.stalled or not failing):
        return trial_fault
    if plan.unproven and problems.keys() <= {newest.router}:
        message = f"waiting for the new router to show, at :{MONITORING_PORT}/metrics, that every member fits"
        return Fault(faults.STARTING, message)
    if not problems:
        return None
    if plan.stopping:
        return Fault(faults.STOPPING_OLD_PODS, "waiting for the replaced pods to end")
    names = {w: "the router" if w.name == ROUTER else f"model {w.name!r}" for w in problems}
    if not failing:
        return Fault(faults.STARTING, f"waiting for {', '.join(names.values())}")
    failing.sort(key=lambda workload: not problems[workload].stalled)
    # A pod's last words may name its model already.
    said = (f"{names[w]}: {problems[w].message.removeprefix(f'{names[w]}: ')}" for w in failing[:5])
    message = "; ".join(said)
    worst = problems[failing[0]]
    if worst.reason == faults.UNSCHEDULABLE and plan.serving not in (None, newest.router):
        message += " The old pods keep their place until the new ones are ready: make room, or set "
        message += "`rollout: Recreate`."
    return worst._replace(message=message)


def _can_answer(
    observed: Observed, router: Workload, newest: Revision | None, remarks: Mapping[Workload, Fault]
) -> bool:
    """A router stays ready when its models fail, so follow the graph to see if enough of them are left."""
    revision = observed.revision_of(router, newest)
    if not revision or not observed.ready(router):
        return bool(observed.ready(router))
    able = [pod for workload, pod in revision.pods.items() if observed.ready(workload) or workload in remarks]
    running = {model.name for pod in able for model in pod.models}
    spec = revision.service.spec
    steps = steps_of(spec)
    answers = {REQUEST: True}
    for step in in_order(steps):
        reads = [answers[source_of(reference).step] for reference in references_of(step).values()]
        quorum = (step.combine and step.combine.min_members) or len(reads)
        answers[step.name] = sum(reads) >= quorum and (not step.model or step.model in running)
    return all(answers[source_of(reference).step] for reference in spec.outputs.values() or unread(steps))
