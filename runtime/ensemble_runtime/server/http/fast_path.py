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
from types import SimpleNamespace
from typing import NamedTuple, Protocol

import httptools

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
_BODY_BYTES = limits.REQUEST_OVERHEAD_BYTES
_WAITING_BYTES = 16 * 1024  # of a body that is still arriving, which nothing is charged for yet
_NOT_PLAIN = frozenset(
    {"content-encoding", "expect", "proxy-connection", "sec-websocket-key1", "transfer-encoding", "upgrade"}
)
_TRAILING_SPACE = re.compile(rb"\r(?<=[ \t]\r)")
_INFER = re.compile(rb"/v2/models/([a-z0-9.-]+)/infer")
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n" for status in HTTPStatus}


class Connection(Protocol):
    def hand_over(self, data: bytes) -> None:
        """Give aiohttp these bytes, which start a request."""

    def answered(self, head: str, body: bytes) -> None:
        """Send a response. `head` lacks the date and the empty line that ends it."""


class Head(NamedTuple):
    model: str | None  # None unless it is a POST to an infer path
    length: int  # of the body
    headers: dict[str, str]  # by their names in lower case
    header_length: str | None
    accepted: str  # codings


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
            self._access.check_caller(head.headers)
            self.ticket = ticket = self._admission.admit(head.headers, endpoint.name)
            ticket.charge(head.length + limits.REQUEST_OVERHEAD_BYTES)
            self._request = request = rest.decode_request(body, head.header_length, endpoint.signature)
            self._accepted = head.accepted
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
    """From the bytes before the empty line. None unless they begin one request whose end is plain to see."""
    begun, url, whole = list[None](), list[bytes](), list[None]()
    fields: dict[bytes, bytes] = {}
    # The parser calls the containers' own methods, so that no Python runs for a header.
    parser = httptools.HttpRequestParser(
        SimpleNamespace(
            on_message_begin=functools.partial(begun.append, None),
            on_url=url.append,
            on_header=fields.__setitem__,
            on_headers_complete=functools.partial(whole.append, None),
            on_body=whole.append,
        )
    )
    try:
        parser.feed_data(text + _HEAD_END)
    except (httptools.HttpParserError, httptools.HttpParserUpgrade):
        return None
    headers = {name.decode().lower(): value.decode("latin-1") for name, value in fields.items()}
    if (
        (len(begun), len(whole), parser.get_http_version()) != (1, 1, "1.1")
        or headers.get("connection", "keep-alive").lower() != "keep-alive"
        or "host" not in headers
        # A header is repeated. aiohttp refuses some of those, and of the others it reads the first.
        or len(headers) != text.count(b"\r\n")
        or _TRAILING_SPACE.search(text + _HEAD_END)  # which some releases of aiohttp strip, and some keep
        or len(headers) >= _MOST_HEADERS
        or not _NOT_PLAIN.isdisjoint(headers)
    ):
        return None
    path = _INFER.fullmatch(b"".join(url)) if parser.get_method() == b"POST" else None
    return Head(
        path[1].decode() if path else None,
        int(headers.get("content-length", "").lstrip("0") or 0),  # zeros count against int's limit of digits
        headers,
        headers.get(rest.HEADER_LENGTH.lower()),
        headers.get("accept-encoding", ""),
    )
