"""Other callers get their answers when one request crashes, hangs or silences the replicas that it reaches.

The router's batcher and pool are real. The replicas are simulated, on a virtual clock.
"""

import asyncio
import contextlib
import math

import numpy as np
import pytest

from ensemble_runtime.batching.batcher import Batcher
from ensemble_runtime.batching.policy import Policy
from ensemble_runtime.errors import ServingError
from ensemble_runtime.graph.stream import stream_rows
from ensemble_runtime.link import channel, frames, rescue
from ensemble_runtime.link.pool import LinkedModel, Pool, Replica
from ensemble_runtime.servable import Call
from ensemble_runtime.signature import Signature, TensorType
from ensemble_runtime.spec.step import Step
from ensemble_runtime.spec.wiring import optional_models

pytestmark = pytest.mark.looptime

GOOD, CRASH, HANG, GIL_7, GIL_15, SLOW = 0, -1, -2, 7, 15, 1000
PASS_SECONDS = 0.02
MAX_ROWS = 8


class Pod(channel.Channel):
    """The router's end of a link, and a model pod with one instance at its other end."""

    def __init__(self, service):
        super().__init__(receive=None)
        self.service = service
        self.transport = self
        self.queue = {}
        self.arrived = asyncio.Event()
        self.holds_gil = False
        self.running = None
        self.replica = None

    def abort(self):
        pass

    def send(self, message, data=()):
        if isinstance(message, frames.Infer):
            self.queue[message.id] = frames.unpack(message.tensors, memoryview(b"".join(data)))["x"]
            self.arrived.set()
        elif isinstance(message, frames.Cancel):
            self.queue.pop(message.id, None)

    def say(self, message, data=()):
        self.silence = 0
        self.replica.receive(message, memoryview(b"".join(data)))

    async def live(self):
        """Link, and link again once a lost link's pod has restarted or let go of the GIL."""
        while True:
            self.replica = Replica(self, "")
            self.service.pool.replicas.append(self.replica)
            reason = await self.run(lambda: rescue.is_awaited(self.replica))
            rescue.remove(self.service.pool, self.replica, reason)
            self.replica = Replica(self, "")  # nobody hears this one
            self.queue.clear()
            await asyncio.sleep(self.service.restart_seconds)
            while self.holds_gil:
                await asyncio.sleep(0.2)
            self.silence = 0
            self._ended = asyncio.get_running_loop().create_future()

    async def beat(self):
        while True:
            before = self.running
            await asyncio.sleep(channel.BEAT_SECONDS)
            if not self.holds_gil:
                stuck = ("m",) if before is not None and before == self.running else ()
                self.say(frames.Beat(stuck, running={} if self.running is None else {self.running: False}))

    async def compute(self):
        while True:
            while not self.queue or self._ended.done():
                self.arrived.clear()
                await self.arrived.wait()
            self.running = next(iter(self.queue))
            x = self.queue.pop(self.running)
            self.service.computed += x[:, 0].tolist()
            orders = x[:, 1]
            await asyncio.sleep(math.inf if HANG in orders else 20 if SLOW in orders else PASS_SECONDS)
            if 0 < orders.max() < SLOW:
                self.holds_gil = True
                await asyncio.sleep(int(orders.max()))
                self.holds_gil = False
            if CRASH in orders:
                self.service.crashes += 1
                self._end("it crashed")
            else:
                listed, data = frames.pack({"y": 2 * x})
                self.say(frames.Result(self.running, listed, PASS_SECONDS), data)
            self.running = None


