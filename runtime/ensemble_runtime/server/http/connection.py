"""An HTTP connection: whether the fast path or aiohttp reads it, and when it ends.

All use of aiohttp's undocumented parts is in this file.

aiohttp bounds neither the time that a request takes to arrive, nor the time that a response waits to be
read, nor the number of connections. A timer for each request would show in the throughput, so one sweep
looks at every connection each second. Sweeps are counted, not timed: a stall here is no fault of a caller.
"""

import asyncio
import resource
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web
from aiohttp.helpers import rfc822_formatted_time
from aiohttp.streams import EMPTY_PAYLOAD, StreamReader

from ensemble_runtime import limits
from ensemble_runtime.errors import InvalidError
from ensemble_runtime.requests.admission import Admission
from ensemble_runtime.server.http.fast_path import Connection, FastPath
from ensemble_runtime.server.http.framing import RequestCounter
from ensemble_runtime.server.http.half_close import HalfClosedTransport

_JOINED_BYTES = 2**16
_HALF_CLOSED_POLL_SECONDS = 0.05


class _Connection(web.RequestHandler):
    def __init__(self, server: "Server", admission: Admission) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            keepalive_timeout=2
            ** 30,  # it cannot see the fast path's requests; the sweep ends idle connections
            auto_decompress=False,  # it would inflate even a body that has been refused, and never yield
        )
        self._server = server
        self._admission = admission
        self._fast_path: FastPath | None = server.fast_path(self)  # None once the connection is lost
        self._handed_over: RequestCounter | None = None  # while aiohttp has the connection
        self._half_closed: HalfClosedTransport | None = None
        self._writer: Any = None  # of aiohttp's latest response
        self._queued = b""  # came while the fast path was answering
        self.body: StreamReader = EMPTY_PAYLOAD  # of the latest request
        self.handling = self._in_head = False
        self.waited = 0  # sweeps since its latest request came or was answered
        self._moved = 0  # bytes since the last sweep
        self._patience: float = limits.BODY_STALL_SECONDS
        self._held = self._unsent = 0  # of a response that the caller is slow to read: at first, and now

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._wire: Any = transport  # aiohttp forgets its own while it is still closing
        self._server.admit(self)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._server.open.pop(self, None)
        self._let_go()
        if self._fast_path:
            self._fast_path.abandon()
        self._fast_path = None
        self._writer = None
        self._hand_back()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        fast_path = self._fast_path
        if (
            fast_path is None or not data
        ):  # aiohttp calls this with no data, to go on with what it has buffered
            super().data_received(data)
            return
        if self._handed_over:
            if not (self._handed_over.is_idle and self.body.is_eof()):
                self._moved += len(data)
                self.hand_over(data)
                return
            self._hand_back()
        if fast_path.ticket:  # pipelined, so it must wait its turn
            self._queued += data
            self._wire.pause_reading()
        elif self._held:  # aiohttp knows how to wait for a caller who does not read
            fast_path.raw += data
            fast_path.leave()
        else:
            self.waited = self.waited if fast_path.raw else 0
            fast_path.feed(data)

    def hand_over(self, data: bytes) -> None:
        if self._handed_over is None:
            self._handed_over = RequestCounter()
        self._handed_over.feed(data)
        if not self.handling and self.body.is_eof():
            self._in_head = True
        super().data_received(data)

    def _hand_back(self) -> None:
        if self._handed_over:
            self._handed_over.stop()  # it and its parser refer to each other
        self._handed_over = None
        self._in_head = False

    def answered(self, head: str, body: bytes) -> None:
        self.waited = 0
        if not self._wire.is_closing():
            start = f"{head}Date: {rfc822_formatted_time()}\r\n\r\n".encode()
            # One piece is quicker to send, but a small request may have an answer too long to copy.
            self._wire.writelines((start + body,) if len(body) < _JOINED_BYTES else (start, body))
            if self._queued:
                data, self._queued = self._queued, b""
                self._wire.resume_reading()
                self.hand_over(data)
            elif self._half_closed:
                self._wire.close()

    def begin(self, body: StreamReader, writer: Any) -> None:
        self.body, self.handling, self._in_head, self.waited = body, True, False, 0
        self._writer = writer
        self._patience = limits.BODY_STALL_SECONDS

    def log_access(self, request: web.BaseRequest, response: web.StreamResponse, time: float | None) -> None:
        """aiohttp's word that a response has been written."""
        self.handling = False
        self.waited = 0
        self._writer = None
        if self._handed_over:
            self._handed_over.count_answer()
            if not response.keep_alive:
                self._handed_over.stop()
        if self._half_closed and not self._owes_answer:
            self._wire.close()

    def eof_received(self) -> bool:  # type: ignore[override]
        """The caller will send no more. Stay open if it may still be waiting for an answer."""
        if not self._owes_answer:
            return False
        if self._half_closed is None:
            self._half_closed = HalfClosedTransport(self._wire)
            self._wire = self.transport = self._half_closed  # type: ignore[assignment]
            self._watch_half_closed(self._half_closed)
        return True

    @property
    def _owes_answer(self) -> bool:
        """Whether a request has arrived whole and has not been answered."""
        is_fast = self._fast_path is not None and self._fast_path.ticket is not None
        queued = any(body.is_eof() for _, body in self._messages)
        return is_fast or queued or (self.handling and self.body.is_eof())

    def _watch_half_closed(self, transport: HalfClosedTransport) -> None:
        if transport.is_closing():
            return
        if not self._owes_answer:
            transport.close()
            return
        if not (self._writer and self._writer.output_size):
            transport.send_first_byte()
        if transport.is_closing() or transport.was_reset():
            self.drop()
        else:
            self._loop.call_later(_HALF_CLOSED_POLL_SECONDS, self._watch_half_closed, transport)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._held = self._unsent = self._wire.get_write_buffer_size()
        self._admission.hold(self._held)

    def resume_writing(self) -> None:
        self._let_go()
        super().resume_writing()

    def _let_go(self) -> None:
        if self._held:
            self._admission.release(self._held)
            self._moved += self._unsent
            self._held = self._unsent = 0

    @property
    def computing(self) -> bool:
        """Whether it waits for us, and not we for it."""
        is_fast = self._fast_path is not None and self._fast_path.ticket is not None
        return is_fast or (self.handling and self.body.is_eof() and not self._held)

    def sweep(self, crowded: bool) -> None:
        self.waited += 1
        if self._fast_path and self._fast_path.raw and self.waited > 1:
            self._fast_path.leave()  # a request that is slow to arrive
        moved, self._moved = self._moved, 0
        if self._held:
            unsent = self._wire.get_write_buffer_size()
            moved, self._unsent = moved + max(self._unsent - unsent, 0), unsent
        elif self.computing or not (self.handling or self._in_head):
            self._patience = limits.BODY_STALL_SECONDS
            if self.waited > limits.IDLE_CONNECTION_SECONDS and not self.computing:
                self.drop()
            return
        # Each byte buys a little time, so a trickle cannot hold its memory for ever.
        rate, most = limits.SLOWEST_BYTES_A_SECOND, limits.BODY_STALL_SECONDS
        if crowded and (self._held or self.body.total_bytes > limits.SMALL_BYTES):
            rate, most = limits.CROWDED_BYTES_A_SECOND, limits.CROWDED_STALL_SECONDS
        self._patience = min(self._patience + moved / rate, most) - 1
        if self._patience > 0:
            return
        if self.handling and not self._held:
            self.body.set_exception(InvalidError(f"the body stalled after {self.body.total_bytes} bytes"))
        else:
            self.drop()

    def drop(self) -> None:
        self._server.open.pop(self, None)
        self._wire.abort()


