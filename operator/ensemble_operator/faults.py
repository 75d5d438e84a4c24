"""Why a service is not ready. docs/operating.md has a row for each reason."""

import math
import re
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from ensemble_operator.objects import Object, Workload, condition_of
from ensemble_operator.observed import Observed, is_ready
from ensemble_runtime.spec.placement import CONTENT_CHANGED

READY = "Ready"
ASLEEP = "Asleep"
WAKING = "Waking"
STARTING = "Starting"
STOPPING_OLD_PODS = "StoppingOldPods"
DEADLINE_EXCEEDED = "ProgressDeadlineExceeded"
CANARY_RUNNING = "CanaryRunning"
CANARY_WAITING = "CanaryWaiting"
CANARY_PAUSED = "CanaryPaused"
CANARY_FAILED = "CanaryFailed"
CANARY_PROMOTED = "CanaryPromoted"  # only ever an Event's
AWAITING_CLEANUP = "AwaitingCleanup"
UNSCHEDULABLE = "Unschedulable"
POD_REFUSED = "PodRefused"
NODE_REJECTED = "NodeRejected"
EVICTED = "Evicted"
ATTACH_FAILED = "AttachFailed"
MOUNT_FAILED = "MountFailed"
SANDBOX_FAILED = "SandboxFailed"
CONTAINER_NOT_CREATED = "ContainerNotCreated"
IMAGE_PULL_FAILED = "ImagePullFailed"
LOAD_FAILED = "LoadFailed"
ARTIFACT_CHANGED = "ArtifactChanged"
OUT_OF_MEMORY = "OutOfMemory"
CRASHED = "Crashed"
INVALID_SPEC = "InvalidSpec"
NAME_CONFLICT = "NameConflict"
REJECTED = "Rejected"
WRITE_FAILED = "WriteFailed"

CANARY_REASONS = {
    "Running": CANARY_RUNNING,
    "Waiting": CANARY_WAITING,
    "Paused": CANARY_PAUSED,
    "Failed": CANARY_FAILED,
    "Promoted": CANARY_PROMOTED,
}

_IMAGE_REASONS = {
    "ErrImagePull",
    "ImagePullBackOff",
    "RegistryUnavailable",
    "SignatureValidationFailed",
    "ErrImageNeverPull",
    "InvalidImageName",
}
_BACK_OFF = re.compile(r'^Back-off pulling image "[^"]*"(: \w+: )?')
_MESSAGE_CHARACTERS = 1500
# These are often temporary: a node is added, a Secret is applied a moment later. We time them ourselves,
# because a Deployment's deadline stops running once it has been complete, even at no replicas.
_MAY_PASS = {
    UNSCHEDULABLE,
    POD_REFUSED,
    ATTACH_FAILED,
    MOUNT_FAILED,
    SANDBOX_FAILED,
    IMAGE_PULL_FAILED,
    CONTAINER_NOT_CREATED,
}
_PATIENCE_SECONDS = 600
_REPLACEMENT_SECONDS = 300  # a pod is replaced at once, but clocks differ and a controller may lag
_LOOP_SECONDS = 6 * 3600  # long enough for three slow downloads


class Fault(NamedTuple):
    reason: str
    message: str
    stalled: bool = False  # waiting is unlikely to fix it
    stalls_in: float = math.inf  # seconds until it counts as stalled, if nothing changes
    since: str = ""  # when it began, for one that is timed


class FaultError(Exception):
    """The newest spec cannot be carried out."""

    def __init__(self, reason: str, message: str, stalled: bool = True) -> None:
        super().__init__(message)
        self.fault = Fault(reason, message[: 4 * _MESSAGE_CHARACTERS], stalled)


def fault_of(
    observed: Observed, workload: Workload, told: Mapping[str, Fault | None], now: str
) -> Fault | None:
    """What keeps a workload's pods from running. `told` has what events say, by the uid of their pod."""
    last = _last_reported(observed, workload)
    found = []
    for pod in observed.staying(workload):
        if fault := _pod_fault(pod, told, last):
            scheduled = condition_of(pod, "PodScheduled").get("lastTransitionTime")
            since = scheduled or pod["metadata"]["creationTimestamp"]
            if fault.reason == IMAGE_PULL_FAILED:  # no pod says when a pull first failed, so the status does
                since = (last.reason == IMAGE_PULL_FAILED and last.since) or now
            found.append(_timed(fault, since, now))
    if refusal := condition_of(observed.deployment(workload), "ReplicaFailure"):
        fault = Fault(POD_REFUSED, refusal.get("message", ""))
        found.append(_timed(fault, refusal.get("lastTransitionTime") or now, now))
    if fault := _ending_fault(observed, workload, told, now):
        found.append(fault)
    return max(found, key=lambda fault: (fault.stalled, -fault.stalls_in, fault), default=None)


