"""Takes calls away from a replica that is dead, hung or silent, so that the batcher retries them.

A replica that hangs or is silent may only be slow: a pass may be long, or hold the GIL. So a call stays where
it is if it has nowhere better to go, or if running it again could not help it.
"""

import asyncio
from collections import Counter

from ensemble_runtime.errors import LostReplicaError
from ensemble_runtime.link import channel
from ensemble_runtime.link.isolation import NotStartedError
from ensemble_runtime.link.pool import Pool, Replica

RETURN_SECONDS = 30  # how long calls wait for a replica that is expected to come back
# A pass is overdue once it has taken this long, and this many times as long as the longest recent pass.
OVERDUE_SECONDS = 3.0
_OVERDUE_FACTOR = 4


def remove(pool: Pool, replica: Replica, reason: str) -> None:
    """Its link has ended. If a request may be the cause, other replicas may follow, and all will be back."""
    pool.replicas = [other for other in pool.replicas if other is not replica]
    if replica.channel.is_silent or (replica.pending and pool.replicas):
        back_by = asyncio.get_running_loop().time() + RETURN_SECONDS - _silent_seconds(replica)
        pool.expected_until = max(pool.expected_until, back_by)
    for id in reversed(replica.pending):  # the oldest is likeliest to be the cause, so it is retried last
        _take_away(replica, id, reason)


def is_awaited(replica: Replica) -> bool:
    """Whether to keep a silent replica's link open, for the calls that have stayed on it."""
    return bool(replica.pending) and _silent_seconds(replica) < RETURN_SECONDS


async def watch(pool: Pool) -> None:
    # For how many beats in a row each replica has had a model stuck, or a call in a pass.
    beats: Counter[tuple[Replica, str | int]] = Counter()
    while True:
        await asyncio.sleep(channel.BEAT_SECONDS)
        seen = [(each, key) for each in pool.replicas for key in (*each.stuck, *(each.running or ()))]
        beats = Counter({key: beats[key] + 1 for key in seen})
        for replica in pool.replicas:
            replica.hung = {
                model for model in replica.stuck if _is_overdue(pool, model, beats[replica, model])
            }
        for replica in pool.replicas:
            for id in reversed(replica.pending):
                _review(pool, replica, id, beats[replica, id])


def _review(pool: Pool, replica: Replica, id: int, beats_running: int) -> None:
    _, call, model = replica.pending[id]
    has_another = any(other is not replica and other.is_healthy(model) for other in pool.replicas)
    can_move = has_another and pool.offers[model].signature.batched  # no other model may be called twice
    can_retry = can_move and not call.suspect
    if replica.channel.is_silent:
        if can_retry or model in pool.optional:
            _take_away(replica, id, f"it was silent for {_silent_seconds(replica):g}s")
    elif replica.running is None:
        return  # its release does not say which calls it is running
    elif id not in replica.running:
        if can_move and model in replica.hung:
            _take_away(replica, id, "a pass has hung", NotStartedError)
    elif can_retry and _is_overdue(pool, model, beats_running):
        has_batch_mates = call.is_shared or replica.running[id]
        # The guilty request will hang a second replica, so there must be a third.
        if has_batch_mates and len(pool.active) > 2:
            _take_away(replica, id, "a pass has hung")


def _take_away(
    replica: Replica, id: int, reason: str, error: type[LostReplicaError] = LostReplicaError
) -> None:
    answer, _, model = replica.pending[id]
    if not answer.done():
        replica.cancel(id)
        answer.set_exception(error(f"model {model!r} lost a replica: {reason}"))


def _is_overdue(pool: Pool, model: str, beats: int) -> bool:
    """Never before the model's first answer, since nothing is known yet of how long its passes take."""
    known = [replica.longest_pass[model] for replica in pool.replicas if model in replica.longest_pass]
    return bool(known) and beats * channel.BEAT_SECONDS >= max(OVERDUE_SECONDS, _OVERDUE_FACTOR * max(known))


def _silent_seconds(replica: Replica) -> float:
    return replica.channel.silence * channel.BEAT_SECONDS