class Server(web.Server):
    def __init__(
        self,
        handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
        admission: Admission,
        fast_path: Callable[[Connection], FastPath],
    ) -> None:
        super().__init__(handler, request_factory=self._request, handler_cancellation=True)
        self._admission = admission
        self.fast_path = fast_path
        self.open: dict[_Connection, None] = {}
        self._sweep()

    def __call__(self) -> web.RequestHandler:
        return _Connection(self, self._admission)

    def _request(self, message: Any, body: Any, connection: Any, writer: Any, task: Any) -> web.BaseRequest:
        connection.begin(body, writer)
        return web.BaseRequest(message, body, connection, writer, task, self._loop)

    def admit(self, connection: _Connection) -> None:
        """At the limit, those that have kept us waiting longest make room; many at once, to sort seldom."""
        self.open[connection] = None
        # The rest of the descriptors are for links, gRPC and the models' files.
        most = min(limits.CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4)
        if len(self.open) > most:
            waiting = sorted((c for c in self.open if not c.computing), key=lambda c: -c.waited)
            for stale in waiting[: 1 + most // 16]:
                stale.drop()

    def _sweep(self) -> None:
        self._loop.call_later(1, self._sweep)
        crowded = self._admission.crowded
        for connection in list(self.open):
            connection.sweep(crowded)
