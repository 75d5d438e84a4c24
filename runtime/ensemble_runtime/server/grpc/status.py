"""How an error is told to a gRPC caller."""

from typing import Any, TypeAlias

import grpc

from ensemble_runtime.errors import ServingError
from ensemble_runtime.server.grpc.compression import MessageTooLargeError

Context: TypeAlias = "grpc.aio.ServicerContext[Any, bytes]"
Headers: TypeAlias = dict[str, Any]

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.INVALID_ARGUMENT,  # unlike an overload, it is not worth sending again
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_ERROR_BYTES = 2000  # it travels in a header, and clients drop a call whose headers pass 8 KiB


def code_of(error: ServingError) -> grpc.StatusCode:
    if isinstance(error, MessageTooLargeError):
        return grpc.StatusCode.RESOURCE_EXHAUSTED  # as grpcio answers one that is not compressed
    return _CODES.get(error.status, grpc.StatusCode.INTERNAL)


def text_of(error: ServingError) -> str:
    return str(error).encode(errors="replace")[:_ERROR_BYTES].decode(errors="ignore")
