"""`spec.progressDeadline`. Its clock is in the status, so it outlives the operator's process."""

from ensemble_operator import faults
from ensemble_operator.faults import Fault, seconds_between
from ensemble_operator.objects import Object
from ensemble_runtime.spec.fields import seconds
from ensemble_runtime.spec.service import Spec


def waiting_since(ensemble: Object, fault: Fault | None, now: str) -> str | None:
    """The clock starts again at each edit, and once a fault that had stalled the service is gone.

    It does not run during a wait that the spec itself asks for.
    """
    if not fault or fault.stalled or fault.reason in (faults.CANARY_RUNNING, faults.CANARY_PAUSED):
        return None
    status = ensemble.get("status", {})
    is_same_spec = status.get("observedGeneration") == ensemble["metadata"]["generation"]
    return str(status.get("waitingSince", now)) if is_same_spec else now


def seconds_left(spec: Spec, since: str, now: str) -> float:
    return seconds(spec.progress_deadline) - seconds_between(since, now)


def overdue(fault: Fault, spec: Spec) -> Fault:
    """A reason that names a cause stays."""
    if fault.reason not in (faults.STARTING, faults.STOPPING_OLD_PODS):
        return fault._replace(stalled=True)
    message = f"not ready within spec.progressDeadline, {spec.progress_deadline}: {fault.message}"
    return Fault(faults.DEADLINE_EXCEEDED, message, stalled=True)