def seconds_between(start: str, end: str) -> float:
    return (datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds()


def last_replaced(observed: Observed, workload: Workload, now: str) -> Object | None:
    """The pod that ended last, if its successor is still missing or unready. Ended pods stay for weeks."""
    pod = max(observed.ended.get(workload, []), key=_end_of, default=None)
    unready = [p["metadata"]["creationTimestamp"] for p in observed.staying(workload) if not is_ready(p)]
    is_recent = pod and seconds_between(_end_of(pod), min(unready, default=now)) < _REPLACEMENT_SECONDS
    return pod if is_recent else None


def _end_of(pod: Object) -> str:
    changes = [condition.get("lastTransitionTime") for condition in pod["status"].get("conditions", [])]
    return str(max(filter(None, changes), default=pod["metadata"]["creationTimestamp"]))


def _ending_fault(
    observed: Observed, workload: Workload, told: Mapping[str, Fault | None], now: str
) -> Fault | None:
    """Why the kubelet ended a pod, or would not start it. Each successor may well go the same way."""
    if not (pod := last_replaced(observed, workload, now)):
        return None
    status = pod["status"]
    fault = told.get(pod["metadata"]["uid"])
    if "reason" in status:
        message = status.get("message", status["reason"]).strip()
        is_rejected = status["reason"] == "UnexpectedAdmissionError" or message.startswith("Pod was rejected")
        fault = Fault(NODE_REJECTED if is_rejected else EVICTED, message)
    if not fault or fault.reason not in (EVICTED, NODE_REJECTED):
        return None
    if "ephemeral" in fault.message:
        advice = "Downloads count as `ephemeral-storage`: ask for more in `resources`."
        fault = fault._replace(message=f"{fault.message.strip()} {advice}")
    lately = sum(seconds_between(_end_of(p), _end_of(pod)) < _LOOP_SECONDS for p in observed.ended[workload])
    return fault._replace(stalled=lately > 2 * observed.replicas(workload))  # one lost node is not a loop


def _last_reported(observed: Observed, workload: Workload) -> Fault:
    status = observed.ensemble.get("status", {})
    for entry in [*status.get("models", []), status.get("router", {})]:
        if (entry.get("name"), entry.get("revision")) == workload:
            return Fault(entry["reason"], entry.get("message", ""), since=entry.get("since", ""))
    return Fault(STARTING, "")


def _timed(fault: Fault, since: str, now: str) -> Fault:
    if fault.reason not in _MAY_PASS or fault.stalled:
        return fault
    left = _PATIENCE_SECONDS - seconds_between(since, now)
    return fault._replace(since=since, stalled=left <= 0, stalls_in=left if left > 0 else math.inf)


def _pod_fault(pod: Object, told: Mapping[str, Fault | None], last: Fault) -> Fault | None:
    scheduled = condition_of(pod, "PodScheduled")
    if scheduled.get("status") == "False":
        message = scheduled.get("message", "")
        return Fault(MOUNT_FAILED if "persistentvolumeclaim" in message.lower() else UNSCHEDULABLE, message)
    fault = told.get(pod["metadata"]["uid"])
    if fault and fault.reason != STARTING:
        return fault
    if not fault and pod["metadata"]["uid"] in told and last.reason == ATTACH_FAILED:
        return Fault(ATTACH_FAILED, last.message)  # a Multi-Attach error is told once, and events expire
    status = pod["status"]
    containers = [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]
    return next(filter(None, (_container_fault(c, last) for c in containers if not c.get("ready"))), None)


def _pull_fault(image: str, waiting: Object, last: Fault) -> Fault:
    """The kubelet alternates between an error and a back-off, which repeats the error only in newer ones."""
    cause = _BACK_OFF.sub("", waiting.get("message", ""))
    if not cause and last.reason == IMAGE_PULL_FAILED:
        message = last.message
    else:
        message = f"cannot pull the image {image}: {cause or 'check its name, tag and pull secret'}"
    is_final = waiting["reason"] in ("ErrImageNeverPull", "InvalidImageName")
    return Fault(IMAGE_PULL_FAILED, message[:_MESSAGE_CHARACTERS], stalled=is_final)


def _container_fault(container: Object, last: Fault) -> Fault | None:
    state = container.get("state", {})
    waiting = state.get("waiting", {})
    if waiting.get("reason") in _IMAGE_REASONS:
        return _pull_fault(container["image"], waiting, last)
    if waiting.get("reason") in ("CreateContainerConfigError", "CreateContainerError"):
        return Fault(CONTAINER_NOT_CREATED, waiting.get("message", ""))
    ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
    if not ended or not ended["exitCode"]:
        return None
    again = container["restartCount"] > 1  # once or twice may be a download that broke off
    last_words = ended.get("message", "").strip()[-_MESSAGE_CHARACTERS:]
    if ended.get("reason") == "OOMKilled":
        return Fault(OUT_OF_MEMORY, "killed at its memory limit; raise resources.limits.memory", again)
    if CONTENT_CHANGED in last_words:
        return Fault(ARTIFACT_CHANGED, last_words, stalled=True)
    if "for PodConfig" in last_words:  # pydantic's words, from a server that knows fewer settings than we do
        return Fault(LOAD_FAILED, "its `image` is too old; build it on the operator's release", again)
    if ended["exitCode"] == 1 and last_words:
        return Fault(LOAD_FAILED, last_words, again)
    return Fault(CRASHED, f"exited with code {ended['exitCode']}. {last_words}".strip(), again)
