"""gRPC server reflection, so that tools such as grpcurl need no .proto files. grpcio's servicer answers."""

from collections.abc import AsyncIterator, Iterable
from typing import Any

from google.protobuf.descriptor import FileDescriptor, ServiceDescriptor
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from grpc_reflection.v1alpha import reflection, reflection_pb2

from ensemble_runtime.errors import InvalidError
from ensemble_runtime.requests.keys import Keys
from ensemble_runtime.server.grpc.reader import Reader
from ensemble_runtime.server.grpc.status import Context, Headers

SERVICE = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]
# grpcio's package has only v1alpha. The messages of v1 are the same on the wire, so one servicer serves both.
NAMES = (SERVICE.full_name, "grpc.reflection.v1.ServerReflection")

_REQUEST_BYTES = 2**16


class Reflection:
    def __init__(self, keys: Keys, reader: Reader, services: Iterable[ServiceDescriptor]) -> None:
        self._keys = keys
        self._reader = reader
        # Not the global pool: a model may have put tritonclient's `inference.*` there, or its own messages.
        pool = DescriptorPool()
        names = []
        for service in services:
            _add_with_imports(pool, service.file)
            names.append(service.full_name)
        self._servicer = reflection.aio.ReflectionServicer(names, pool=_PoolWithMethods(pool))

    async def describe(self, context: Context, headers: Headers) -> None:
        async for response in self._servicer.ServerReflectionInfo(self._requests(context, headers), context):
            await context.write(response.SerializeToString())

    async def _requests(self, context: Context, headers: Headers) -> AsyncIterator[Any]:
        while (data := await self._reader.read_short(context, _REQUEST_BYTES)) is not None:
            self._keys.check(headers.get("authorization"))  # it may have been removed since the stream began
            try:
                yield reflection_pb2.ServerReflectionRequest.FromString(data)
            except DecodeError:
                raise InvalidError("the message is not a valid ServerReflectionRequest") from None


class _PoolWithMethods:
    """Protobuf's pool finds no file by the name of a method, as `grpcurl describe` asks it to."""

    def __init__(self, pool: DescriptorPool) -> None:
        self._pool: Any = pool

    def FindFileContainingSymbol(self, name: str) -> Any:
        try:
            return self._pool.FindMethodByName(name).containing_service.file
        except KeyError:
            return self._pool.FindFileContainingSymbol(name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)


def _add_with_imports(pool: DescriptorPool, file: FileDescriptor) -> None:
    for imported in file.dependencies:
        _add_with_imports(pool, imported)
    pool.AddSerializedFile(file.serialized_pb)
