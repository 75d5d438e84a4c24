"""Reads gRPC messages, and ends a call whose message is too slow or finds no room.

Once asked for a message, grpcio buffers all of it before it shows its size, and its own memory quota cannot
be set from Python. Reading only a few at a time would let one idle stream hold up other callers. So every
read starts at once, and a timer measures what has come on the connections where one still waits.
"""

import asyncio
import contextlib
import ctypes
import math
import time
from collections import defaultdict
from dataclasses import dataclass

import grpc

from ensemble_runtime import limits
from ensemble_runtime.errors import InvalidError, OverloadedError, ServingError
from ensemble_runtime.requests.admission import NO_ROOM, Admission
from ensemble_runtime.server.grpc import compression
from ensemble_runtime.server.grpc.buffers import Connection, Read, reads_to_refuse
from ensemble_runtime.server.grpc.sockets import Sockets
from ensemble_runtime.server.grpc.status import Context, code_of, text_of

_CHECK_SECONDS = 0.01
_REST_FACTOR = 10  # with thousands of connections, checks become rarer, and take a tenth of the time
_TRIM_SECONDS = 1
_SPARE_CONNECTIONS = 1000  # so many may have closed before we look for those to forget

# glibc keeps what grpcio's threads have freed, while Python's copy of each message takes new memory.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


@dataclass(slots=True)
class _Call:
    context: Context
    peer: str
    began: float
    seconds: float
    refusal: ServingError | None = None


class Reader:
    def __init__(self, admission: Admission, port: int) -> None:
        self._admission = admission
        self._loop = asyncio.get_running_loop()
        self._sockets = Sockets(port)
        self._connections: defaultdict[str, Connection] = defaultdict(Connection)
        self._waiting: dict[Read, _Call] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._trim_until = 0.0

    async def read(self, context: Context, seconds: float = math.inf) -> bytes | None:
        """The call's next message, which may be compressed, or None if there are no more."""
        call = _Call(context, context.peer(), time.monotonic(), seconds)
        connection = self._connections[call.peer]
        read = connection.begin()
        self._waiting[read] = call
        if self._timer is None:
            self._timer = self._loop.call_later(_CHECK_SECONDS, self._check)
        data = None
        try:
            data = await context.read()
        except grpc.aio.BaseError:
            if not call.refusal:
                raise
        finally:
            self._waiting.pop(read, None)
            connection.end(read, len(data) if isinstance(data, bytes) else None)
        if call.refusal:
            del data  # the error's traceback keeps this frame
            raise call.refusal
        if not isinstance(data, bytes):
            return None
        if len(data) > limits.LONG_BYTES:  # copying it has held up the timer, while other messages came on
            self._check(len(data))
        return data

    async def read_short(self, context: Context, limit: int, seconds: float = math.inf) -> bytes | None:
        """The same for a method whose messages are too short to be charged for. It is decompressed."""
        data = await self.read(context, seconds)
        if data and compression.is_compressed(data):
            return await compression.decompress(data, lambda _: None, limit)
        if data and len(data) > limit:
            raise InvalidError(f"this method's message may have at most {limit:,} bytes")
        return data

    async def read_only(self, context: Context, limit: int) -> bytes:
        """The short message of a call that has just one."""
        data = await self.read_short(context, limit, limits.BODY_STALL_SECONDS)
        if data is None:
            raise InvalidError("the call has no message")
        return data

    def _check(self, uncharged: int = 0) -> None:
        """`uncharged` bytes have been read, and are about to be charged for."""
        if self._timer:
            self._timer.cancel()
        began = time.thread_time()
        now = time.monotonic()
        for read, call in list(self._waiting.items()):
            read.checks += 1
            if now - call.began > call.seconds:
                self._refuse(read, InvalidError(f"the message did not arrive within {call.seconds:g}s"))
        connections = self._measure(now)
        self._forget_closed_connections()
        rest = max((time.thread_time() - began) * _REST_FACTOR, _CHECK_SECONDS)
        # One message may always arrive. If there is no room for it then, a stream can say so and go on.
        room = max(self._admission.room_for_large - uncharged, limits.BODY_BYTES)
        for read in reads_to_refuse(connections, room, now):
            self._refuse(read, OverloadedError(NO_ROOM))
            self._trim_until = now + _TRIM_SECONDS
        is_trimming = now < self._trim_until  # only after a refusal, because it slows large messages
        if is_trimming and _malloc_trim:
            _malloc_trim(0)
        self._timer = self._loop.call_later(rest, self._check) if self._waiting or is_trimming else None

    def _measure(self, now: float) -> list[Connection]:
        """Only connections with a slow read are measured, so small calls cost no system call."""
        peers = {call.peer for read, call in self._waiting.items() if read.is_slow}
        received = self._sockets.bytes_received(peers)
        for peer, count in received.items():
            self._connections[peer].measure(count, now)
        return [self._connections[peer] for peer in received]

    def _forget_closed_connections(self) -> None:
        if len(self._connections) > 2 * len(self._sockets) + _SPARE_CONNECTIONS:
            self._sockets.scan()
            for peer, connection in list(self._connections.items()):
                if not connection.reads and peer not in self._sockets:
                    del self._connections[peer]

    def _refuse(self, read: Read, error: ServingError) -> None:
        """End the call, which ends its read. Cancelling the read would leak a message that had just come."""
        if call := self._waiting.pop(read, None):
            call.refusal = error
            _abort_at_once(call.context, error)


def _abort_at_once(context: Context, error: ServingError) -> None:
    """Run the abort without a task.

    A task would wait behind grpcio's copying of whole messages, while this call's bytes went on coming.
    """
    aborting = context.abort(code_of(error), text_of(error))

    def step(_: object = None) -> None:
        with contextlib.suppress(grpc.aio.BaseError):  # an abort always ends by raising
            aborting.send(None).add_done_callback(step)

    step()
