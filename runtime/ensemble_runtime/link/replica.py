"""A router's end of one link: the calls that are in flight to one replica."""

import asyncio
import itertools
from functools import partial

from ensemble_runtime.errors import BY_NAME, BY_STATUS, ModelError, UnavailableError
from ensemble_runtime.link import frames
from ensemble_runtime.link.channel import Channel
from ensemble_runtime.observability import tracing
from ensemble_runtime.servable import Answer, Call
from ensemble_runtime.tensors import Tensors

_LATE_BEATS = 3


class Replica:
    def __init__(self, channel: Channel, offers: dict[str, frames.Offer]) -> None:
        self._channel, self.offers = channel, offers
        self._ids = itertools.count()
        self._pending: dict[int, tuple[Answer, Call, str]] = {}
        self.address = ""  # `host:port`, where its metrics are too
        self.rows = 0  # in flight
        self.stuck: tuple[str, ...] = ()  # models, as of its last beat
        self.closed = False
        self.suspects_turn = asyncio.Lock()

    def load(self, model: str) -> tuple[bool, int]:
        """Rows alone would make a hung or frozen replica the least loaded, once its callers have left."""
        return model in self.stuck or self._channel.silence >= _LATE_BEATS, self.rows

    def infer(self, model: str, inputs: Tensors, rows: int, call: Call) -> Answer:
        loop, id, (listed, data) = asyncio.get_running_loop(), next(self._ids), frames.pack(inputs)
        trace = None if call.span is None else tracing.headers_of(call.span)
        left = call.deadline - loop.time()
        message = frames.Infer(id, model, listed, left, call.priority, call.suspect, trace, call.regrouped)
        self._channel.send(message, data)
        answer: Answer = loop.create_future()
        self._pending[id] = answer, call, model
        self.rows += rows
        answer.add_done_callback(partial(self._forget, id, rows))
        return answer

    def receive(self, message: frames.Result | frames.Failure, data: memoryview) -> None:
        if message.id not in self._pending:
            return
        answer, call, model = self._pending[message.id]
        if answer.done():
            return
        if isinstance(message, frames.Result):
            call.seconds = message.seconds
            if self.stuck:
                self.stuck = tuple(other for other in self.stuck if other != model)
            answer.set_result(frames.unpack(message.tensors, data))
        else:
            error = BY_NAME.get(message.name) or BY_STATUS.get(message.status, ModelError)
            answer.set_exception(error(message.message))

    def close(self, reason: str) -> None:
        self.closed = True
        for answer, _, model in self._pending.values():
            if not answer.done():
                answer.set_exception(UnavailableError(f"model {model!r} lost a replica: {reason}"))

    def _forget(self, id: int, rows: int, answer: Answer) -> None:
        del self._pending[id]
        self.rows -= rows
        if answer.cancelled():
            self._channel.withdraw(id)
            self._channel.send(frames.Cancel(id))
