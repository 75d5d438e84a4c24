"""One forward pass: the model's own copies of its inputs, checked outputs, and errors fit for a caller."""

import asyncio
import inspect
import logging
import math
import time
import traceback
from collections.abc import Sequence

from ensemble_runtime.batching.rows import join, merge, take
from ensemble_runtime.errors import InvalidError, ModelError, ServingError
from ensemble_runtime.models.calling import SignatureError, arrays
from ensemble_runtime.models.interface import Loaded
from ensemble_runtime.models.running import watchdog
from ensemble_runtime.models.signatures.scores import activated
from ensemble_runtime.observability import metrics
from ensemble_runtime.signature import BATCH, Sizes, TensorType
from ensemble_runtime.tensors import Tensors

log = logging.getLogger(__name__)

_LOG_EVERY_SECONDS = 10
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "failed to allocate memory")


def size_of(inputs: Tensors) -> int:
    """In bytes: the measure of how much time and memory a pass will take."""
    size = 0
    for array in inputs.values():
        size += sum(map(len, array.flat)) + array.nbytes if array.dtype.hasobject else array.nbytes
    return size


def repeated(types: Sequence[TensorType], tensors: Tensors, rows: int, wanted: int) -> Tensors:
    """So many rows, made by going through the given ones again and again."""
    return take(types, merge(types, [tensors] * -(-wanted // rows), {}), 0, wanted)


def describe(error: BaseException) -> str:
    text = str(error)
    if len(text) > 2000:  # TorchScript gives the cause last, after its own traceback
        text = f"{text[:1000]} ... {text[-1000:]}"
    return f"{type(error).__name__}: {text}".removesuffix(": ")


class CheckedForward:
    """Runs passes on the calling thread. Until `count` is called they are checks, which no metric shows."""

    def __init__(self, name: str, loaded: Loaded) -> None:
        self.name = name
        self.loaded = loaded
        self.is_async = inspect.iscoroutinefunction(loaded.forward)
        self.signature = loaded.signature
        self._fits = math.inf  # the size of inputs above which memory has been seen to run out
        self._counted = False
        self._quiet_until = 0.0
        self._named = [
            (dim, tensor.name, axis)
            for tensor in self.signature.inputs
            for axis, dim in enumerate(tensor.shape)
            if isinstance(dim, str)
        ]

    def count(self, instances: int) -> None:
        self._counted = True
        self._instances = instances
        self._rows = metrics.BATCH_ROWS.labels(self.name)
        self._seconds = metrics.PASS_SECONDS.labels(self.name)
        self._busy = metrics.BUSY_SECONDS.labels(self.name)

    def run(self, inputs: Tensors, size: int) -> Tensors:
        sizes = self._sizes(inputs)
        rows = sizes.get(BATCH, 1)
        least = self.loaded.min_rows
        if size <= self._fits or rows <= least:
            started = time.perf_counter()
            try:
                if rows < least and BATCH in sizes:
                    return self._filled(inputs, sizes, least)
                return self._checked(self.loaded.forward(self._own(inputs)), sizes)
            except BaseException as error:  # a model's sys.exit() must not end its thread
                if rows <= least or not _is_out_of_memory(error):
                    raise self._failure(error) from None
            finally:
                self._record(rows, started)
        # Outside the handler, whose traceback holds the memory of the failed pass.
        return self._halves(inputs, rows)

    async def run_async(self, inputs: Tensors) -> Tensors:
        sizes = self._sizes(inputs)
        started = time.perf_counter()
        try:
            return self._checked(await self.loaded.forward(self._own(inputs)), sizes)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise  # we cancelled it; otherwise something that the function awaited was cancelled
            raise self._failure(error) from None
        finally:
            self._record(sizes.get(BATCH, 1), started)

    def _sizes(self, inputs: Tensors) -> Sizes:
        return {dim: inputs[name].shape[axis] for dim, name, axis in self._named}

    def _own(self, inputs: Tensors) -> Tensors:
        return inputs if self.loaded.isolated else {name: array.copy() for name, array in inputs.items()}

    def _checked(self, result: object, sizes: Sizes) -> Tensors:
        try:
            as_is = self.loaded.isolated and isinstance(result, dict)
            outputs: Tensors = result if as_is else arrays(result, self.signature.outputs)  # type: ignore[assignment]
            self.signature.check_outputs(outputs, sizes)
            return activated(self.signature, outputs)
        except ModelError as error:
            raise SignatureError(str(error)) from None

    def _filled(self, inputs: Tensors, sizes: Sizes, least: int) -> Tensors:
        rows = sizes[BATCH]
        filled = repeated(self.signature.inputs, inputs, rows, least)
        outputs = self._checked(self.loaded.forward(self._own(filled)), {**sizes, BATCH: least})
        return take(self.signature.outputs, outputs, 0, rows)

    def _halves(self, inputs: Tensors, rows: int) -> Tensors:
        middle = (rows + 1) // 2
        halves = [take(self.signature.inputs, inputs, *span) for span in ((0, middle), (middle, rows))]
        answers = [self.run(half, size_of(half)) for half in halves]
        # Only now: a row that is too large by itself says nothing about how many rows fit.
        fits = max(map(size_of, halves))
        if fits < self._fits and size_of(inputs) <= self._fits:
            self._fits = fits
            log.warning(
                "%s ran out of memory on %d rows; passes of that size now run in halves. "
                "Lower batching.maxBatchSize to avoid this",
                self.name,
                rows,
            )
        try:
            return join(self.signature.outputs, dict(enumerate(answers)))
        except ModelError as error:
            raise self._failure(error) from None

    def _record(self, rows: int, started: float) -> None:
        if self._counted:
            seconds = time.perf_counter() - started
            self._rows.observe(rows)
            self._seconds.observe(seconds)
            self._busy.inc(seconds / self._instances)

    def _failure(self, error: BaseException) -> ServingError:
        place = f"model {self.name!r}"
        if isinstance(error, InvalidError):
            return error.within(place)
        if self._counted:
            watchdog.check_cuda(self.name)
            if time.monotonic() >= self._quiet_until:
                self._quiet_until = time.monotonic() + _LOG_EVERY_SECONDS
                # The message may quote a caller's data, so only that caller sees it.
                frames = "".join(traceback.format_tb(error.__traceback__)[1:]).rstrip()
                log.error("a pass of %s failed with %s at:\n%s", self.name, type(error).__name__, frames)
        if isinstance(error, ModelError):
            return (error if not self._counted else ModelError(error)).within(place)
        return ModelError(f"{place}: {describe(error)}")


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    # torch on the CPU, TorchScript and onnxruntime have no error type for it.
    return not isinstance(error, ServingError) and any(text in str(error).lower() for text in _OUT_OF_MEMORY)
