"""What a caller is told when there was too much work or too little time, and what to change.

Inside the server any queue may refuse a call. But 429 promises that nothing was computed, so a refusal that
comes after part of the work is a 504 if time ran short, and a 503 if a queue was full.
"""

from ensemble_runtime.errors import (
    DeadlineError,
    OverloadedError,
    ServingError,
    TooLateError,
    UnavailableError,
)
from ensemble_runtime.servable import Call

_BEGUN = "and part of the request may have been computed"
_CAPACITY = "more `replicas` or `instances`, or a larger `batching.maxBatchSize`"
_TIMER_SECONDS = 0.005  # the event loop's timers may ring a little early


def explained(error: ServingError, call: Call, now: float, limit: str, delays: bool) -> ServingError:
    """`limit` names the setting that gave the call its deadline. `delays` is for `maxQueueDelay`."""
    if isinstance(error, OverloadedError) and not call.begun:
        return OverloadedError(f"{error}; try again shortly")
    if isinstance(error, OverloadedError) and not isinstance(error, TooLateError):
        return UnavailableError(
            f"{error}, {_BEGUN}. Try again shortly, raise `batching.maxQueuedRows`, "
            f"or give the model {_CAPACITY}"
        )
    expired = now >= call.deadline - _TIMER_SECONDS
    if call.late_step and not expired:
        limit = f"the `timeout` of step {call.late_step!r}"
    elif not expired and not isinstance(error, TooLateError):
        return error  # the deadline was that of a remote model's server
    if delays:
        limit += ", lower `batching.maxQueueDelay`"
    cause = f"{error}, {_BEGUN}" if isinstance(error, TooLateError) else str(error)
    return DeadlineError(f"{cause}. Raise {limit}, send fewer rows, or give the model {_CAPACITY}")


def limit_of(spec_seconds: float, parameter_seconds: float | None, grpc_seconds: float | None) -> str:
    """The setting that ends a request first."""
    limits = {
        "`spec.timeout`": spec_seconds,
        "the request's `timeout` parameter": parameter_seconds,
        "the gRPC call's deadline": grpc_seconds,
    }
    seconds, name = min((seconds, name) for name, seconds in limits.items() if seconds is not None)
    return f"{name} (now {seconds:.3g}s)"
