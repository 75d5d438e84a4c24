"""The fast lane of an HTTP connection: small inference requests, with no task and no response object.

aiohttp spends more on a request than all the rest of the server does on a small model. So a connection
starts here. The lane takes only what is plain: one small, whole POST to an infer path at a time, which goes
on to `bundles.py`. For anything else aiohttp gets the same bytes, from their start, and keeps the
connection until it has answered all that has arrived.
"""

import asyncio
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, Protocol

from ensemble_runtime import limits
from ensemble_runtime.errors import ServingError
from ensemble_runtime.protocol import rest
from ensemble_runtime.server.http import compression, heads
from ensemble_runtime.server.http import infer as http_infer
from ensemble_runtime.server.http.access import Access
from ensemble_runtime.server.http.bundles import Bundle, Bundler
from ensemble_runtime.server.pod import Pod

_BODY_BYTES = limits.REQUEST_OVERHEAD_BYTES
_WAITING_BYTES = 16 * 1024  # of a body that is still arriving, which nothing is charged for yet
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n" for status in HTTPStatus}


class Connection(Protocol):
    def hand_over(self, data: bytes) -> None:
        """Give aiohttp these bytes, which start a request."""

    def answered(self, head: str, body: bytes) -> None:
        """Send a response. `head` lacks the date and the empty line that ends it."""


class Lane:
    def __init__(self, pod: Pod, access: Access, bundler: Bundler, connection: Connection) -> None:
        self._pod, self._activity, self._access = pod, pod.activity, access
        self._bundler, self._connection = bundler, connection
        self.raw = b""  # what has come of the next request
        self.pending: Bundle | asyncio.Task[Any] | None = None  # what the answer waits for
        self.gone = False
        self._charged, self._accepted = 0, ""

    def feed(self, data: bytes) -> None:
        self.raw += data
        text, found, body = self.raw.partition(heads.END)
        head = heads.read_head(text) if found and len(text) <= heads.MOST_BYTES else None
        if head is None or len(body) > head.length or head.length > _BODY_BYTES:
            self.leave()
        elif len(body) < head.length:
            if head.length > _WAITING_BYTES:
                self.leave()
        elif head.model not in self._pod.names or self._activity.draining:
            self.leave()
        else:
            self.raw = b""
            self._serve(head, body)

    def leave(self) -> None:
        data, self.raw = self.raw, b""
        self._connection.hand_over(data)

    def abandon(self) -> None:
        self.gone = True
        if self.pending:
            self.pending.cancel()

    def _serve(self, head: heads.Head, body: bytes) -> None:
        assert head.model
        self._activity.begin()
        try:
            self._access.check(head.headers)
            endpoint = self._pod.endpoint(head.model)
            try:
                self._activity.charge(charged := head.length + limits.REQUEST_OVERHEAD_BYTES)
                self._charged, self._accepted = charged, head.accepted
                request = http_infer.decode(endpoint, body, head.header_length)
            except ServingError as error:
                endpoint.refused(error)
                raise
        except Exception as error:
            self.fail(error)
        else:
            self._bundler.add(self, endpoint, request, head.headers)

    def answer(self, body: rest.Body) -> None:
        headers = http_infer.headers_of(body)
        if self._accepted and compression.is_wanted(body.data, self._accepted):
            self.pending = asyncio.create_task(compression.compressed(body.data, headers, self._accepted))
            self.pending.add_done_callback(self._compressed)
        else:
            self._send(200, body.data, headers)

    def fail(self, error: BaseException) -> None:
        self._send(*http_infer.failure(error))

    def release(self) -> None:
        self._activity.end(self._charged)
        self.pending, self._charged = None, 0

    def _compressed(self, task: asyncio.Task[tuple[bytes, dict[str, str]]]) -> None:
        if task.cancelled():
            self.release()
        elif error := task.exception():
            self.fail(error)
        else:
            self._send(200, *task.result())

    def _send(self, status: int, data: bytes, headers: Mapping[str, str]) -> None:
        head = f"{_STATUS_LINES[status]}Content-Length: {len(data)}\r\n"
        for name, value in headers.items():  # all are ours: none holds a caller's text
            head += f"{name}: {value}\r\n"
        self.release()
        self._connection.answered(head, data)
