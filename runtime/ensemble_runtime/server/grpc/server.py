"""The gRPC port: who may call, and which method answers. Only a router imports this.

Every method is registered as taking a stream of bytes, which on the wire is the same as one message. So a
key is checked before anything is read, and a message is charged before it is parsed.
"""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias

import grpc

from ensemble_runtime import limits
from ensemble_runtime.errors import LoadError, UnavailableError, as_serving_error
from ensemble_runtime.link.upgrade import address
from ensemble_runtime.observability import tracing
from ensemble_runtime.protocol.descriptors import pool
from ensemble_runtime.protocol.schema import from_json, message, parse
from ensemble_runtime.server.grpc import health as grpc_health
from ensemble_runtime.server.grpc import reflection as grpc_reflection
from ensemble_runtime.server.grpc.infer import infer
from ensemble_runtime.server.grpc.reader import Reader
from ensemble_runtime.server.grpc.status import Context, Headers, code_of, text_of
from ensemble_runtime.server.grpc.stream import Stream
from ensemble_runtime.server.metadata import describe
from ensemble_runtime.server.metadata.statistics import statistics
from ensemble_runtime.server.pod import Pod

Method: TypeAlias = Callable[[Context, Headers], Awaitable[Any]]

_SERVICE = pool().FindServiceByName("inference.GRPCInferenceService")
_SHORT_BYTES = 2**16  # the most that a request for metadata may have
# Stopping a grpcio server cancels the calls that are on their way to it, and only a connection's age moves
# a client without loss. So in a cluster every connection must end while a stopping router still lingers.
# Coming back also lets clients find new replicas, since a Service balances connections and not calls.
_CONNECTION_SECONDS = 10
_LOCAL_CONNECTION_SECONDS = 300
_OPTIONS = {
    "grpc.max_receive_message_length": limits.BODY_BYTES,
    "grpc.per_message_decompression": 0,  # compression.py does it
    # What a caller may send before we read. Left to itself, grpcio starts here and goes up to 1 GiB.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 4 * limits.MIB,
    "grpc.http2.max_frame_size": 4 * limits.MIB,
    # gRPC's default hangs up on a client that sends keep-alive pings.
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 1000,
    # Its default also starts to cancel calls at random once a burst is a thousand long.
    "grpc.server.max_pending_requests": 16_384,
    "grpc.server.max_pending_requests_hard_limit": 16_384,
    "grpc.enable_channelz": 0,
}


@contextlib.asynccontextmanager
async def listening(pod: Pod) -> AsyncIterator[Callable[[], Awaitable[None]]]:
    """Gives a function that closes the port and lets the calls in flight finish. Leaving cuts them off."""
    config = pod.config
    assert config.grpc_port is not None
    age = _LOCAL_CONNECTION_SECONDS if config.local else _CONNECTION_SECONDS
    options = {**_OPTIONS, "grpc.max_connection_age_ms": age * 1000, "grpc.so_reuseport": int(config.local)}
    server = grpc.aio.server(options=list(options.items()))
    try:
        port = server.add_insecure_port(address(config.host or "::", config.grpc_port))
    except RuntimeError:
        raise LoadError(f"cannot listen on port {config.grpc_port} for gRPC; is it in use?") from None
    reader = Reader(pod.admission, port)
    health = grpc_health.Health(pod, reader, [_SERVICE.full_name])
    await health.update()
    closing = asyncio.get_running_loop().create_future()
    server.add_generic_rpc_handlers(
        [_inference_service(pod, reader, closing), *_standard_services(pod, reader, health, closing)]
    )
    await server.start()
    following = asyncio.create_task(health.follow_readiness())

    async def finish() -> None:
        closing.set_result(None)
        await server.stop(pod.timeout + 1)

    try:
        yield finish
    finally:
        following.cancel()
        await server.stop(None)


def _handler(pod: Pod, method: Method, keyed: bool = True) -> Any:
    """Check the key, run the method, and turn an error into a status."""

    async def handle(_: object, context: Context) -> Any:
        wanted = pod.keys.required or tracing.enabled
        headers: Headers = dict(context.invocation_metadata() or ()) if wanted else {}
        try:
            if keyed:
                pod.keys.check(headers.get("authorization"))
            return await method(context, headers)
        except Exception as error:
            failure = as_serving_error(error)
            code = code_of(failure)
            text = text_of(failure)
            del failure  # or its traceback would keep the request alive until the next collection
        if not context.done():  # the reader may have ended the call
            await context.abort(code, text)
        return None

    return handle


