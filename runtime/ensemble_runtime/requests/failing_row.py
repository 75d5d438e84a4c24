"""Finds the row of a caller's list that a model failed on, since a model's error does not say.

The rows are run again in halves, as a batcher does to find the guilty request of a batch. That costs at most
one more run of each row, and only a request that has failed pays it.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any

from ensemble_runtime.batching import rows
from ensemble_runtime.batching.batch import is_caused_by_rows
from ensemble_runtime.errors import ServingError
from ensemble_runtime.protocol.messages import Request, Response
from ensemble_runtime.requests.endpoint import Endpoint


async def infer_rows(endpoint: Endpoint, request: Request, span: Any) -> Response:
    """As `endpoint.infer`, but a step's error names the first of the request's `places` that fails alone."""
    if not request.places:
        return await endpoint.infer(request, span)
    deadline = asyncio.get_running_loop().time() + endpoint.seconds_for(request)
    try:
        return await endpoint.infer(request, span)
    except ServingError as error:
        if not (error.is_of_step and is_caused_by_rows(error)):
            raise
        if len(request.places) == 1:
            raise _named(error, request, request.places[0]) from None
        found = None
        if again := endpoint.for_repeated_rows():
            with contextlib.suppress(TimeoutError, ServingError):  # the first error is still the answer
                async with asyncio.timeout_at(deadline):
                    found = await _search(again, request, request.places, span)
        if found is None:
            raise
        raise _named(found[1], request, found[0]) from None


async def _search(
    endpoint: Endpoint, request: Request, places: Sequence[int], span: Any
) -> tuple[int, ServingError] | None:
    """The row's place and its own error, or None if it was not one row's fault."""
    start, stop = 0, len(places)
    while start < stop:
        middle = (start + stop + 1) // 2
        try:
            await endpoint.infer(_slice(endpoint, request, start, middle), span)
        except ServingError as error:
            if not is_caused_by_rows(error):
                raise
            if middle - start == 1:
                return places[start], error.with_traceback(None)
            stop = middle
        else:
            start = middle
    return None


def _slice(endpoint: Endpoint, request: Request, start: int, stop: int) -> Request:
    """An input with one row for all, such as a reranker's query, stays whole."""
    inputs = request.inputs
    cut = [
        tensor
        for tensor in endpoint.signature.inputs
        if tensor.name in inputs
        and tensor.batch_axis is not None
        and inputs[tensor.name].shape[tensor.batch_axis] > 1
    ]
    own = rows.take(cut, {tensor.name: inputs[tensor.name] for tensor in cut}, start, stop)
    return Request(inputs | own, request.parameters, request.outputs)


def _named(error: ServingError, request: Request, place: int) -> ServingError:
    """Of several inputs, only the model can tell which is at fault."""
    if len(request.inputs) == 1:
        error = error.within(f"input {next(iter(request.inputs))!r}")
    return error.within(f"row {place}")
