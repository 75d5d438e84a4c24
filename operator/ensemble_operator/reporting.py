"""Publish a service's status: on the resource, as an Event at each transition, and as metrics."""

import contextlib
import logging
from collections.abc import Iterator

from ensemble_operator import faults, metrics
from ensemble_operator.api import TRANSIENT, Api, timestamp
from ensemble_operator.objects import EVENT, MANAGER, Key, Object, condition_of, reference_to

log = logging.getLogger(__name__)

_NORMAL = {
    faults.READY,
    faults.ASLEEP,
    faults.WAKING,
    faults.STARTING,
    faults.STOPPING_OLD_PODS,
    faults.CANARY_RUNNING,
    faults.CANARY_PAUSED,
    faults.CANARY_PROMOTED,
}


async def report(api: Api, ensemble: Object, status: Object) -> None:
    key = Key.of(ensemble)
    _export(key, status)
    if status == ensemble.get("status"):
        return
    await api.set_status(ensemble, status)
    for reason, message in _transitions(ensemble, status):
        log.info("%s/%s: %s: %r", *key, reason, message)
        now = timestamp()
        event = EVENT.object(
            {"namespace": key.namespace, "generateName": f"{key.name}-"},
            type="Normal" if reason in _NORMAL else "Warning",
            reason=reason,
            message=message[:1024],
            involvedObject={**reference_to(ensemble), "namespace": key.namespace},
            source={"component": MANAGER},
            count=1,
            firstTimestamp=now,
            lastTimestamp=now,
        )
        with contextlib.suppress(*TRANSIENT):  # the status says the same, so an event may be lost
            await api.create(event)


def forget(key: Key) -> None:
    metrics.CONDITION.remove_by_labels(_labels(key))
    metrics.CANARY_STEP.remove_by_labels(_labels(key))


def _labels(key: Key) -> dict[str, str]:
    return {"service_namespace": key.namespace, "service_name": key.name}


def _export(key: Key, status: Object) -> None:
    for condition in status["conditions"]:
        metrics.CONDITION.labels(*key, condition["type"]).set(condition["status"] == "True")
    metrics.CANARY_STEP.remove_by_labels(_labels(key))
    if canary := status.get("canary"):
        metrics.CANARY_STEP.labels(*key, canary["phase"]).set(canary["step"])


def _transitions(ensemble: Object, status: Object) -> Iterator[tuple[str, str]]:
    """The reason and message of each Event that going from the service's status to this one deserves."""
    last = ensemble.get("status", {}).get("canary", {})
    canary = status.get("canary", {})
    has_moved = any(last.get(field) != canary.get(field) for field in ("revision", "phase", "step"))
    canary_reason = faults.CANARY_REASONS.get(canary.get("phase")) if has_moved else None
    if canary_reason:
        yield canary_reason, canary["message"]

    last = condition_of(ensemble, "Ready")
    ready = condition_of({"status": status}, "Ready")
    has_changed = any(last.get(field) != ready[field] for field in ("reason", "observedGeneration"))
    if has_changed and ready["reason"] != canary_reason:
        is_ready = ready["reason"] == faults.READY
        yield (
            ready["reason"],
            f"revision {status['servingRevision']} serves" if is_ready else ready["message"],
        )
