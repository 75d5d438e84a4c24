"""A loaded model as a servable: decides where each pass runs. `forward.py` runs it."""

import asyncio
import contextlib
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeAlias

from ensemble_runtime.batching.sizes import Measured
from ensemble_runtime.errors import UnavailableError, as_serving_error
from ensemble_runtime.models.devices import Cores
from ensemble_runtime.models.running import watchdog
from ensemble_runtime.models.running.forward import CheckedForward
from ensemble_runtime.models.warmup.guard import Guard
from ensemble_runtime.servable import Answer, Call
from ensemble_runtime.signature import ANY, Signature
from ensemble_runtime.tensors import Tensors

_Outcome: TypeAlias = Tensors | Exception
_Job: TypeAlias = tuple[Tensors, Call, float, Answer]  # the float is the deadline, by `time.monotonic`

_SHORT_SECONDS = 0.001
_CREDIT_NEEDED = 3
_MOST_CREDIT = 16
_LEAST_CREDIT = -1000
_COST_OF_A_LONG_PASS = 4  # in credits, for each `_SHORT_SECONDS` that it took


class ShortPasses:
    """Learns which shapes of input are reliably quick. For those, a thread costs more than the pass.

    Each short pass earns its shape one credit, and a long pass costs credits in proportion to its time. One
    slightly slow pass thus changes nothing, while a very slow one keeps the shape on the thread for long.
    """

    def __init__(self, signature: Signature) -> None:
        self._credit: dict[tuple[int, ...], float] = {}
        self._free_axes = [
            (tensor.name, axis)
            for tensor in signature.inputs
            for axis, size in enumerate(tensor.wire_shape)
            if size == ANY
        ]

    def is_short(self, inputs: Tensors) -> bool:
        return self._credit.get(self._key(inputs), 0) >= _CREDIT_NEEDED

    def record(self, inputs: Tensors, cpu_seconds: float) -> None:
        key = self._key(inputs)
        change = 1 if cpu_seconds <= _SHORT_SECONDS else -_COST_OF_A_LONG_PASS * cpu_seconds / _SHORT_SECONDS
        self._credit[key] = min(max(self._credit.get(key, 0) + change, _LEAST_CREDIT), _MOST_CREDIT)

    def _key(self, inputs: Tensors) -> tuple[int, ...]:
        """Each free size by its power of two. Bytes would not do: attention costs more for one long row."""
        return tuple([inputs[name].shape[axis].bit_length() for name, axis in self._free_axes])


