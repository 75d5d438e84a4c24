"""Keeps one request from taking every replica of a model. Slices, retries and calls that must wait come here.

Any call may crash or hang the replica that gets it, so there are two rules:

- A retry has a replica to itself. If that one is lost too, no other request has used up its only retry.
- The slices of a request may always reach two replicas. They reach more only while that leaves a healthy one
  to other callers, or while the request is going well and there are no other callers.
"""

import asyncio
import contextlib
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ensemble_runtime.errors import LostReplicaError, UnavailableError
from ensemble_runtime.servable import Answer, Call, Spread
from ensemble_runtime.tensors import Tensors

if TYPE_CHECKING:
    from ensemble_runtime.link.pool import Pool, Replica

_RECENT_SECONDS = 2  # a model has other callers if one of them has called within this time
_POLL_SECONDS = 0.05  # how soon a waiting call notices that a replica has come back


class NotStartedError(LostReplicaError):
    """The call was only waiting behind a hung pass, so it is not the cause."""


class Isolation:
    def __init__(self, model: str, pool: "Pool") -> None:
        self._model = model
        self._pool = pool
        self._offer = pool.offers[model]
        self._loop = asyncio.get_running_loop()
        self._calls: dict[Answer, Call] = {}  # on a replica, or waiting for one
        self.others_called_at = -math.inf  # the time of the last call that was not just one request's slice
        # These may wait long, so they must not count against the calls that the batcher keeps in flight.
        self.retried_slices = 0

    def infer(self, inputs: Tensors, rows: int, call: Call) -> Answer:
        answer = asyncio.create_task(self._send(inputs, rows, call))
        answer.add_done_callback(self._ended)
        self._calls[answer] = call
        self._pace(call)
        return answer

    def _ended(self, answer: Answer) -> None:
        self._pace(self._calls.pop(answer))

    def _pace(self, call: Call) -> None:
        """Pause a request while a slice is being retried, or it has enough to keep its replicas busy."""
        calls = self._calls.values()
        self.retried_slices = sum(1 for other in calls if other.suspect and other.spreads)
        enough = 2 * self._offer.instances * max(len(self._pool.active) - 1, 2)
        for spread in call.spreads:
            own = [other for other in calls if spread in other.spreads]
            is_full = len(own) >= enough and not self._may_use_all(spread)
            spread.is_paused = is_full or any(other.suspect for other in own)

    async def _send(self, inputs: Tensors, rows: int, call: Call) -> Tensors:
        while True:
            replica = self._choose(call)
            with _reserving(replica if call.suspect else None):
                if replica is None or (call.suspect and replica.pending):
                    await self._wait()
                else:
                    with contextlib.suppress(NotStartedError):
                        return await self._run_on(replica, inputs, rows, call)

    async def _wait(self) -> None:
        answers = [answer for replica in self._pool.replicas for answer, _, _ in replica.pending.values()]
        if answers:
            await asyncio.wait(answers, timeout=_POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        else:
            await asyncio.sleep(_POLL_SECONDS)

    async def _run_on(self, replica: "Replica", inputs: Tensors, rows: int, call: Call) -> Tensors:
        for spread in call.spreads:
            spread.replicas.append(replica)
        try:
            outputs = await replica.infer(self._model, inputs, rows, call)
        except LostReplicaError as error:
            if not isinstance(error, NotStartedError):
                for spread in call.spreads:
                    spread.lost.add(replica)
            raise
        finally:
            for spread in call.spreads:
                spread.replicas.remove(replica)
        for spread in call.spreads:
            spread.has_succeeded = True
        return outputs

    def _choose(self, call: Call) -> "Replica | None":
        """Return the best replica for a call, or None if the call must wait."""
        pool = self._pool
        if pool.offers[self._model].digest != self._offer.digest:
            raise UnavailableError(f"model {self._model!r} was replaced while the request waited")
        speaking = [replica for replica in pool.replicas if not replica.channel.is_silent]
        healthy = [replica for replica in speaking if replica.is_healthy(self._model)]
        allowed = healthy or speaking
        for spread in call.spreads:
            allowed = [replica for replica in allowed if self._may_use(spread, replica, healthy)]
        if not allowed:
            # The batcher then retries each request by itself, and only the one that is kept out waits.
            if healthy and not call.suspect:
                raise LostReplicaError(f"model {self._model!r} lost the replicas that a request may use")
            is_expected = pool.replicas or self._loop.time() < pool.expected_until
            if self._model in pool.optional or not is_expected:
                raise UnavailableError(f"model {self._model!r} has no replica that is ready")
        if call.suspect and any(spread.replicas for spread in call.spreads):
            return None  # one slice at a time, so that a guilty request ends only one more replica
        return pool.least_loaded(self._model, [replica for replica in allowed if not replica.is_reserved])

    def _may_use(self, spread: Spread, replica: "Replica", healthy: list["Replica"]) -> bool:
        used = {*spread.replicas, *spread.lost}
        leaves_one = any(other is not replica and other not in used for other in healthy)
        return replica in used or len(used) < 2 or leaves_one or self._may_use_all(spread)

    def _may_use_all(self, spread: Spread) -> bool:
        is_only_caller = self._loop.time() > self.others_called_at + _RECENT_SECONDS and all(
            spread in call.spreads for call in self._calls.values()
        )
        return is_only_caller and spread.has_succeeded and not spread.lost


@contextlib.contextmanager
def _reserving(replica: "Replica | None") -> Iterator[None]:
    if replica:
        replica.is_reserved = True
    try:
        yield
    finally:
        if replica:
            replica.is_reserved = False