class Service:
    def __init__(self, batched, optional, restart_seconds):
        shape = ("batch" if batched else 1, 2)
        signature = Signature((TensorType("x", "INT64", shape),), (TensorType("y", "INT64", shape),))
        self.pool = Pool(["m"])
        self.pool.offers = {"m": frames.Offer("d", signature, MAX_ROWS, 1)}
        self.pool.optional = {"m"} if optional else set()
        self.batcher = Batcher("m", LinkedModel("m", self.pool), Policy(), linked=True)
        self.restart_seconds = restart_seconds
        self.computed = []
        self.crashes = 0
        self.requests = 0

    async def ask(self, orders, stream=False, seconds=60):
        """The status, and how many seconds it took."""
        loop = asyncio.get_running_loop()
        started = loop.time()
        self.requests += 1
        x = np.array([[self.requests, order] for order in orders])
        call = Call(deadline=started + seconds)

        async def emit(start, outputs):
            pass

        try:
            async with asyncio.timeout(seconds):
                if stream:
                    y = (await stream_rows(self.batcher, {"x": x[None]}, call, emit, {}, keep=True))["y"][0]
                else:
                    y = (await self.batcher.infer({"x": x}, call))["y"]
            assert np.array_equal(y, 2 * x)
            status = 200
        except ServingError as error:
            status = error.status
        except TimeoutError:
            status = 504
        return status, loop.time() - started

    async def ask_among_others(self, orders, rows_of_others=(1, 1, 1, 1, 3, 3, 20), stream=False, seconds=60):
        """Its status, the statuses of the other callers, and their longest wait."""
        outcomes = []

        async def call_on(index, rows):
            while not guilty.done():
                outcomes.append(await self.ask([GOOD] * rows))
                await asyncio.sleep(0.093 * index)

        async def later():
            await asyncio.sleep(1)
            status, _ = await self.ask(orders, stream, seconds)
            await asyncio.sleep(3)
            return status

        guilty = asyncio.create_task(later())
        await asyncio.gather(*[call_on(index, rows) for index, rows in enumerate(rows_of_others, 1)])
        return guilty.result(), {status for status, _ in outcomes}, max(seconds for _, seconds in outcomes)