class Runner:
    """`infer` is one pass, over inputs that a batcher has validated, merged and padded.

    A pass runs on an instance's thread, unless it is known to be short: then it runs on the event loop. That
    is never so for a user's Python, whose time cannot be foreseen. An `async` function runs as a task.
    """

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
        self.whole_requests = work.loaded.whole_requests
        self.finalize = work.loaded.finalize
        self.digest = digest
        self.max_rows = max_rows
        self._instances = instances
        self._work = work
        self._cores = cores
        self._timeout = timeout
        self.note = note  # why it is served unbatched, if the manifest or its shapes suggest otherwise
        self.measured: Measured | None = None  # where that is how `max_rows` was chosen
        self.can_compile = False
        self.is_compiled = False
        self._guard = guard  # dropped once it has checked enough batches
        self._short_passes = ShortPasses(self.signature) if work.loaded.inline else None
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._is_closed = False
        self._unfinished_jobs = 0  # queued for the threads, or running on them
        self._async_slots = asyncio.Semaphore(instances)

    @property
    def max_in_flight(self) -> int:
        """How many forward passes can run at once: one for each instance."""
        return self._instances

    def start(self, prepare: Callable[[], None]) -> None:
        """Start a thread for each instance, one after another. Blocks until each has run `prepare`."""
        for index in range(0 if self._work.is_async else self._instances):
            ready: Future[None] = Future()
            name = f"{self._work.name}-{index}"
            thread = threading.Thread(target=self._serve, args=(prepare, ready), name=name, daemon=True)
            thread.start()
            self._threads.append(thread)
            ready.result()
        self._work.enable_metrics(self._instances)

    def close(self) -> None:
        """Let the threads end, and with them the model's memory."""
        self._is_closed = True
        for _ in self._threads:
            self._jobs.put(None)
        if not self._unfinished_jobs:  # an abandoned pass may take any time to end
            for thread in self._threads:
                thread.join()
            # Batchers refer to this runner from cycles, which only a rare collection would free.
            self._guard = None
            del self._work
        else:
            watchdog.abandoned.update(self._threads)

    def infer(self, inputs: Tensors, call: Call) -> Answer:
        if self._is_closed:
            raise UnavailableError("the model has been unloaded")
        loop = asyncio.get_running_loop()
        if self._guard and self._guard.is_satisfied:
            self._guard = None
        if self._guard and call.regrouped:
            self._guard.refuse_if_failed()
        if self._work.is_async:
            return loop.create_task(self._run_async(inputs, call))
        answer: Answer = loop.create_future()
        # The watchdog's thread cannot read the loop's clock.
        deadline = time.monotonic() + call.deadline - loop.time()
        if self._may_run_on_the_loop(inputs):
            _resolve(answer, self._run(inputs, call, deadline))
        else:
            if self._unfinished_jobs < self._instances:  # a job that has to wait uses no core
                self._cores.busy_instances += 1
            self._unfinished_jobs += 1
            self._jobs.put((inputs, call, deadline, answer))
        return answer

    def _may_run_on_the_loop(self, inputs: Tensors) -> bool:
        # While a thread has a job, a pass here would overtake it, and could be one more than `instances`.
        if self._short_passes is None or self._guard or self._unfinished_jobs:
            return False
        return self._short_passes.is_short(inputs)

    def _run(self, inputs: Tensors, call: Call, deadline: float) -> _Outcome:
        """Run one pass on the calling thread, where the watchdog can see it."""
        watchdog.running[call] = self._work.name, max(deadline, time.monotonic() + self._timeout)
        started = time.perf_counter()
        # CPU time, because the wall clock also counts waits for a core or for the GIL.
        cpu_started = time.thread_time() if self._short_passes else 0.0
        try:
            outputs = self._work.run(inputs)
            if call.regrouped and (guard := self._guard):
                guard.check(inputs, outputs)
        except Exception as error:
            # Its time is not recorded, since it may have failed before the costly part.
            return as_serving_error(error)  # which drops the traceback
        finally:
            del watchdog.running[call]
            call.seconds = time.perf_counter() - started
        if self._short_passes:
            self._short_passes.record(inputs, time.thread_time() - cpu_started)
        return outputs

    def _serve(self, prepare: Callable[[], None], ready: Future[None]) -> None:
        """The life of an instance's thread."""
        try:
            prepare()
        except BaseException as error:
            ready.set_exception(error)
            return
        ready.set_result(None)
        while job := self._jobs.get():
            self._run_job(*job)
            del job  # or an idle model would hold on to its last batch

    def _run_job(self, inputs: Tensors, call: Call, deadline: float, answer: Answer) -> None:
        watchdog.instance.job = call, deadline, self._timeout
        outcome = {} if answer.cancelled() else self._run(inputs, call, deadline)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            answer.get_loop().call_soon_threadsafe(self._finish_job, answer, outcome)

    def _finish_job(self, answer: Answer, outcome: _Outcome) -> None:
        self._unfinished_jobs -= 1
        if self._unfinished_jobs < self._instances:
            self._cores.busy_instances -= 1
        if not answer.done():
            _resolve(answer, outcome)

    async def _run_async(self, inputs: Tensors, call: Call) -> Tensors:
        async with self._async_slots:
            # The extra second lets a function that is only slow be cancelled before it counts as hung.
            left = call.deadline - asyncio.get_running_loop().time() + 1
            started = time.perf_counter()
            watchdog.running[call] = self._work.name, time.monotonic() + max(left, self._timeout)
            try:
                outputs = await self._work.run_async(inputs)
                if call.regrouped and (guard := self._guard):
                    await asyncio.to_thread(guard.check, inputs, outputs)
                return outputs
            finally:
                call.seconds = time.perf_counter() - started
                del watchdog.running[call]


def _resolve(answer: Answer, outcome: _Outcome) -> None:
    if isinstance(outcome, Exception):
        answer.set_exception(outcome)
    else:
        answer.set_result(outcome)
