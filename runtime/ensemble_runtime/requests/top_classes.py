"""`classification` as the last part of a call, so that its deadline and its cancellation cover it too."""

import asyncio
from collections.abc import Sequence

from ensemble_runtime.errors import as_serving_error
from ensemble_runtime.protocol.classification import check_classifiable, classified
from ensemble_runtime.servable import Answer, Call, Emit
from ensemble_runtime.signature import TensorType
from ensemble_runtime.tensors import Tensors


class TopClasses:
    """How many classes one request wants of each output."""

    def __init__(self, counts: Sequence[tuple[TensorType, int]]) -> None:
        for tensor, _ in counts:
            check_classifiable(tensor)
        self._counts = counts

    def before(self, emit: Emit) -> Emit:
        async def emit_classified(offset: int, tensors: Tensors) -> None:
            await emit(offset, await self._of(tensors))

        return emit_classified

    def after(self, scores: Answer, call: Call) -> Answer:
        # Not the task itself, on which a deadline could not set its error.
        answer: Answer = scores.get_loop().create_future()

        async def classify() -> None:
            try:
                outputs = await scores
                call.steps = ["classification"]
                outputs = await self._of(outputs)
                if not answer.done():
                    answer.set_result(outputs)
            except Exception as error:
                if not answer.done():
                    answer.set_exception(as_serving_error(error))

        def abandon(_: Answer) -> None:
            task.cancel()
            scores.cancel()

        task = asyncio.create_task(classify())
        answer.add_done_callback(abandon)
        return answer

    async def _of(self, outputs: Tensors) -> Tensors:
        return outputs | {
            tensor.name: await classified(tensor, outputs[tensor.name], count)
            for tensor, count in self._counts
            if tensor.name in outputs
        }
