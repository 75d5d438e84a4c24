"""A model on another Open Inference Protocol server, as a servable that is called once a request."""

import asyncio
import logging
from dataclasses import replace
from typing import Any
from urllib.parse import quote

import aiohttp
import msgspec

from ensemble_runtime import limits
from ensemble_runtime.errors import (
    DeadlineError,
    InvalidError,
    LoadError,
    ModelError,
    OverloadedError,
    ServingError,
    UnavailableError,
)
from ensemble_runtime.observability import tracing
from ensemble_runtime.protocol import rest
from ensemble_runtime.protocol.messages import Request
from ensemble_runtime.protocol.metadata import TensorMetadata, tensor_from
from ensemble_runtime.servable import Answer, Call
from ensemble_runtime.signature import Signature, TensorType
from ensemble_runtime.spec.step import Remote
from ensemble_runtime.tensors import DTYPES, Tensors

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5
_ERRORS: dict[int, type[ServingError]] = {
    400: InvalidError, 413: InvalidError, 429: OverloadedError,
    404: UnavailableError, 502: UnavailableError, 503: UnavailableError, 504: DeadlineError,
}  # fmt: skip


class _Server(msgspec.Struct):
    extensions: list[str] | None = None


class _Metadata(msgspec.Struct):
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class RemoteModel:
    max_rows = 1
    max_in_flight = limits.BYTES_IN_FLIGHT // limits.REQUEST_OVERHEAD_BYTES  # every request that is admitted

    def __init__(
        self, session: aiohttp.ClientSession, remote: Remote, signature: Signature, binary: bool
    ) -> None:
        self.signature = signature
        self._session = session
        self._binary = binary
        self._url = f"{_model_url(remote)}/infer"
        self._name = f"remote model {remote.model!r}"

    def infer(self, inputs: Tensors, call: Call) -> Answer:
        return asyncio.create_task(self._infer(inputs, call))

    async def _infer(self, inputs: Tensors, call: Call) -> Tensors:
        body = rest.encode_request(Request(inputs, {}), self._binary)
        headers = {} if call.span is None else tracing.headers_of(call.span)
        if body.header_length is None:
            headers["Content-Type"] = "application/json"
        else:
            headers[rest.HEADER_LENGTH] = str(body.header_length)
        try:
            async with self._session.post(self._url, data=body.data, headers=headers) as reply:
                data = await reply.read()
        except (aiohttp.ClientError, OSError) as error:
            # The error's own text would show the caller the URL, and any credentials in it.
            raise UnavailableError(f"{self._name} cannot be reached ({type(error).__name__})") from None
        if reply.status != 200:
            text = data[:1000].decode(errors="replace")
            raise _ERRORS.get(reply.status, ModelError)(f"{self._name} answered {reply.status}: {text}")
        try:
            outputs = rest.decode_response(data, reply.headers.get(rest.HEADER_LENGTH)).outputs
            self.signature.check_outputs(outputs, {})
        except ServingError as error:
            raise ModelError(f"{self._name}: {error}") from None
        return outputs


async def reach(session: aiohttp.ClientSession, remote: Remote) -> RemoteModel:
    """Wait until the server describes the model."""
    logged_reason = ""
    while True:
        try:
            async with asyncio.timeout(10):
                server = await _get(session, f"{remote.url.rstrip('/')}/v2", _Server)
                metadata = await _get(session, _model_url(remote), _Metadata)
            break
        except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
            reason = (
                f"status {error.status}"
                if isinstance(error, aiohttp.ClientResponseError)
                else type(error).__name__
            )
            if reason != logged_reason:
                log.warning("waiting for the metadata of remote model %r: %s", remote.model, reason)
                logged_reason = reason
            await asyncio.sleep(_RETRY_SECONDS)
    if not metadata.outputs or any(t["datatype"] not in DTYPES for t in metadata.inputs + metadata.outputs):
        raise LoadError(f"remote model {remote.model!r} must list its inputs and outputs, in v2 datatypes")
    signature = Signature(tuple(map(_type_of, metadata.inputs)), tuple(map(_type_of, metadata.outputs)))
    binary = "binary_tensor_data" in (server.extensions or ())
    return RemoteModel(session, remote, signature, binary)


def _type_of(metadata: TensorMetadata) -> TensorType:
    tensor = tensor_from(metadata)
    if tensor.defaults_differ:  # only that server can give each of its models its own
        return replace(tensor, default=None, defaults_differ=False, optional=True)
    return tensor


async def _get(session: aiohttp.ClientSession, url: str, form: Any) -> Any:
    async with session.get(url, raise_for_status=True) as reply:
        return msgspec.json.decode(await reply.read(), type=form)


def _model_url(remote: Remote) -> str:
    return f"{remote.url.rstrip('/')}/v2/models/{quote(remote.model, safe='')}"
