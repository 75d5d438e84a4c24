"""Single calls to a server, for waiting until it is ready and for checking its answers."""

import http.client
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

import grpc

from benchmarks.harness import wire

_GRPC_STATUSES = {grpc.StatusCode.OK: 200, grpc.StatusCode.NOT_FOUND: 404, grpc.StatusCode.UNAVAILABLE: 503}


class Reply(NamedTuple):
    status: int  # HTTP's, or 0 where nothing answered
    headers: http.client.HTTPMessage
    body: bytes


def get(port: int, path: str) -> Reply:
    try:
        with closing(connection_to(port)) as connection:
            connection.request("GET", path)
            return read_reply(connection)
    except (OSError, http.client.HTTPException) as error:
        return _no_reply(error)


def post_together(port: int, path: str, messages: Sequence[wire.Message]) -> list[Reply]:
    """Send all before reading any reply, so that the server can batch them."""
    try:
        with ExitStack() as stack:
            connections = [stack.enter_context(closing(connection_to(port))) for _ in messages]
            for connection, (headers, body) in zip(connections, messages, strict=True):
                connection.request("POST", path, body, headers)
            return [read_reply(connection) for connection in connections]
    except (OSError, http.client.HTTPException) as error:
        return [_no_reply(error)] * len(messages)


def grpc_together(port: int, messages: Sequence[wire.Message]) -> list[Reply]:
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        method: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(wire.GRPC_METHOD)
        calls = [method.future(body, timeout=60) for _, body in messages]
        return [
            Reply(
                status=_GRPC_STATUSES.get(call.code(), 500),
                headers=http.client.HTTPMessage(),
                body=call.details().encode() if call.exception() else call.result(),
            )
            for call in calls
        ]


def connection_to(port: int) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.connect()
    return connection


def read_reply(connection: http.client.HTTPConnection) -> Reply:
    response = connection.getresponse()
    return Reply(response.status, response.headers, response.read())


def _no_reply(error: Exception) -> Reply:
    return Reply(0, http.client.HTTPMessage(), str(error).encode())