def _inference_service(pod: Pod, reader: Reader, closing: asyncio.Future[None]) -> grpc.GenericRpcHandler:
    async def stream(context: Context, headers: Headers) -> None:
        await Stream(pod, reader, context, headers).serve(closing)

    def described(name: str, answer: Callable[[Any], Any]) -> Any:
        async def method(context: Context, _: Headers) -> Any:
            asked = parse(f"{name}Request", await reader.read_only(context, _SHORT_BYTES))
            found = answer(asked)
            found = await found if inspect.isawaitable(found) else found
            return from_json(f"{name}Response", found)

        return grpc.stream_unary_rpc_method_handler(_handler(pod, method))

    def probe(name: str, answer: Callable[[], dict[str, Any]]) -> Any:
        async def method(context: Context, _: Headers) -> Any:  # it needs no key, so it reads nothing
            return message(f"{name}Response")(**answer()).SerializeToString()

        return grpc.stream_unary_rpc_method_handler(_handler(pod, method, keyed=False))

    def model_ready(asked: Any) -> dict[str, bool]:
        with contextlib.suppress(UnavailableError):
            return {"ready": bool(pod.endpoint(asked.name, asked.version))}
        return {"ready": False}

    unary = partial(infer, pod, reader)
    methods = {
        # Admission checks the keys of these two, and counts its refusals.
        "ModelInfer": grpc.stream_unary_rpc_method_handler(_handler(pod, unary, keyed=False)),
        "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(_handler(pod, stream, keyed=False)),
        "ServerLive": probe("ServerLive", lambda: {"live": True}),
        "ServerReady": probe("ServerReady", lambda: {"ready": pod.ready}),
        "ServerMetadata": described("ServerMetadata", lambda _: describe.server_metadata()),
        "RepositoryIndex": described("RepositoryIndex", lambda _: {"models": describe.index(pod)}),
        "ModelReady": described("ModelReady", model_ready),
        "ModelMetadata": described(
            "ModelMetadata", lambda m: describe.model_metadata(pod.endpoint(m.name, m.version), pod)
        ),
        "ModelConfig": described(
            "ModelConfig", lambda m: {"config": describe.model_config(pod.endpoint(m.name, m.version))}
        ),
        "ModelStatistics": described("ModelStatistics", lambda m: statistics(pod, m.name, m.version)),
    }
    return grpc.method_handlers_generic_handler(_SERVICE.full_name, methods)


def _standard_services(
    pod: Pod, reader: Reader, health: grpc_health.Health, closing: asyncio.Future[None]
) -> list[grpc.GenericRpcHandler]:
    """Health, which needs no key, and reflection, which does."""
    reflection = grpc_reflection.Reflection(
        pod.keys, reader, [_SERVICE, grpc_health.SERVICE, grpc_reflection.SERVICE]
    )
    health_methods: dict[str, Any] = {
        "Check": grpc.stream_unary_rpc_method_handler(
            _handler(pod, health.check, keyed=False), response_serializer=_serialize
        ),
        "Watch": grpc.stream_stream_rpc_method_handler(
            _handler(pod, _until(closing, health.watch), keyed=False), response_serializer=_serialize
        ),
    }
    reflection_methods: dict[str, Any] = {
        "ServerReflectionInfo": grpc.stream_stream_rpc_method_handler(
            _handler(pod, _until(closing, reflection.describe))
        )
    }
    return [
        grpc.method_handlers_generic_handler(grpc_health.SERVICE.full_name, health_methods),
        *(grpc.method_handlers_generic_handler(name, reflection_methods) for name in grpc_reflection.NAMES),
    ]


def _until(closing: asyncio.Future[None], method: Method) -> Method:
    """End a stream when the port closes. Its caller might never end it, and the server would wait."""

    async def stream(context: Context, headers: Headers) -> None:
        running = asyncio.ensure_future(method(context, headers))
        try:
            await asyncio.wait([running, closing], return_when=asyncio.FIRST_COMPLETED)
            if not running.done():
                raise UnavailableError("this replica is stopping")
            with contextlib.suppress(grpc.aio.BaseError):  # the caller left during a write
                running.result()
        finally:
            running.cancel()

    return stream


def _serialize(response: Any) -> bytes:
    return bytes(response.SerializeToString())
