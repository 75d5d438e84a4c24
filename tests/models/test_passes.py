import asyncio
import itertools
import sys
import threading
import time
import types

import numpy as np
import pytest
from prometheus_client import REGISTRY

from ensemble_runtime.errors import InvalidError, ModelError, UnauthorizedError
from ensemble_runtime.models.devices import Cores
from ensemble_runtime.models.interface import Loaded
from ensemble_runtime.models.running import watchdog
from ensemble_runtime.models.running.forward import CheckedForward
from ensemble_runtime.models.running.runner import Runner
from ensemble_runtime.signature import Signature, TensorType
from tests.models.loading import floats, load, pod, run
from tests.serving import python_model

X = floats(8, 2)


@pytest.fixture
def serving(monkeypatch):
    """Loads a function of the test's own as a model."""

    async def load_function(function, name="m", **fields):
        monkeypatch.setitem(sys.modules, "under_test", types.SimpleNamespace(predict=function))
        return await load(python_model(name, "from under_test import predict", **fields))

    return load_function


async def test_a_model_may_write_to_its_inputs_and_reuse_its_output_buffer(serving):
    buffer = np.zeros((32, 2), np.float32)

    def predict(x):
        x *= 2
        buffer[: len(x)] = x
        return buffer[: len(x)]

    runner = await serving(predict)
    shared = np.ndarray(X.shape, np.float32, b"\0" + X.tobytes(), offset=1)  # read-only and unaligned
    first = await run(runner, x=shared)
    await run(runner, x=-X)
    np.testing.assert_array_equal(first["y"], 2 * X)
    np.testing.assert_array_equal(shared, X)


class PanicException(BaseException):
    """As a library that is written in Rust raises."""


@pytest.mark.parametrize(
    ("kind", "is_async"),
    [
        (StopIteration, False),
        *itertools.product([ValueError, SystemExit, PanicException, UnauthorizedError], [False, True]),
    ],
)
async def test_what_a_model_raises_reaches_its_caller_but_not_the_log(serving, caplog, kind, is_async):
    def predict(x):
        if x.min() < 0:
            raise kind(f"bad value {x.min()}")
        return x

    async def predict_async(x):
        return predict(x)

    runner = await serving(predict_async if is_async else predict)
    for _ in range(3):
        with pytest.raises(ModelError, match=f"^model 'm': {kind.__name__}: bad value -1234.0$"):
            await run(runner, x=np.float32([[-1234, 0]]))
    assert caplog.text.count(f"failed with {kind.__name__}") == 1
    assert "in predict" in caplog.text
    assert "1234" not in caplog.text
    np.testing.assert_array_equal((await run(runner, x=abs(X)))["y"], abs(X))


async def test_a_model_may_call_a_request_invalid(serving):
    def predict(x):
        raise InvalidError("not a postcode")

    with pytest.raises(InvalidError, match="model 'm': not a postcode"):
        await run(await serving(predict), x=X)


async def test_a_cancelled_pass_that_has_not_started_is_never_run(serving):
    seen, release = [], threading.Event()

    def predict(x):
        release.wait()
        seen.append(x.item())
        return x

    runner = await serving(predict, inputs={"x": "INT64 1"}, outputs={"y": "INT64 1"})
    first, second, third = (run(runner, x=[n]) for n in (1, 2, 3))
    second.cancel()
    release.set()
    await asyncio.gather(first, third)
    assert seen == [1, 3]


async def test_cancelling_reaches_an_async_function(serving):
    started, cancelled = asyncio.Event(), asyncio.Event()

    async def predict(x):
        started.set()
        try:
            await asyncio.Future()
        finally:
            cancelled.set()

    answer = run(await serving(predict, inputs={"x": "INT64 1"}, outputs={"y": "INT64 1"}), x=[1])
    await started.wait()
    answer.cancel()
    await asyncio.wait_for(cancelled.wait(), 10)


async def test_a_cancellation_inside_an_async_function_is_its_own_error(serving):
    async def predict(x):
        raise asyncio.CancelledError

    with pytest.raises(ModelError, match="CancelledError"):
        await run(await serving(predict), x=X)


async def test_instances_run_at_the_same_time(serving):
    everyone = threading.Barrier(3, timeout=10)
    shapes = {"inputs": {"x": "INT64 1"}, "outputs": {"y": "INT64 1"}}
    runner = await serving(lambda x: [everyone.wait()], instances=3, **shapes)
    answers = await asyncio.gather(*(run(runner, x=[0]) for _ in range(runner.max_in_flight)))
    assert sorted(answer["y"].item() for answer in answers) == [0, 1, 2]


async def test_running_out_of_memory_halves_the_pass_and_is_remembered(serving):
    passes = []

    def predict(x):
        passes.append(len(x))
        if len(x) > 4:
            raise MemoryError
        return 2 * x

    runner = await serving(predict)
    passes.clear()
    for _ in range(2):
        np.testing.assert_array_equal((await run(runner, x=X))["y"], 2 * X)
    assert passes == [8, 4, 4, 4, 4]


