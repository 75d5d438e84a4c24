"""A request that needs several calls, or none, such as a list of records that differ in shape."""

import asyncio
from typing import Any, Protocol, runtime_checkable

from ensemble_runtime.errors import OverloadedError, UnavailableError
from ensemble_runtime.protocol.messages import Request, Response
from ensemble_runtime.requests.endpoint import Endpoint
from ensemble_runtime.requests.failing_row import infer_rows

_CALLS_A_TURN = 32  # of the event loop, so that other callers are served in between


@runtime_checkable
class Divided(Protocol):
    """An endpoint in front of two revisions, which must see the whole request to keep its parts together."""

    async def infer_parts(self, request: Request, span: Any) -> Response: ...


async def infer_parts(endpoint: Endpoint, request: Request, span: Any = None) -> Response:
    """As `endpoint.infer`, for any request. The first part to fail ends the others."""
    if request.parts is None:
        return await infer_rows(endpoint, request, span)
    if isinstance(endpoint, Divided):
        return await endpoint.infer_parts(request, span)
    calls: list[asyncio.Task[Response]] = []
    try:
        async with asyncio.TaskGroup() as group:
            for part in request.parts:
                calls.append(group.create_task(infer_rows(endpoint, part, span)))
                if len(calls) % _CALLS_A_TURN == 0:
                    await asyncio.sleep(0)
    except ExceptionGroup as failed:
        error = failed.exceptions[0]
        # 429 promises that nothing was computed.
        if isinstance(error, OverloadedError) and len(failed.exceptions) < len(calls):
            raise UnavailableError(f"{error}. Part of the request may have been computed") from None
        raise error from None
    return Response(endpoint.name, {}, {}, request.id, [call.result() for call in calls])
