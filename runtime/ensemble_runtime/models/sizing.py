"""Times passes of sample rows, so that `batching/sizes.py` can choose how many rows a pass may have."""

import logging
import math
import time
from dataclasses import replace
from pathlib import Path

from ensemble_runtime.batching.sizes import Measured, choose, row_bytes
from ensemble_runtime.errors import ModelError, ServingError
from ensemble_runtime.models import devices
from ensemble_runtime.models.interface import Loaded, Setup
from ensemble_runtime.models.running.forward import CheckedForward, describe, repeated
from ensemble_runtime.models.warmup.warm_up import Verdict
from ensemble_runtime.signature import BATCH
from ensemble_runtime.spec.fields import seconds
from ensemble_runtime.spec.model import USUAL_BATCH_ROWS
from ensemble_runtime.tensors import Tensors, size_of

log = logging.getLogger(__name__)

_MOST_ROWS = {"cpu": 4096, "cuda": 256}  # a GPU prepares every size up to the largest
_MOST_BYTES = {"cpu": 2**23, "cuda": 2**28}  # of the inputs and outputs of a pass beyond the usual size
_MOST_CHECKED_ROWS = 256  # where only a trial shows that rows are independent
_TRIES = 3  # a new shape's first pass is slow, and any pass may be interrupted
_TRYING_SECONDS = 0.3  # for each size
_NEGLIGIBLE_SECONDS = 0.0002
_MEMORY_SHARE = 0.5  # of what the pod has left, for the passes of all instances


def measure(setup: Setup, loaded: Loaded, verdict: Verdict) -> Measured | None:
    """None for a model that keeps the manifest's size, or the usual one."""
    batching = setup.model.batching
    # A delay ends when the batch is full, so with a larger batch every request would wait it out.
    if batching.max_batch_size or seconds(batching.max_queue_delay) or loaded.min_rows == loaded.max_rows:
        return None
    if not (loaded.measurable and loaded.signature.batched and verdict.example):
        return None
    prober = _Prober(setup, loaded, verdict.example)
    most = min(_MOST_CHECKED_ROWS if verdict.holds_for else math.inf, loaded.max_rows or math.inf)
    chosen = choose(prober.seconds_of, int(min(most, _MOST_ROWS[setup.device])))
    if chosen is None or chosen[0] < loaded.min_rows:
        return None
    rows, taken = chosen
    if rows > USUAL_BATCH_ROWS and verdict.holds_for and not verdict.holds_for(rows):
        log.warning(
            "%s keeps to passes of %d rows, because its answers change in a batch of %d",
            *(setup.model.name, USUAL_BATCH_ROWS, rows),
        )
        return None
    log.info(
        "%s takes up to %d rows a pass, which took %g ms on samples; batching.maxBatchSize overrides this",
        *(setup.model.name, rows, float(f"{1000 * taken:.3g}")),
    )
    return Measured(rows, taken, row_bytes(loaded.signature, verdict.example))


class _Prober:
    def __init__(self, setup: Setup, loaded: Loaded, example: Tensors) -> None:
        self._setup = setup
        self._loaded = loaded
        self._example = example
        self._example_rows = loaded.signature.check_inputs(example)[BATCH]
        self._work = CheckedForward(setup.model.name, replace(loaded, forward=self._forward))
        self._row_bytes = 0.0  # of the last pass's inputs and outputs
        self._resident = _memory("VmRSS")

    def seconds_of(self, rows: int) -> float:
        """The best of a few tries. Infinite if the pass fails, or might not fit in memory."""
        if rows > USUAL_BATCH_ROWS and not self._fits(rows):
            return math.inf
        inputs = repeated(self._loaded.signature.inputs, self._example, self._example_rows, rows)
        times: list[float] = []
        try:
            # Every limit follows from the time of one row, so that is never taken from a single try.
            while len(times) < _TRIES and (sum(times) < _TRYING_SECONDS or rows == len(times) == 1):
                times.append(self._timed(inputs, rows))
                if times[-1] < _NEGLIGIBLE_SECONDS:
                    break
        except ServingError:
            return math.inf
        return min(times)

    def _timed(self, inputs: Tensors, rows: int) -> float:
        started = time.perf_counter()
        cpu_started = time.process_time()
        outputs = self._work.run(inputs)
        cpu_seconds = time.process_time() - cpu_started
        taken = time.perf_counter() - started
        self._row_bytes = (size_of(inputs) + size_of(outputs)) / rows
        # On a busy node, the wall clock also counts the waits for a core.
        return min(taken, cpu_seconds or taken) if self._setup.device == "cpu" else taken

    def _forward(self, inputs: Tensors) -> object:
        """Serving would hide a lack of memory, by running the pass in halves."""
        try:
            return self._loaded.forward(inputs)
        except Exception as error:
            raise ModelError(describe(error)) from None

    def _fits(self, rows: int) -> bool:
        """A pod that passes its memory limit is killed, with no error to catch. So this looks ahead."""
        if rows * self._row_bytes > _MOST_BYTES[self._setup.device]:
            return False
        model = self._setup.model
        # The process's peak may be from loading, so the last pass, of half the rows, took at most this much.
        needed = 2 * (_memory("VmHWM") - self._resident) * (model.instances or self._loaded.instances)
        left = devices.memory_limit() / (model.workers or 1) - self._resident
        return self._setup.device != "cpu" or needed <= _MEMORY_SHARE * left


def _memory(name: str) -> int:
    """One of this process's figures, in bytes. 0 on a system that does not show it."""
    try:
        status = Path("/proc/self/status").read_bytes()
        return 1024 * int(status.partition(f"{name}:".encode())[2].split()[0])
    except (OSError, IndexError):
        return 0
