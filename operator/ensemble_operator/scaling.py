"""How many replicas a load calls for. No I/O and no clock: `autoscaler.py` measures and keeps time."""

import math
from typing import NamedTuple, TypeAlias

from ensemble_runtime.spec.pod import Autoscaling

_TOLERANCE = 1.1  # how far past the target a load must be to add a replica, which keeps noise from doing so
_NOTICEABLE_WAIT_SECONDS = 0.005
_BACKLOG_PASSES = 3

History: TypeAlias = tuple[tuple[float, int], ...]  # when, and how many replicas were called for


class Load(NamedTuple):
    """One model over one interval, summed over the replicas that could be measured."""

    busy: float  # in replicas: 1.5 is three that are half busy
    fullness: float = 1  # of the mean batch, from 0 to 1
    wait_seconds: float = 0  # the mean time in queues, beyond the delay that the manifest asks for
    pass_seconds: float = 0


class Replicas(NamedTuple):
    asked: int
    ready: int
    measured: int  # of those that are ready


def needed(load: Load, measured: int, target: float) -> int:
    """The replicas that would carry this load at the target; `measured` are carrying it now."""
    enough = math.ceil(load.busy / target - 1e-9)
    waiting = load.wait_seconds > _NOTICEABLE_WAIT_SECONDS
    if waiting and load.wait_seconds > _BACKLOG_PASSES * load.pass_seconds and load.busy > 0.9 * measured:
        # Busy time stops at 100% and cannot tell how much more is asked for; a long queue says it is a lot.
        return max(enough, 2 * measured + 1)
    # A batcher is always busy long before it is full. While its batches are small and nobody waits,
    # more replicas would only make the batches smaller.
    if (waiting or load.fullness >= 0.5) and load.busy > _TOLERANCE * target * measured:
        return enough
    return min(enough, measured)


def advise(
    policy: Autoscaling,
    replicas: Replicas,
    loads: list[Load],
    history: History,
    now: float,
    down_delay: float,
) -> tuple[int, History]:
    """Up at once; down only to the most that was called for in the last `down_delay` seconds.

    The last replica is left to `sleeping.py`.
    """
    current, ready, measured = replicas
    wanted = max((needed(load, measured, policy.target_utilization) for load in loads), default=current)
    if measured < ready or not history:
        # The replicas that we cannot see may be the busy ones, and a restarted operator has no history.
        wanted = max(wanted, current)
    history = (*((when, past) for when, past in history if now - when < down_delay), (now, wanted))
    count = max(wanted, min(current, max(past for _, past in history)))
    return min(max(count, policy.min_replicas, 1), policy.max_replicas), history
