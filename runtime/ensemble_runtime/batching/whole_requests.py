"""The queue of a model that takes a list of whole requests in each pass, as Triton's `execute` does.

Such requests are never merged or sliced, and their answers may differ in shape. So each is queued as one
Python object in an array, with a place for each of its rows, and `Batcher` does the rest as for any rows.
"""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from ensemble_runtime.batching import rows
from ensemble_runtime.batching.batch import Deliver, Entry
from ensemble_runtime.batching.batcher import Batcher
from ensemble_runtime.batching.policy import Policy
from ensemble_runtime.errors import ServingError
from ensemble_runtime.servable import Answer, Call, Servable
from ensemble_runtime.signature import BATCH, Signature, TensorType
from ensemble_runtime.tensors import Tensors

Response: TypeAlias = Tensors | ServingError

# What the model's runner takes and gives. A request or a response is in the first of its places.
PACKED = Signature(
    inputs=(TensorType("requests", "BYTES", (BATCH,)), TensorType("key", "BYTES", ())),
    outputs=(TensorType("responses", "BYTES", (BATCH,)),),
)
_EMPTY = b""


class WholeRequests(NamedTuple):
    """What such a model says about its requests."""

    signature: Signature  # of one request; it has no `batch`
    # How many rows a request counts for, and a key that is equal for those that may share a pass.
    measure: Callable[[Tensors], tuple[int, bytes]]


def run_packed(execute: Callable[[list[Tensors]], Sequence[Response]], packed: Tensors) -> Tensors:
    """A forward pass with the signature `PACKED`."""
    requests = packed["requests"]
    places = [place for place, request in enumerate(requests) if request is not _EMPTY]
    responses = np.full(len(requests), None)
    if places:  # there may be none in half of a pass that ran out of memory
        responses[places] = execute(requests[places].tolist())
    return {"responses": responses}


class WholeRequestBatcher(Batcher):
    def __init__(self, name: str, inner: Servable, policy: Policy, model: WholeRequests) -> None:
        super().__init__(name, inner, policy._replace(slices=False))
        self.signature = model.signature
        self._measure = model.measure

    def submit(self, inputs: Tensors, count: int, call: Call, deliver: Deliver) -> Entry:
        packed = self._packed([rows.of_request(inputs, index) for index in range(count)])
        return super().submit(packed, count, call, partial(_deliver_each, deliver))

    def infer(self, inputs: Tensors, call: Call) -> Answer:
        packed = super().infer(rows.of_request(self._packed([inputs]), 0), call)
        answer: Answer = asyncio.get_running_loop().create_future()
        packed.add_done_callback(partial(_resolve, answer))
        answer.add_done_callback(lambda _: packed.cancel())
        return answer

    def _packed(self, requests: list[Tensors]) -> Tensors:
        """Stack requests that have equal shapes."""
        self.signature.check_inputs(requests[0])
        rows_each, key = self._measure(requests[0])
        places = np.empty((len(requests), max(rows_each, 1)), object)
        places.fill(_EMPTY)
        places[:, 0] = requests
        return {"requests": places, "key": np.array([key] * len(requests), object)}


def _deliver_each(deliver: Deliver, requests: range, result: Response) -> None:
    if isinstance(result, ServingError):
        deliver(requests, result)
        return
    for index, response in zip(requests, result["responses"][:, 0], strict=True):
        stacked = response if isinstance(response, ServingError) else rows.stack((), response, 1)
        deliver(range(index, index + 1), stacked)


def _resolve(answer: Answer, packed: Answer) -> None:
    if packed.cancelled():
        return
    response = packed.exception() or packed.result()["responses"][0]
    if answer.cancelled():
        return
    if isinstance(response, dict):
        answer.set_result(response)
    else:
        answer.set_exception(response)
