"""What a caller is told when there was too much work or too little time, and what to change.

Inside the server any queue may refuse a call. But 429 promises that nothing was computed, so a refusal that
comes after part of the work is a 504 if time ran short, and a 503 if a queue was full.
"""

from collections.abc import Sequence

from ensemble_runtime.batching.batcher import Batcher
from ensemble_runtime.batching.waking import WakingBatcher
from ensemble_runtime.errors import (
    DeadlineError,
    OverloadedError,
    ServingError,
    TooLateError,
    UnavailableError,
    listed,
)
from ensemble_runtime.requests.options import Timeout

_BEGUN = "and part of the request may have been computed"
_CAPACITY = "more `replicas` or `instances`, or a larger `batching.maxBatchSize`"
_TIMER_SECONDS = 0.005  # the event loop's timers may ring a little early


def explained(
    error: ServingError,
    *,
    begun: bool,
    timeout: Timeout,
    seconds_left: float,
    late_step: str,
    models: Sequence[Batcher],
) -> ServingError:
    """A new error for one caller. `models` are those of the graph."""
    if isinstance(error, OverloadedError) and not begun:
        return OverloadedError(f"{error}; try again shortly")
    if isinstance(error, OverloadedError) and not isinstance(error, TooLateError):
        return UnavailableError(
            f"{error}, {_BEGUN}. Try again shortly, raise `batching.maxQueuedRows`, "
            f"or give the model {_CAPACITY}"
        )
    if not isinstance(error, DeadlineError | TooLateError):
        told = type(error)(*error.args)
        told.is_of_step = True
        return told
    has_expired = seconds_left <= _TIMER_SECONDS
    if late_step and not has_expired:
        setting = f"the `timeout` of step {late_step!r}"
    elif has_expired or isinstance(error, TooLateError):
        setting = f"{timeout.setting} (now {timeout.seconds:.3g}s)"
    else:
        return DeadlineError(*error.args)  # the deadline was that of a remote model's server
    if starting := {model.name for model in models if isinstance(model, WakingBatcher) and model.is_starting}:
        return DeadlineError(
            f"{error}; model {listed(sorted(starting))} was starting from zero replicas. "
            f"Try again, or raise {setting} or the model's `minReplicas`"
        )
    if any(model.policy.delay for model in models):
        setting += ", lower `batching.maxQueueDelay`"
    cause = f"{error}, {_BEGUN}" if isinstance(error, TooLateError) else str(error)
    return DeadlineError(f"{cause}. Raise {setting}, send fewer rows, or give the model {_CAPACITY}")
