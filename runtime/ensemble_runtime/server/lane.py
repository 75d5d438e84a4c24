"""The fast lane of an HTTP connection: small inference requests, with no task and no response object.

aiohttp spends more on a request than all the rest of the server does on a small model. So a connection
starts here, where llhttp parses it and a callback answers. The lane takes only what is plain: one small,
whole POST to an infer path at a time. For anything else aiohttp gets the same bytes, from their start.
"""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from http import HTTPStatus
from types import SimpleNamespace
from typing import Any, Protocol

import httptools
from aiohttp.helpers import rfc822_formatted_time

from ensemble_runtime import limits
from ensemble_runtime.errors import ServingError
from ensemble_runtime.protocol import rest
from ensemble_runtime.server import compression, http_infer
from ensemble_runtime.server.endpoint import Endpoint, Exchange
from ensemble_runtime.server.pod import Pod

_HEAD_BYTES, _HEADERS = 8190, 128  # past aiohttp's limits, it is aiohttp that refuses
_BODY_BYTES = limits.REQUEST_OVERHEAD_BYTES
_WAITING_BYTES = 16 * 1024  # of a request that is still arriving, which nothing is charged for yet
_NOT_PLAIN = frozenset({"content-encoding", "expect", "transfer-encoding", "upgrade"})
_HEADER_LENGTH = rest.HEADER_LENGTH.lower()
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n" for status in HTTPStatus}


class Connection(Protocol):
    def hand_over(self, data: bytes, whole: bool) -> None:
        """Give aiohttp these bytes. If they are one `whole` request, the lane may take the next."""

    def answered(self, parts: tuple[bytes, ...]) -> None: ...


class Lane:
    def __init__(self, pod: Pod, check: Callable[[Mapping[str, str]], None], connection: Connection) -> None:
        self._pod, self._check, self._connection = pod, check, connection
        self._names = {f"/v2/models/{name}/infer".encode(): name for name in pod.names}
        self.pending: asyncio.Future[Any] | None = None  # the answer, or the task that encodes it
        self.raw: list[bytes] = []  # what has come of the next request
        self._last: dict[bytes, bytes] = {}
        self._plain: dict[str, str] | None = None  # the last headers, if the lane can take them
        # The parser calls the containers' own methods, so that no Python runs for a header.
        self._url: list[bytes] = []
        self._headers: dict[bytes, bytes] = {}
        self._body: list[bytes] = []
        self._ends: list[bool] = []
        self._parser = httptools.HttpRequestParser(
            SimpleNamespace(
                on_message_begin=partial(self._ends.append, False),
                on_url=self._url.append,
                on_header=self._headers.__setitem__,
                on_body=self._body.append,
                on_message_complete=partial(self._ends.append, True),
            )
        )

    def feed(self, data: bytes) -> None:
        raw = self.raw
        raw.append(data)
        size = len(data) if len(raw) == 1 else sum(map(len, raw))
        if size > _HEAD_BYTES + _BODY_BYTES or len(raw) > _HEADERS:
            return self.leave()
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return self.leave()
        if self._ends != [False, True]:
            headers = _decoded(self._headers)
            waiting = max(size, int(headers.get("content-length", 0)))
            if len(self._ends) > 1 or waiting > _WAITING_BYTES or not _NOT_PLAIN.isdisjoint(headers):
                self.leave()
            return None
        self._headers.pop(b"Content-Length", None)
        if self._headers != self._last:  # a caller mostly sends the same ones each time
            self._last, self._plain = dict(self._headers), _plain(self._headers)
        body, name = b"".join(self._body), self._names.get(b"".join(self._url))
        for parsed in (self._url, self._headers, self._body, self._ends):
            parsed.clear()
        if (
            name is None
            or self._plain is None
            or self._pod.activity.draining
            or (self._parser.get_method(), self._parser.get_http_version()) != (b"POST", "1.1")
            or size - len(body) > _HEAD_BYTES
        ):
            return self.leave(whole=True)
        raw.clear()
        return self._serve(name, self._plain, body)

    def leave(self, whole: bool = False) -> None:
        data = b"".join(self.raw)
        self.raw.clear()
        self._connection.hand_over(data, whole)

    def _serve(self, name: str, headers: dict[str, str], body: bytes) -> None:
        pod, charged = self._pod, len(body) + limits.REQUEST_OVERHEAD_BYTES
        pod.activity.begin()
        try:
            self._check(headers)
            endpoint = pod.endpoint(name)
            try:
                pod.activity.check_room(charged)
                request = http_infer.decode(endpoint, body, headers.get(_HEADER_LENGTH))
            except ServingError as error:
                endpoint.refused(error)
                raise
            exchange = endpoint.begin(request, headers)
        except Exception as error:
            self._send(0, *http_infer.failure(error))
            return
        pod.activity.hold(charged)
        self.pending = exchange.answer
        accepted = headers.get("accept-encoding", "")
        exchange.answer.add_done_callback(partial(self._reply, endpoint, exchange, accepted, charged))

    def _reply(self, endpoint: Endpoint, exchange: Exchange, accepted: str, charged: int, _: object) -> None:
        endpoint.end(exchange)
        if exchange.answer.cancelled():
            return self._release(charged)
        try:
            response = endpoint.response(exchange, exchange.answer.result())
            if not http_infer.is_long(response):
                body = rest.encode_response(response, exchange.request)
                if not compression.is_wanted(body.data, accepted):
                    return self._send(charged, 200, body.data, http_infer.headers_of(body))
            self.pending = task = asyncio.create_task(http_infer.render(response, exchange.request, accepted))
            return task.add_done_callback(partial(self._rendered, charged))
        except Exception as error:
            return self._send(charged, *http_infer.failure(error))

    def _rendered(self, charged: int, task: asyncio.Task[tuple[bytes, Mapping[str, str]]]) -> None:
        if task.cancelled():
            self._release(charged)
        elif error := task.exception():
            self._send(charged, *http_infer.failure(error))
        else:
            self._send(charged, 200, *task.result())

    def _send(self, charged: int, status: int, data: bytes, headers: Mapping[str, str]) -> None:
        head = f"{_STATUS_LINES[status]}Date: {rfc822_formatted_time()}\r\nContent-Length: {len(data)}\r\n"
        for name, value in headers.items():  # all are ours: none holds a caller's text
            head += f"{name}: {value}\r\n"
        self._release(charged)
        self._connection.answered((f"{head}\r\n".encode(), data))

    def _release(self, charged: int) -> None:
        self.pending = None
        self._pod.activity.release(charged)
        self._pod.activity.end()


def _decoded(raw: dict[bytes, bytes]) -> dict[str, str]:
    return {name.decode().lower(): value.decode("latin-1").rstrip(" \t") for name, value in raw.items()}


def _plain(raw: dict[bytes, bytes]) -> dict[str, str] | None:
    headers = _decoded(raw)
    kept_alive = headers.get("connection", "keep-alive").lower() == "keep-alive"
    return headers if kept_alive and len(headers) < _HEADERS and _NOT_PLAIN.isdisjoint(headers) else None
