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
from ensemble_runtime.models.running.watchdog import PassStoppedError
from ensemble_runtime.models.signatures.scores import activated
from ensemble_runtime.observability import metrics
from ensemble_runtime.signature import BATCH, Sizes, TensorType
from ensemble_runtime.tensors import Tensors, size_of

log = logging.getLogger(__name__)

_LOG_EVERY_SECONDS = 10
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "failed to allocate memory")


def repeated(types: Sequence[TensorType], tensors: Tensors, rows: int, wanted: int) -> Tensors:
    """Repeat the given `rows` until there are `wanted` of them."""
    return take(types, merge(types, [tensors] * -(-wanted // rows), {}), 0, wanted)


def describe(error: BaseException) -> str:
    text = str(error)
    if len(text) > 2000:  # TorchScript gives the cause last, after its own traceback
        text = f"{text[:1000]} ... {text[-1000:]}"
    return f"{type(error).__name__}: {text}".removesuffix(": ")


class CheckedForward:
    """Runs passes on the calling thread. Those before `enable_metrics` are warm-ups, and are not recorded."""

    def __init__(self, name: str, loaded: Loaded) -> None:
        self.name = name
        self.loaded = loaded
        self.is_async = inspect.iscoroutinefunction(loaded.forward)
        self.signature = loaded.signature
        self._most_bytes = math.inf  # larger inputs have run out of memory, so they run in halves
        self._is_serving = False
        self._next_log_time = 0.0
        self._named_axes = [
            (dim, tensor.name, axis)
            for tensor in self.signature.inputs
            for axis, dim in enumerate(tensor.shape)
            if isinstance(dim, str)
        ]

    def enable_metrics(self, instances: int) -> None:
        self._is_serving = True
        self._instances = instances
        self._rows = metrics.BATCH_ROWS.labels(self.name)
        self._seconds = metrics.PASS_SECONDS.labels(self.name)
        self._busy = metrics.BUSY_SECONDS.labels(self.name)

    def run(self, inputs: Tensors) -> Tensors:
        sizes = self._sizes(inputs)
        rows = sizes.get(BATCH, 1)
        least = self.loaded.min_rows
        if rows <= least or size_of(inputs) <= self._most_bytes:
            started = time.perf_counter()
            try:
                if rows < least and BATCH in sizes:
                    return self._run_filled(inputs, sizes, least)
                return self._checked(self.loaded.forward(self._private_copy(inputs)), sizes)
            except BaseException as error:  # a model's sys.exit() must not end its thread
                if rows <= least or not _is_out_of_memory(error):
                    raise self._failure(error) from None
            finally:
                self._record(rows, started)
        # Retry outside the `except` block, whose traceback keeps the failed pass's memory alive.
        return self._run_in_halves(inputs, rows)

    async def run_async(self, inputs: Tensors) -> Tensors:
        sizes = self._sizes(inputs)
        started = time.perf_counter()
        try:
            return self._checked(await self.loaded.forward(self._private_copy(inputs)), sizes)
        except GeneratorExit:  # the loop has closed
            raise
        except BaseException as error:  # such as a panic in a library that is written in Rust
            if (task := asyncio.current_task()) and task.cancelling():
                raise  # the caller cancelled; any other CancelledError is the model's own failure
            raise self._failure(error) from None
        finally:
            self._record(sizes.get(BATCH, 1), started)

    def _sizes(self, inputs: Tensors) -> Sizes:
        return {dim: inputs[name].shape[axis] for dim, name, axis in self._named_axes}

    def _private_copy(self, inputs: Tensors) -> Tensors:
        return inputs if self.loaded.isolated else {name: array.copy() for name, array in inputs.items()}

    def _checked(self, result: object, sizes: Sizes) -> Tensors:
        try:
            as_is = self.loaded.isolated and isinstance(result, dict)
            outputs: Tensors = result if as_is else arrays(result, self.signature.results)  # type: ignore[assignment]
            self.signature.check_outputs(outputs, sizes)
            return activated(self.signature, outputs)
        except ModelError as error:
            raise SignatureError(str(error)) from None

    def _run_filled(self, inputs: Tensors, sizes: Sizes, least: int) -> Tensors:
        """Fill the batch up to the fewest rows that the model takes, and drop those rows' answers."""
        rows = sizes[BATCH]
        filled = repeated(self.signature.inputs, inputs, rows, least)
        outputs = self._checked(self.loaded.forward(self._private_copy(filled)), {**sizes, BATCH: least})
        return take(self.signature.results, outputs, 0, rows)

    def _run_in_halves(self, inputs: Tensors, rows: int) -> Tensors:
        middle = (rows + 1) // 2
        halves = [take(self.signature.inputs, inputs, *span) for span in ((0, middle), (middle, rows))]
        answers = [self.run(half) for half in halves]
        # Lower the limit only after both halves succeed: one row that is too large says nothing of batches.
        fits = max(map(size_of, halves))
        if fits < self._most_bytes and size_of(inputs) <= self._most_bytes:
            self._most_bytes = fits
            log.warning(
                "%s ran out of memory on %d rows; passes of that size now run in halves. "
                "Lower batching.maxBatchSize to avoid this",
                self.name,
                rows,
            )
        try:
            return join(self.signature.results, dict(enumerate(answers)))
        except ModelError as error:
            raise self._failure(error) from None

    def _record(self, rows: int, started: float) -> None:
        if self._is_serving:
            seconds = time.perf_counter() - started
            self._rows.observe(rows)
            self._seconds.observe(seconds)
            self._busy.inc(seconds / self._instances)

    def _failure(self, error: BaseException) -> ServingError:
        place = f"model {self.name!r}"
        # A 401, 403 or 404 from a server that the model calls is no fault of the model's caller.
        if isinstance(error, InvalidError | PassStoppedError) and error.status not in (401, 403, 404):
            return error.within(place)
        if self._is_serving:
            watchdog.check_cuda(self.name)
            if time.monotonic() >= self._next_log_time:
                self._next_log_time = time.monotonic() + _LOG_EVERY_SECONDS
                self._log(logging.ERROR, error)
        else:
            self._log(logging.DEBUG, error)
        if isinstance(error, ModelError):  # the warm-up needs to see that it is a SignatureError
            return (ModelError(error) if self._is_serving else error).within(place)
        return ModelError(f"{place}: {describe(error)}")

    def _log(self, level: int, error: BaseException) -> None:
        """The message may quote a caller's data, so only that caller sees it."""
        frames = "".join(traceback.format_tb(error.__traceback__)[1:]).rstrip()
        log.log(level, "a pass of %s failed with %s at:\n%s", self.name, type(error).__name__, frames)


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    # torch on the CPU, TorchScript and onnxruntime have no error type for it.
    return not isinstance(error, ServingError) and any(text in str(error).lower() for text in _OUT_OF_MEMORY)
