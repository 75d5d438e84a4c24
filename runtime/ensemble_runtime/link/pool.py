"""A router's calls to the replicas of one model pod: which replica gets a call, and what comes back.

`discovery.py` finds the replicas and adds them to the pool. `channel.py` carries the frames.
"""

import asyncio
import itertools
from collections.abc import Sequence
from functools import partial

from ensemble_runtime.errors import (
    BY_NAME,
    BY_STATUS,
    LostReplicaError,
    ModelError,
    ServingError,
    UnavailableError,
)
from ensemble_runtime.link import frames
from ensemble_runtime.link.channel import Channel
from ensemble_runtime.observability import metrics, tracing
from ensemble_runtime.servable import Answer, Call
from ensemble_runtime.signature import BATCH
from ensemble_runtime.tensors import Tensors

_LATE_BEATS = 3


class Replica:
    """A router's end of one link, with the calls that are in flight on it."""

    def __init__(self, channel: Channel, address: str) -> None:
        self._channel = channel
        self._ids = itertools.count()
        self._pending: dict[int, tuple[Answer, Call, str]] = {}
        self.address = address  # `host:port`, which also serves its metrics
        self.rows = 0  # in flight
        self.stuck: tuple[str, ...] = ()  # the models that its last beat reported as stuck
        self.draining = False
        self.closed = False
        self.suspects_turn = asyncio.Lock()

    def load(self, model: str) -> tuple[bool, int]:
        """Sort a hung or silent replica last. Once its callers have left, it has the fewest rows."""
        return model in self.stuck or self._channel.silence >= _LATE_BEATS, self.rows

    def infer(self, model: str, inputs: Tensors, rows: int, call: Call) -> Answer:
        loop = asyncio.get_running_loop()
        id = next(self._ids)
        listed, data = frames.pack(inputs)
        message = frames.Infer(
            id=id,
            model=model,
            tensors=listed,
            seconds_left=call.deadline - loop.time(),
            priority=call.priority,
            suspect=call.suspect,
            trace=None if call.span is None else tracing.headers_of(call.span),
            regrouped=call.regrouped,
            requests=call.requests,
        )
        self._channel.send(message, data)
        answer: Answer = loop.create_future()
        self._pending[id] = (answer, call, model)
        self.rows += rows
        answer.add_done_callback(partial(self._forget, id, rows))
        return answer

    def receive(self, message: frames.Message, data: memoryview) -> None:
        if isinstance(message, frames.Result | frames.Failure):
            self._settle(message, data)
        elif isinstance(message, frames.Beat):
            self.stuck = message.stuck
        elif isinstance(message, frames.Drain):
            self.draining = True

    def close(self, reason: str) -> None:
        self.closed = True
        for answer, _, model in self._pending.values():
            if not answer.done():
                answer.set_exception(LostReplicaError(f"model {model!r} lost a replica: {reason}"))

    def _settle(self, message: frames.Result | frames.Failure, data: memoryview) -> None:
        if message.id not in self._pending:
            return
        answer, call, model = self._pending[message.id]
        if answer.done():
            return
        if isinstance(message, frames.Result):
            call.seconds = message.seconds
            call.failures = {failure.id: _error_of(failure) for failure in message.failures}
            if self.stuck:
                self.stuck = tuple(other for other in self.stuck if other != model)
            answer.set_result(frames.unpack(message.tensors, data))
        else:
            answer.set_exception(_error_of(message))

    def _forget(self, id: int, rows: int, answer: Answer) -> None:
        del self._pending[id]
        self.rows -= rows
        if answer.cancelled():
            self._channel.withdraw(id)
            self._channel.send(frames.Cancel(id))


class Pool:
    """The replicas of one model pod that a router has a link to."""

    def __init__(self, models: Sequence[str]) -> None:
        self.replicas: list[Replica] = []
        self.offers: dict[str, frames.Offer] = {}  # the models that these replicas serve
        self.notes: dict[str, str] = {}
        for model in models:
            metrics.REPLICAS.labels(model).set_function(lambda: len(self.active))

    @property
    def active(self) -> list[Replica]:
        return [replica for replica in self.replicas if not replica.draining]

    def least_loaded(self, model: str) -> Replica:
        if not self.replicas:
            raise UnavailableError(f"model {model!r} has no replica that is ready")
        if len(self.replicas) == 1:
            return self.replicas[0]
        replica = min(self.active or self.replicas, key=lambda replica: replica.load(model))
        # Move it to the end of the list, so that idle replicas take turns.
        self.replicas.remove(replica)
        self.replicas.append(replica)
        return replica


class LinkedModel:
    """A model in other pods, as a servable. Each call goes to the replica with the fewest rows in flight."""

    def __init__(self, name: str, pool: Pool) -> None:
        self._name = name
        self._pool = pool
        self._offer = pool.offers[name]
        self.signature = self._offer.signature
        self.max_rows = self._offer.max_rows
        self._batch_axis = next(
            ((t.name, t.shape.index(BATCH)) for t in self.signature.inputs if BATCH in t.shape), None
        )

    @property
    def max_in_flight(self) -> int:
        """Two for each instance, so that its next batch crosses the network while it computes."""
        return 2 * self._offer.instances * max(1, len(self._pool.active))

    def infer(self, inputs: Tensors, call: Call) -> Answer:
        rows = 1
        if self._batch_axis:
            name, axis = self._batch_axis
            rows = inputs[name].shape[axis]
        if call.suspect:
            return asyncio.create_task(self._try_suspect(inputs, rows, call))
        return self._replica().infer(self._name, inputs, rows, call)

    def _replica(self) -> Replica:
        if self._pool.offers[self._name].digest != self._offer.digest:
            raise UnavailableError(f"model {self._name!r} was replaced while the request waited")
        return self._pool.least_loaded(self._name)

    async def _try_suspect(self, inputs: Tensors, rows: int, call: Call) -> Tensors:
        """Give a replica one retry at a time. If that crashes it, no other call has used up its retry."""
        while True:
            replica = self._replica()
            async with replica.suspects_turn:
                if not replica.closed:
                    return await replica.infer(self._name, inputs, rows, call)


def _error_of(failure: frames.Failure) -> ServingError:
    return (BY_NAME.get(failure.name) or BY_STATUS.get(failure.status, ModelError))(failure.message)