async def test_one_row_that_exhausts_memory_does_not_shrink_later_passes(serving):
    passes = []

    def predict(x):
        passes.append(len(x))
        if (x == 99).any():
            raise MemoryError
        return x

    runner = await serving(predict)
    with pytest.raises(ModelError, match="MemoryError"):
        await run(runner, x=np.float32([*X[1:], [99, 99]]))
    await run(runner, x=X)
    assert passes[-1] == 8


async def test_metrics_count_served_passes_and_not_the_warm_up(serving):
    runner = await serving(lambda x: x, name="counted", instances=2)
    await run(runner, x=X)
    await run(runner, x=X[:3])

    def sample(name):
        return REGISTRY.get_sample_value(f"ensemble_{name}", {"model": "counted"})

    assert (sample("batch_rows_count"), sample("batch_rows_sum")) == (2, 11)
    assert sample("busy_seconds_total") == pytest.approx(sample("pass_duration_seconds_sum") / 2)


async def test_python_never_runs_on_the_event_loop_however_quick(serving):
    threads = set()
    runner = await serving(lambda x: threads.add(threading.current_thread()) or x)
    for _ in range(20):
        await run(runner, x=X)
    assert threading.current_thread() not in threads


class InlineModel:
    """Stands in for a model whose cost follows from its shapes. Each pass uses `cpu_seconds` of CPU time."""

    def __init__(self):
        self.cpu_seconds = 0.00001
        self.during_pass = lambda: None
        self.cpu_clock = 0.0
        tensors = (TensorType("x", "FP32", ("batch", 2)),)
        work = CheckedForward("m", Loaded(Signature(tensors, tensors), self.forward, inline=True))
        self.runner = Runner(work, Cores(pod()), digest="", max_rows=64, instances=1, timeout=60)

    def forward(self, inputs):
        self.thread = threading.current_thread()
        self.cpu_clock += self.cpu_seconds
        self.during_pass()
        return inputs

    async def passes_on_the_loop(self, count, x=X):
        """Run passes one after another, and say of each whether it ran on the event loop."""
        places = []
        for _ in range(count):
            np.testing.assert_array_equal((await run(self.runner, x=x))["x"], x)
            places.append(self.thread is threading.current_thread())
        return places


@pytest.fixture
def model(monkeypatch):
    model = InlineModel()
    monkeypatch.setattr(time, "thread_time", lambda: model.cpu_clock)
    model.runner.start(lambda: None)
    yield model
    model.runner.close()


async def test_passes_move_to_the_event_loop_only_after_their_size_has_proved_quick(model):
    places = await model.passes_on_the_loop(50)
    assert not places[0]
    assert places[-1]
    assert await model.passes_on_the_loop(1, floats(64, 2)) == [False]


async def test_slow_passes_never_run_on_the_event_loop(model):
    model.cpu_seconds = 0.05
    assert not any(await model.passes_on_the_loop(50))


async def test_a_model_that_is_sometimes_slow_blocks_the_event_loop_only_once(model):
    await model.passes_on_the_loop(50)
    slow_passes = []
    for _ in range(5):
        model.cpu_seconds = 0.1
        slow_passes += await model.passes_on_the_loop(1)
        model.cpu_seconds = 0.00001
        await model.passes_on_the_loop(20)
    assert slow_passes == [True, False, False, False, False]


async def test_a_model_that_was_slow_once_returns_to_the_event_loop(model):
    model.cpu_seconds = 0.02
    await model.passes_on_the_loop(1)
    model.cpu_seconds = 0.00001
    assert (await model.passes_on_the_loop(500))[-1]


async def test_waiting_for_a_core_does_not_make_a_pass_count_as_slow(model, monkeypatch):
    monkeypatch.setattr(time, "perf_counter", itertools.count().__next__)  # a second at every look
    assert (await model.passes_on_the_loop(50))[-1]


async def test_a_short_pass_does_not_run_beside_a_long_one_of_the_same_instance(model):
    await model.passes_on_the_loop(50)
    release = threading.Event()
    model.during_pass = lambda: release.wait(10)
    long = run(model.runner, x=floats(64, 2))
    short = run(model.runner, x=X)
    assert not short.done()
    release.set()
    await short
    assert long.done()
    assert await model.passes_on_the_loop(1) == [True]


async def test_a_pass_on_the_event_loop_is_watched_too(model):
    await model.passes_on_the_loop(50)
    watched = []
    model.during_pass = lambda: watched.extend(name for name, _ in watchdog.running.values())
    assert await model.passes_on_the_loop(1) == [True]
    assert "m" in watched


async def test_passes_that_fail_early_do_not_bring_a_model_to_the_event_loop(model):
    def refuse():
        raise InvalidError("unknown token")

    model.during_pass = refuse
    for _ in range(50):
        with pytest.raises(InvalidError):
            await run(model.runner, x=X)
        assert model.thread is not threading.current_thread()
