"""gRPC's standard health service, answered by grpcio's own servicer from the pod's readiness."""

from collections.abc import Iterable
from typing import Any

from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2

from ensemble_runtime import limits
from ensemble_runtime.errors import InvalidError, NotFoundError
from ensemble_runtime.server.grpc.infer import Context, Headers, read
from ensemble_runtime.server.pod import Pod

SERVICE = health_pb2.DESCRIPTOR.services_by_name["Health"]

_REQUEST_BYTES = 1024  # a watch keeps its request, and its caller needs no key


class Health:
    def __init__(self, pod: Pod, services: Iterable[str]) -> None:
        self._pod = pod
        self._services = ["", *services]  # the empty name stands for the whole server
        self._servicer = health.aio.HealthServicer()

    async def update(self) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in self._services:
            await self._servicer.set(service, statuses.SERVING if self._pod.ready else statuses.NOT_SERVING)

    async def follow_readiness(self) -> None:
        for change in (self._pod.started, self._pod.stopping):
            await change.wait()
            await self.update()

    async def check(self, context: Context, _: Headers) -> Any:
        request = await _read_request(context)
        if request.service not in self._services:
            raise NotFoundError(f"unknown service {request.service!r:.80}; use one of {self._services}")
        return await self._servicer.Check(request, context)

    async def watch(self, context: Context, _: Headers) -> None:
        await self._servicer.Watch(await _read_request(context), context)


async def _read_request(context: Context) -> Any:
    data = await read(context, limits.BODY_STALL_SECONDS)
    if len(data) > _REQUEST_BYTES:
        raise InvalidError(f"a HealthCheckRequest may have at most {_REQUEST_BYTES} bytes")
    try:
        return health_pb2.HealthCheckRequest.FromString(data)
    except DecodeError:
        raise InvalidError("the message is not a valid HealthCheckRequest") from None
