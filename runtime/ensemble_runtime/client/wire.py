"""The HTTP requests that both clients send, and what they make of the replies.

They go straight to httpx's transports, one connection to each. An `httpx.Client` would spend longer on its
cookie jar, and on scanning its pool for every request, than the server does on the answer.
"""

import contextlib
import os
import ssl
import urllib.request
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any, TypedDict
from urllib.parse import quote

import httpx
import numpy as np
import orjson

from ensemble_runtime.client import KEY_VARIABLE
from ensemble_runtime.client.values import Inputs, Metadata, needs_metadata, tensors_of
from ensemble_runtime.errors import (
    BY_STATUS,
    DeadlineError,
    InvalidError,
    ModelError,
    ServingError,
    UnavailableError,
)
from ensemble_runtime.protocol import rest, streams
from ensemble_runtime.protocol.messages import Parameters, Request, Response
from ensemble_runtime.tensors import Array

_CONNECT_SECONDS = 10.0
_CHUNK_BYTES = 2**20


class Options(TypedDict, total=False):
    outputs: Sequence[str]  # only these are computed and sent
    parameters: Parameters
    id: str
    headers: Mapping[str, str]


class Outputs(dict[str, Array]):
    """The output arrays by name, with the rest of the response as attributes."""

    def __init__(self, response: Response) -> None:
        # A view of the reply would be read-only and might not be aligned.
        super().__init__(
            {name: np.require(a, requirements=["A", "W"]) for name, a in response.outputs.items()}
        )
        self.parameters, self.id = response.parameters, response.id

    @property
    def row_offset(self) -> int | None:
        """Where a streamed slice belongs; None for whole outputs."""
        offset = self.parameters.get("row_offset")
        return None if offset is None else int(offset)


class Wire:
    def __init__(
        self, url: str, key: str | None, timeout: float | None, verify: ssl.SSLContext | None
    ) -> None:
        try:
            base = httpx.URL(url if "://" in url else f"http://{url}")
        except httpx.InvalidURL:
            base = httpx.URL()
        if base.scheme not in ("http", "https") or not base.host or base.userinfo or base.query:
            raise InvalidError("the server's address must look like http://localhost:8000")
        self.address, self._urls = str(base).rstrip("/"), dict[str, httpx.URL]()
        self.known: dict[str, Metadata] = {}  # by model
        self._headers = {"Host": base.netloc.decode()}
        if key := (os.environ.get(KEY_VARIABLE, "") if key is None else key).strip():
            if not (key.isascii() and key.isprintable()):
                raise InvalidError("the key must be one line of ASCII text")
            self._headers["Authorization"] = f"Bearer {key}"
        connect = min(timeout or _CONNECT_SECONDS, _CONNECT_SECONDS)
        self._extensions = {"timeout": httpx.Timeout(timeout, connect=connect).as_dict()}
        if verify is None:  # made once, and without reading the certificates where none will be needed
            secure = base.scheme == "https"
            verify = httpx.create_ssl_context() if secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        direct = base.host in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(base.host)
        proxy = None if direct else urllib.request.getproxies().get(base.scheme)
        self.transport_options: dict[str, Any] = {"verify": verify, "proxy": proxy}

    def index(self) -> httpx.Request:
        return self._request("POST", "/v2/repository/index", {"Content-Length": "0"})

    def metadata(self, model: str) -> httpx.Request:
        return self._request("GET", _path(model), {})

    def infer_as_known(
        self, model: str, action: str, inputs: Inputs, options: Options
    ) -> httpx.Request | None:
        """None if the model's metadata must be fetched first."""
        if not needs_metadata(inputs):
            return self.infer(model, action, inputs, None, options)
        if known := self.known.get(model):
            with contextlib.suppress(InvalidError):  # a rollout may have changed the inputs
                return self.infer(model, action, inputs, known, options)
        return None

    def infer(
        self, model: str, action: str, inputs: Inputs, known: Metadata | None, options: Options
    ) -> httpx.Request:
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {unknown.pop()!r}")
        outputs: dict[str, Parameters] = {name: {} for name in options.get("outputs") or ()}
        tensors = tensors_of(inputs, known)
        body = rest.encode_request(
            Request(tensors, options.get("parameters") or {}, outputs or None, options.get("id"))
        )
        headers = {"Content-Length": str(len(body.data)), **options.get("headers", {})}
        if action == "infer_stream":
            headers["Accept"] = streams.FRAMES
        if body.header_length is not None:
            headers[rest.HEADER_LENGTH] = str(body.header_length)
        return self._request("POST", f"{_path(model)}/{action}", headers, body.data)

    def check(self, reply: httpx.Response) -> httpx.Response:
        if reply.status_code == 200:
            return reply
        self.known.clear()  # a new revision may have another signature
        try:
            message = str(reply.json()["error"])
        except (ValueError, LookupError, TypeError):
            message = (
                f"{self.address} answered {reply.status_code} {reply.reason_phrase}: {reply.text!r:.200}"
            )
        raise _error(reply.status_code, message)

    @contextlib.contextmanager
    def typed_errors(self) -> Iterator[None]:
        try:
            yield
        except (httpx.ReadTimeout, httpx.WriteTimeout):
            raise DeadlineError(f"{self.address} did not answer within the client's timeout") from None
        except httpx.RequestError as error:
            cause = str(error) or type(error).__name__
            raise UnavailableError(f"no answer from {self.address}: {cause}") from error

    def _request(self, method: str, path: str, headers: dict[str, str], body: bytes = b"") -> httpx.Request:
        if path not in self._urls:
            self._urls[path] = httpx.URL(self.address + path)
        return httpx.Request(
            method,
            self._urls[path],
            headers=self._headers | headers,
            stream=_Body(body),
            extensions=self._extensions,
        )


def outputs_of(reply: httpx.Response) -> Outputs:
    return Outputs(rest.decode_response(reply.content, reply.headers.get(rest.HEADER_LENGTH)))


def json_of(reply: httpx.Response) -> Any:
    try:
        return orjson.loads(reply.content)
    except orjson.JSONDecodeError:
        raise InvalidError(f"this is not an inference server: it answered {reply.text!r:.200}") from None


def slices_of(frames: streams.Frames, chunk: bytes) -> Iterator[Outputs]:
    # The last response is empty where every output was streamed.
    return (Outputs(response) for response in frames.feed(chunk) if response.outputs)


class _Body(httpx.SyncByteStream, httpx.AsyncByteStream):
    """In pieces, because httpcore copies all that is left of a piece after each partial write."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __iter__(self) -> Iterator[bytes]:
        return (self._data[at : at + _CHUNK_BYTES] for at in range(0, len(self._data), _CHUNK_BYTES))

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self:
            yield chunk


def _path(model: str) -> str:
    return f"/v2/models/{quote(model, safe='')}"


def _error(status: int, message: str) -> ServingError:
    other = InvalidError if status < 500 else UnavailableError if status == 502 else ModelError
    return BY_STATUS.get(status, other)(message)
