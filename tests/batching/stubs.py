"""A model that is a plain function, takes virtual time, and remembers its passes."""

import asyncio

import numpy as np

from ensemble_runtime.batching.batcher import Batcher
from ensemble_runtime.batching.policy import Policy
from ensemble_runtime.errors import ModelError, ServingError
from ensemble_runtime.servable import Call
from ensemble_runtime.signature import Signature, TensorType

ROWS = Signature((TensorType("x", "FP32", ("batch",)),), (TensorType("y", "FP32", ("batch",)),))
RAGGED = Signature(
    (TensorType("x", "FP32", ("batch", "length"), pad_value=0),),
    (TensorType("y", "FP32", ("batch", "length")),),
)


def double(x):
    if (x < 0).any():
        raise ValueError(f"{x.min()} is negative")
    return {"y": x * 2}


class Stub:
    def __init__(self, function=double, signature=ROWS, max_rows=4, instances=1, seconds=1.0):
        self.function, self.signature, self.seconds = function, signature, seconds
        self.max_rows, self.max_in_flight = max_rows, instances
        self.seen, self.calls, self.cancelled = [], [], 0

    def infer(self, inputs, call):
        self.signature.check_inputs(inputs)
        self.seen.append(inputs)
        self.calls.append(call)
        return asyncio.create_task(self._run(inputs))

    async def _run(self, inputs):
        try:
            await asyncio.sleep(self.seconds)
            return self.function(**inputs)
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        except ServingError:
            raise
        except Exception as error:
            raise ModelError(str(error)) from None

    @property
    def batches(self):
        return [inputs["x"].tolist() for inputs in self.seen]


class Timed(Stub):
    """Says how long the model itself took for each row, as a runner or a link does."""

    def __init__(self, row_seconds, **keywords):
        super().__init__(**keywords)
        self.row_seconds = row_seconds

    def infer(self, inputs, call):
        call.seconds = self.row_seconds * len(inputs["x"])
        return super().infer(inputs, call)


def batcher(model, **policy):
    return Batcher("stub", model, Policy(**policy))


def ask(servable, x, seconds=1000, **call):
    inputs = x if isinstance(x, dict) else {"x": np.array(x, np.float32)}
    return servable.infer(inputs, Call(asyncio.get_running_loop().time() + seconds, **call))


async def results(*answers):
    """Each answer's `y` as a list, or its error."""
    settled = await asyncio.gather(*answers, return_exceptions=True)
    return [one if isinstance(one, BaseException) else one["y"].tolist() for one in settled]
