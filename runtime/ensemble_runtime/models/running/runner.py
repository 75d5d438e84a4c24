"""A loaded model as a servable: decides where each pass runs. `forward.py` runs it."""

import asyncio
import contextlib
import queue
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future

from ensemble_runtime.errors import as_serving_error
from ensemble_runtime.models.devices import Cores
from ensemble_runtime.models.running import watchdog
from ensemble_runtime.models.running.forward import CheckedForward, size_of
from ensemble_runtime.models.warmup.guard import Guard
from ensemble_runtime.servable import Answer, Call
from ensemble_runtime.signature import ANY
from ensemble_runtime.tensors import Tensors

_SHORT_SECONDS = 0.001
_DOUBTED_PASSES = 200


class ShortPasses:
    """Which shapes of input have been reliably quick. For those, a thread costs more than the pass."""

    def __init__(self) -> None:
        self._credit: dict[Hashable, float] = {}
        self.doubts = _DOUBTED_PASSES  # how many more passes to time exactly

    def is_short(self, scale: Hashable) -> bool:
        return self._credit.get(scale, 0) >= 3

    def glance(self, scale: Hashable, seconds: float) -> None:
        """At the time on the clock, which can show that a pass was short, but not that it was long."""
        if seconds <= _SHORT_SECONDS:
            self.note(scale, seconds)
        else:
            self.doubts = _DOUBTED_PASSES

    def note(self, scale: Hashable, seconds: float) -> None:
        # A short pass earns one credit, and a long one costs four for each millisecond. So one hiccup
        # changes nothing.
        change = 1 if seconds <= _SHORT_SECONDS else -4 * seconds / _SHORT_SECONDS
        self.doubts = max(self.doubts - 1, 0) if change > 0 else _DOUBTED_PASSES
        self._credit[scale] = min(max(self._credit.get(scale, 0) + change, -1000), 16)


