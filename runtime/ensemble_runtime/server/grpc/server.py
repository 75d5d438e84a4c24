"""The gRPC port: who may call, which method answers, and how an error is told. Only a router imports this.

Every method is registered as taking a stream of bytes, which on the wire is the same as one message. So a
key is checked before anything is read, and a message is charged before it is parsed.
"""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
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
from ensemble_runtime.server.grpc.infer import Context, Headers, Inference, read, text_of
from ensemble_runtime.server.metadata import describe
from ensemble_runtime.server.metadata.statistics import statistics
from ensemble_runtime.server.pod import Pod

Method: TypeAlias = Callable[[Context, Headers], Awaitable[Any]]

_SERVICE = pool().FindServiceByName("inference.GRPCInferenceService")
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.INVALID_ARGUMENT,  # unlike an overload, it is not worth sending again
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_OPTIONS = {
    "grpc.max_receive_message_length": limits.BODY_BYTES,
    # A Service balances connections, not calls. Clients must come back now and then to find new replicas.
    "grpc.max_connection_age_ms": 300_000,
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
    config, inference = pod.config, Inference(pod)
    options = [*_OPTIONS.items(), ("grpc.so_reuseport", int(config.local))]
    health = grpc_health.Health(pod, [_SERVICE.full_name])
    await health.update()
    closing = asyncio.get_running_loop().create_future()
    handlers = [_inference_service(pod, inference), *_standard_services(pod, health, closing)]
    server = grpc.aio.server(handlers=handlers, options=options)
    assert config.grpc_port is not None
    try:
        server.add_insecure_port(address(config.host or "::", config.grpc_port))
    except RuntimeError:
        raise LoadError(f"cannot listen on port {config.grpc_port} for gRPC; is it in use?") from None
    await server.start()
    following = asyncio.create_task(health.follow_readiness())

    async def finish() -> None:
        closing.set_result(None)
        inference.end_streams()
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
            code, text = _CODES.get(failure.status, grpc.StatusCode.INTERNAL), text_of(failure)
            del failure  # or its traceback would keep the request alive until the next collection
        return await context.abort(code, text)

    return handle


def _inference_service(pod: Pod, inference: Inference) -> grpc.GenericRpcHandler:
    def described(name: str, answer: Callable[[Any], Any]) -> Any:
        async def method(context: Context, _: Headers) -> Any:
            asked = parse(f"{name}Request", await read(context, limits.BODY_STALL_SECONDS))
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

    methods = {
        # Admission checks the keys of these two, and counts its refusals.
        "ModelInfer": grpc.stream_unary_rpc_method_handler(_handler(pod, inference.unary, keyed=False)),
        "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(
            _handler(pod, inference.stream, keyed=False)
        ),
        "ServerLive": probe("ServerLive", lambda: {"live": True}),
        "ServerReady": probe("ServerReady", lambda: {"ready": pod.ready}),
        "ServerMetadata": described("ServerMetadata", lambda _: describe.server_metadata()),
        "RepositoryIndex": described("RepositoryIndex", lambda _: {"models": describe.index(pod)}),
        "ModelReady": described("ModelReady", model_ready),
        "ModelMetadata": described(
            "ModelMetadata", lambda m: describe.model_metadata(pod.endpoint(m.name, m.version))
        ),
        "ModelConfig": described(
            "ModelConfig", lambda m: {"config": describe.model_config(pod.endpoint(m.name, m.version))}
        ),
        "ModelStatistics": described("ModelStatistics", lambda m: statistics(pod, m.name, m.version)),
    }
    return grpc.method_handlers_generic_handler(_SERVICE.full_name, methods)


def _standard_services(
    pod: Pod, health: grpc_health.Health, closing: asyncio.Future[None]
) -> list[grpc.GenericRpcHandler]:
    """Health, which needs no key, and reflection, which does."""
    reflection = grpc_reflection.Reflection(
        pod.keys, [_SERVICE, grpc_health.SERVICE, grpc_reflection.SERVICE]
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
