"""Makes the one answer of a call from the results of its requests, which a batcher delivers separately."""

from collections.abc import Sequence

from ensemble_runtime.batching import rows
from ensemble_runtime.batching.batch import is_caused_by_rows
from ensemble_runtime.errors import ModelError, ServingError, as_serving_error
from ensemble_runtime.servable import Answer, Call
from ensemble_runtime.signature import TensorType
from ensemble_runtime.tensors import Tensors


class Collector:
    def __init__(self, types: Sequence[TensorType], call: Call, answer: Answer) -> None:
        self._types = types
        self._call = call
        self._answer = answer
        self._outputs: dict[int, Tensors] = {}  # by their first request
        self._missing = call.requests

    def deliver(self, requests: range, result: Tensors | ServingError) -> None:
        if self._answer.done():
            return
        self._missing -= len(requests)
        if not isinstance(result, ServingError):
            is_one = len(requests) == 1
            own = rows.of_request(result, 0) if is_one else rows.unstack(self._types, result)
            self._outputs[requests.start] = own
        elif self._call.requests > 1 and is_caused_by_rows(result):
            self._call.failures |= dict.fromkeys(requests, result)
        else:
            self._answer.set_exception(result)
            return
        if not self._missing:
            try:
                self._answer.set_result(rows.join(self._types, self._outputs) if self._outputs else {})
            except ModelError as error:
                self._answer.set_exception(as_serving_error(error))
