"""The head of an HTTP request, as the fast lane reads it. Callers repeat theirs, so each is parsed once."""

import functools
import re
from types import SimpleNamespace
from typing import NamedTuple

import httptools

from ensemble_runtime.protocol import rest

END = b"\r\n\r\n"
MOST_BYTES, _MOST_HEADERS = 8190, 128  # past aiohttp's limits, it is aiohttp that refuses
_NOT_PLAIN = frozenset(
    {"content-encoding", "expect", "proxy-connection", "sec-websocket-key1", "transfer-encoding", "upgrade"}
)
_TRAILING_SPACE = re.compile(rb"\r(?<=[ \t]\r)")
_INFER = re.compile(rb"/v2/models/([a-z0-9.-]+)/infer")


class Head(NamedTuple):
    model: str | None  # None unless it is a POST to an infer path
    length: int  # of the body
    headers: dict[str, str]  # by their names in lower case
    header_length: str | None
    accepted: str  # codings


@functools.lru_cache(512)
def read_head(text: bytes) -> Head | None:
    """From the bytes before `END`. None unless they begin one request whose end is plain to see."""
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
        parser.feed_data(text + END)
    except (httptools.HttpParserError, httptools.HttpParserUpgrade):
        return None
    headers = {name.decode().lower(): value.decode("latin-1") for name, value in fields.items()}
    if (
        (len(begun), len(whole), parser.get_http_version()) != (1, 1, "1.1")
        or headers.get("connection", "keep-alive").lower() != "keep-alive"
        or "host" not in headers
        # A header is repeated. aiohttp refuses some of those, and of the others it reads the first.
        or len(headers) != text.count(b"\r\n")
        or _TRAILING_SPACE.search(text + END)  # which some releases of aiohttp strip, and some keep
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