class Runner:
    """`infer` is one pass, over inputs that a batcher has validated, merged and padded."""

    def __init__(
        self,
        work: CheckedForward,
        cores: Cores,
        *,
        digest: str,
        max_rows: int,
        instances: int,
        timeout: float,
        note: str | None = None,
        guard: Guard | None = None,
    ) -> None:
        self.signature = work.signature
        self.digest = digest
        self.max_rows = max_rows
        self._instances = instances
        self._work = work
        self._cores = cores
        self._timeout = timeout
        self.note = note  # why it is not batched, though it might have been
        self._guard = guard  # until it is satisfied
        self._short = ShortPasses() if work.loaded.inline else None
        self._free_axes = [
            (tensor.name, axis)
            for tensor in self.signature.inputs
            for axis, size in enumerate(tensor.wire_shape)
            if size == ANY
        ]
        self._jobs: queue.SimpleQueue[tuple[Tensors, int, Call, float, Answer] | None] = queue.SimpleQueue()
        self._on_threads = 0
        self._next: list[tuple[Tensors, int, Call, Answer]] = []  # short passes that wait for the thread's
        self._slots = asyncio.Semaphore(instances)  # for an `async` function

    @property
    def max_in_flight(self) -> int:
        """How many forward passes can run at once: one for each instance."""
        return self._instances

    def start(self, prepare: Callable[[], None]) -> None:
        """Start a thread for each instance, in turn, once it has run `prepare`. Blocks."""
        for index in range(0 if self._work.is_async else self._instances):
            ready: Future[None] = Future()
            name = f"{self._work.name}-{index}"
            threading.Thread(target=self._serve, args=(prepare, ready), name=name, daemon=True).start()
            ready.result()
        self._work.count(self._instances)
        watchdog.start()

    def close(self) -> None:
        """Let the threads end, and with them the model's memory."""
        for _ in range(self._instances):
            self._jobs.put(None)

    def infer(self, inputs: Tensors, call: Call) -> Answer:
        loop = asyncio.get_running_loop()
        if self._guard and self._guard.is_satisfied:
            self._guard = None
        if self._guard and call.regrouped:
            self._guard.refuse_if_failed()
        if self._work.is_async:
            return loop.create_task(self._await(inputs, call))
        answer: Answer = loop.create_future()
        size = size_of(inputs)
        short = self._short and not self._guard and self._short.is_short(self._scale(inputs))
        if short and not self._on_threads:
            self._run_here(inputs, size, call, answer)
        elif short and self._instances == 1:
            # Not to the thread, which under a backlog would never be idle, and so would get every pass.
            self._next.append((inputs, size, call, answer))
        else:
            if self._on_threads < self._instances:  # one that waits its turn needs no core
                self._cores.busy_instances += 1
            self._on_threads += 1
            self._jobs.put((inputs, size, call, time.monotonic() + call.deadline - loop.time(), answer))
        return answer

    def _scale(self, inputs: Tensors) -> Hashable:
        """Each free size by its power of two. Bytes would not do: attention costs more for one long row."""
        return tuple([inputs[name].shape[axis].bit_length() for name, axis in self._free_axes])

    def _run_here(self, inputs: Tensors, size: int, call: Call, answer: Answer) -> None:
        try:
            if not answer.done():
                left = call.deadline - answer.get_loop().time()
                answer.set_result(self._run(inputs, size, call, time.monotonic() + left))
        except Exception as error:
            answer.set_exception(as_serving_error(error))  # which drops the traceback

    def _run(self, inputs: Tensors, size: int, call: Call, deadline: float) -> Tensors:
        key = object()
        watchdog.running[key] = self._work.name, max(deadline, time.monotonic() + self._timeout)
        # The clock also counts waiting for a core or the GIL. The thread's time does not, but costs more.
        short = self._short
        started = time.perf_counter()
        spent = time.thread_time() if short and short.doubts else None
        try:
            outputs = self._work.run(inputs, size)
            if call.regrouped and (guard := self._guard):
                guard.check(inputs, outputs)
        finally:
            del watchdog.running[key]
            call.seconds = time.perf_counter() - started
        # Not after a failure, which may have come before the costly part.
        if short and spent is not None:
            short.note(self._scale(inputs), time.thread_time() - spent)
        elif short:
            short.glance(self._scale(inputs), call.seconds)
        return outputs

    def _serve(self, prepare: Callable[[], None], ready: Future[None]) -> None:
        try:
            prepare()
        except BaseException as error:
            ready.set_exception(error)
            return
        ready.set_result(None)
        while job := self._jobs.get():
            self._take(*job)
            del job  # or an idle model would hold on to its last batch

    def _take(self, inputs: Tensors, size: int, call: Call, deadline: float, answer: Answer) -> None:
        outcome: Tensors | Exception = {}
        if not answer.cancelled():
            try:
                outcome = self._run(inputs, size, call, deadline)
            except Exception as error:
                outcome = as_serving_error(error)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            answer.get_loop().call_soon_threadsafe(self._settle, answer, outcome)

    def _settle(self, answer: Answer, outcome: Tensors | Exception) -> None:
        self._on_threads -= 1
        if self._on_threads < self._instances:
            self._cores.busy_instances -= 1
        while self._next and not self._on_threads:
            self._run_here(*self._next.pop(0))
        if answer.done():
            return
        if isinstance(outcome, Exception):
            answer.set_exception(outcome)
        else:
            answer.set_result(outcome)

    async def _await(self, inputs: Tensors, call: Call) -> Tensors:
        async with self._slots:
            # The second of grace lets a function that is only slow be cancelled at its deadline.
            left = call.deadline - asyncio.get_running_loop().time() + 1
            key = object()
            started = time.perf_counter()
            watchdog.running[key] = self._work.name, time.monotonic() + max(left, self._timeout)
            try:
                outputs = await self._work.run_async(inputs)
                if call.regrouped and (guard := self._guard):
                    await asyncio.to_thread(guard.check, inputs, outputs)
                return outputs
            finally:
                call.seconds = time.perf_counter() - started
                del watchdog.running[key]