@contextlib.asynccontextmanager
async def running(replicas, batched=True, optional=False, restart_seconds=2):
    service = Service(batched, optional, restart_seconds)
    service.pods = [Pod(service) for _ in range(replicas)]
    jobs = [job for pod in service.pods for job in (pod.live(), pod.beat(), pod.compute())]
    tasks = [asyncio.create_task(job) for job in [*jobs, rescue.watch(service.pool)]]
    await asyncio.sleep(0.1)
    try:
        yield service
        assert not any(task.done() for task in tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def shapes(order):
    return {
        "one row": [order],
        "two slices": [order] * 12,
        "every slice": [order] * 100,
        "later slices": [GOOD] * 50 + [order] * 100,
    }


SHAPES = pytest.mark.parametrize("shape", shapes(GOOD))
STREAM = pytest.mark.parametrize("stream", [False, True])


@SHAPES
@STREAM
@pytest.mark.parametrize("replicas", [2, 3, 5])
async def test_others_are_answered_when_a_request_crashes(shape, stream, replicas):
    async with running(replicas) as service:
        status, others, _ = await service.ask_among_others(shapes(CRASH)[shape], stream=stream)
    assert (status, others) == (503, {200})


@SHAPES
async def test_a_request_that_crashes_leaves_one_of_three_replicas_even_if_none_comes_back(shape):
    async with running(3, restart_seconds=1000) as service:
        _, others, slowest = await service.ask_among_others(shapes(CRASH)[shape], rows_of_others=[1] * 6)
    assert (others, service.crashes) == ({200}, 2)
    assert slowest < 1


@SHAPES
@STREAM
async def test_others_are_answered_when_a_request_hangs(shape, stream):
    async with running(3) as service:
        status, others, slowest = await service.ask_among_others(
            shapes(HANG)[shape], stream=stream, seconds=15
        )
    assert (status, others) == (504, {200})
    assert slowest < 10


@pytest.mark.parametrize("order", [CRASH, HANG])
async def test_others_are_answered_when_the_first_large_request_of_a_group_is_guilty(order):
    async with running(3, restart_seconds=1000) as service:
        await service.ask([GOOD])
        x = np.array([[[-1, order]] * 100, [[-2, GOOD]] * 100])
        results = {}
        call = Call(deadline=asyncio.get_running_loop().time() + 60)
        service.batcher.submit({"x": x}, 2, call, lambda places, result: results.update({places[0]: result}))
        await asyncio.sleep(1)
        status, _ = await service.ask([GOOD], seconds=10)
        await asyncio.sleep(1)
    assert status == 200
    assert np.array_equal(results[1]["y"], 2 * x[1:])


@pytest.mark.parametrize("order", [GIL_7, GIL_15])
@pytest.mark.parametrize("replicas", [1, 2, 3])
@pytest.mark.parametrize("batched", [True, False])
async def test_everyone_is_answered_when_a_request_holds_the_gil(order, replicas, batched):
    async with running(replicas, batched, restart_seconds=0.2) as service:
        status, others, _ = await service.ask_among_others([order], rows_of_others=[1] * 6)
    assert (status, others) == (200, {200})


@pytest.mark.parametrize("order", [CRASH, HANG, GIL_15])
async def test_a_model_without_batch_is_never_called_twice(order):
    async with running(3, batched=False) as service:
        await service.ask_among_others([order], rows_of_others=[1] * 6)
    assert len(service.computed) == len(set(service.computed)) > 50


async def test_a_request_that_is_only_slow_is_computed_once():
    async with running(3) as service:
        await service.ask([GOOD])
        assert await service.ask([SLOW]) == (200, pytest.approx(20))
    assert service.computed == [1, 2]


@STREAM
@pytest.mark.parametrize("replicas", [2, 3, 5])
async def test_a_large_request_that_is_the_only_caller_uses_every_replica(replicas, stream):
    async with running(replicas) as service:
        status, seconds = await service.ask([GOOD] * MAX_ROWS * 30, stream)
    assert status == 200
    assert seconds / PASS_SECONDS <= 30 / replicas + 1.01


@pytest.mark.parametrize(("replicas", "used"), [(2, 2), (3, 2), (5, 4)])
async def test_a_large_request_leaves_one_replica_to_recent_callers(replicas, used):
    async with running(replicas) as service:
        await service.ask([GOOD])
        _, seconds = await service.ask([GOOD] * MAX_ROWS * 41)
    assert seconds / PASS_SECONDS == pytest.approx(1 + 40 / used, abs=1)


@pytest.mark.parametrize(("optional", "waited"), [(False, 30), (True, 0)])
async def test_calls_wait_a_while_for_lost_replicas_unless_a_quorum_can_do_without_them(optional, waited):
    async with running(2, optional=optional, restart_seconds=1000) as service:
        await service.ask([CRASH])
        assert await service.ask([GOOD]) == (503, pytest.approx(waited, abs=0.6))


@pytest.mark.parametrize(("optional", "waited"), [(False, 30), (True, 5)])
async def test_a_call_waits_a_while_for_its_only_replica_to_speak_again(optional, waited):
    async with running(1, optional=optional) as service:
        assert await service.ask([600]) == (503, pytest.approx(waited, abs=1.1))


@pytest.mark.parametrize(("quorum", "optional"), [(None, set()), (2, set()), (1, {"first", "a", "b"})])
def test_a_quorum_can_do_without_its_members_and_the_steps_before_them(quorum, optional):
    steps = [
        {"name": "first", "model": "first"},
        {"name": "a", "model": "a", "inputs": {"x": "first.y"}},
        {"name": "b", "model": "b"},
        {"name": "mean", "combine": {"method": "mean", "of": ["a", "b"], "minMembers": quorum}},
        {"name": "last", "model": "last", "inputs": {"x": "mean"}},
    ]
    assert optional_models([Step.model_validate(step) for step in steps]) == optional
