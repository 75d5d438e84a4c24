"""The fast path of an HTTP connection: small inference requests, with no task and no response object.

aiohttp spends more on a request than all the rest of the server does on a small model, so a connection
starts here. The fast path takes only what is plain: one small, whole POST to an infer path at a time. For
anything else aiohttp gets the same bytes, from their start, and keeps the connection until it has answered
all that has arrived.
"""

import asyncio
import functools
import re
from collections.abc import Mapping
from http import HTTPStatus
from typing import NamedTuple, Protocol

from ensemble_runtime import limits
from ensemble_runtime.errors import ServingError, as_serving_error
from ensemble_runtime.protocol import rest
from ensemble_runtime.protocol.messages import GroupResponse, Request
from ensemble_runtime.requests.admission import Ticket
from ensemble_runtime.requests.endpoint import Endpoint, Pending
from ensemble_runtime.server.http import compression, infer
from ensemble_runtime.server.http.access import Access
from ensemble_runtime.server.pod import Pod

_HEAD_END = b"\r\n\r\n"
# Past aiohttp's limits on a head, it is aiohttp that refuses.
_HEAD_BYTES = 8190
_MOST_HEADERS = 128
_HEADER_LENGTH = rest.HEADER_LENGTH.lower()
_BODY_BYTES = limits.REQUEST_OVERHEAD_BYTES
_WAITING_BYTES = 16 * 1024  # of a body that is still arriving, which nothing is charged for yet
_NOT_PLAIN = frozenset(
    {"content-encoding", "expect", "proxy-connection", "sec-websocket-key1", "transfer-encoding", "upgrade"}
)
# Stricter than HTTP, so that no parser could read such a head in another way.
_PLAIN_HEAD = re.compile(
    rb"POST /v2/models/(?P<model>[A-Za-z0-9_.-]+)/infer HTTP/1\.1"
    rb"(?P<headers>(?:\r\n[A-Za-z0-9_-]++: [!-~][ -~]*+(?<! ))++)"
)
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n" for status in HTTPStatus}


class Connection(Protocol):
    def hand_over(self, data: bytes) -> None:
        """Give aiohttp these bytes, which start a request."""

    def answered(self, head: str, body: bytes) -> None:
        """Send a response. `head` lacks the date and the empty line that ends it."""


class Head(NamedTuple):
    model: str
    length: int  # of the body
    headers: dict[str, str]  # by their names in lower case


class FastPath:
    def __init__(self, pod: Pod, access: Access, connection: Connection) -> None:
        self.raw = b""  # what has come of the next request
        self.ticket: Ticket | None = None  # of the request that is being answered
        self._endpoints = pod.endpoints
        self._admission = pod.admission
        self._access = access
        self._connection = connection
        self._request: Request | None = None
        self._accepted = ""
        self._pending: Pending | None = None
        self._encoding: asyncio.Task[tuple[bytes, dict[str, str]]] | None = None

    def feed(self, data: bytes) -> None:
        self.raw += data
        text, found, body = self.raw.partition(_HEAD_END)
        head = read_head(text) if found and len(text) <= _HEAD_BYTES else None
        if head is None or len(body) > head.length or head.length > _BODY_BYTES:
            self.leave()
        elif len(body) < head.length:
            if head.length > _WAITING_BYTES:
                self.leave()
        elif head.model not in self._endpoints or self._admission.draining:
            self.leave()
        else:
            self.raw = b""
            self._serve(self._endpoints[head.model], head, body)

    def leave(self) -> None:
        data, self.raw = self.raw, b""
        self._connection.hand_over(data)

    def abandon(self) -> None:
        """The connection has been lost."""
        if self._pending:
            self._pending.leave()
        if self._encoding:
            self._encoding.cancel()
        self._close("cancelled")

    def _serve(self, endpoint: Endpoint, head: Head, body: bytes) -> None:
        try:
            self.ticket = ticket = self._admission.admit(head.headers, endpoint.name)
            self._access.check_caller(head.headers)
            ticket.charge(head.length + limits.REQUEST_OVERHEAD_BYTES)
            self._request = request = rest.decode_request(
                body, head.headers.get(_HEADER_LENGTH), endpoint.signature
            )
            self._accepted = head.headers.get("accept-encoding", "")
            ticket.begin(request)
            self._pending = endpoint.submit(request, self._reply, ticket.span)
        except Exception as error:
            self._fail(error)

    def _reply(self, response: GroupResponse | ServingError, place: int) -> None:
        request = self._request
        assert request
        if isinstance(response, ServingError):
            self._fail(response)
            return
        try:
            body = None if response.is_long else rest.encode_in_group(response, place, request)
        except Exception as error:  # such as a NaN, which JSON cannot carry
            self._fail(error)
            return
        is_large = body is None or len(body.data) >= compression.LEAST_BYTES
        if body is None or (is_large and compression.is_accepted(self._accepted)):
            own = response.of_request(place, request.id)
            self._encoding = asyncio.create_task(infer.encoded(own, request, self._accepted))
            self._encoding.add_done_callback(self._encoded)
        else:
            self._close("ok")
            self._send(200, body.data, body.headers)

    def _encoded(self, task: asyncio.Task[tuple[bytes, dict[str, str]]]) -> None:
        if task.cancelled():
            return
        if error := task.exception():
            self._fail(error)
        else:
            self._close("ok")
            self._send(200, *task.result())

    def _fail(self, error: BaseException) -> None:
        told = as_serving_error(error)
        self._close(told.kind)
        self._send(*infer.failure(told))

    def _close(self, outcome: str) -> None:
        if self.ticket:
            self.ticket.close(outcome)
        self.ticket = self._request = self._pending = self._encoding = None

    def _send(self, status: int, data: bytes, headers: Mapping[str, str]) -> None:
        head = f"{_STATUS_LINES[status]}Content-Length: {len(data)}\r\n"
        for name, value in headers.items():  # all are ours: none holds a caller's text
            head += f"{name}: {value}\r\n"
        self._connection.answered(head, data)


@functools.lru_cache(512)
def read_head(text: bytes) -> Head | None:
    """From the bytes before the empty line. None unless they are a plain POST to an infer path."""
    match = _PLAIN_HEAD.fullmatch(text)
    if match is None:
        return None
    lines = match["headers"].decode().split("\r\n")[1:]
    headers = {}
    for line in lines:
        name, _, value = line.partition(": ")
        headers[name.lower()] = value
    length = headers.get("content-length", "")
    if (
        len(headers) < len(lines)  # aiohttp refuses some repeated headers, and of others it reads the first
        or len(headers) >= _MOST_HEADERS
        or "host" not in headers
        or not (length.isdigit() and len(length) < 10)
        or headers.get("connection", "keep-alive").lower() != "keep-alive"
        or not _NOT_PLAIN.isdisjoint(headers)
    ):
        return None
    return Head(match["model"].decode(), int(length), headers)
