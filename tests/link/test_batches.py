"""A router's batcher and a model pod's, with a real link between them."""

import asyncio
import math
from dataclasses import replace

import numpy as np
import pytest

from ensemble_runtime.batching.batcher import Batcher
from ensemble_runtime.batching.policy import Policy
from ensemble_runtime.errors import ModelError
from ensemble_runtime.link import channel
from ensemble_runtime.link.pool import LinkedModel
from ensemble_runtime.models.running import watchdog
from ensemble_runtime.servable import Call
from tests.link.pair import BYTES, Echo, linked, until

COUNT = 32
BAD = 255
HELD = 254
MOST_PASSES = 1 + 2 * math.log2(COUNT)


class Model:
    """It raises if any row is BAD, and never ends a pass with a row that is HELD."""

    signature = BYTES
    max_rows = COUNT
    max_in_flight = 1

    def __init__(self):
        self.passes = 0
        self.after_failing = lambda: None

    def infer(self, inputs, call):
        self.passes += 1
        answer = asyncio.get_running_loop().create_future()
        if BAD in inputs["x"]:
            answer.set_exception(ModelError("a bad row"))
            self.after_failing()
        elif HELD in inputs["x"]:
            watchdog.running[call] = ("m", math.inf)
        else:
            answer.set_result({"y": inputs["x"] + 1})
        return answer


class Pod(Echo):
    """A replica with a queue. An old one is never told that a call holds several requests."""

    def __init__(self, is_old=False):
        super().__init__()
        self.is_old = is_old
        self.model = Model()
        self.batcher = Batcher("m", self.model, Policy(is_second_queue=True))

    def infer(self, inputs, call):
        self.calls.append(call)
        return self.batcher.infer(inputs, replace(call, requests=1) if self.is_old else call)


def router_of(pool):
    return Batcher("m", LinkedModel("m", pool), Policy(), linked=True)


def call():
    return Call(deadline=asyncio.get_running_loop().time() + 600)


async def as_a_group(router, values):
    """Each request's answer, or its error."""
    outcomes = {}

    def deliver(requests, result):
        for place, request in enumerate(requests):
            outcomes[request] = result if isinstance(result, Exception) else result["y"][place].item()

    router.submit({"x": np.array(values, np.uint8).reshape(-1, 1, 1)}, len(values), call(), deliver)
    await until(lambda: len(outcomes) == len(values))
    return [outcomes[request] for request in range(len(values))]


async def one_by_one(router, values):
    answers = [router.infer({"x": np.array([[value]], np.uint8)}, call()) for value in values]
    results = await asyncio.gather(*answers, return_exceptions=True)
    return [result if isinstance(result, Exception) else result["y"].item() for result in results]


async def check_that_only_the_bad_request_fails(pool, send, bad):
    values = [BAD if index == bad else index for index in range(COUNT)]
    outcomes = await send(router_of(pool), values)
    error = outcomes.pop(bad)
    assert (type(error), str(error)) == (ModelError, "a bad row")
    assert outcomes == [value + 1 for value in values if value != BAD]


SEND = pytest.mark.parametrize("send", [as_a_group, one_by_one])
PLACES = pytest.mark.parametrize("bad", [0, 13, COUNT - 1])


@SEND
@PLACES
async def test_a_batch_with_one_bad_request_crosses_the_link_once_and_is_halved_in_the_pod(send, bad):
    async with linked(pod := Pod()) as pool:
        await check_that_only_the_bad_request_fails(pool, send, bad)
    assert len(pod.calls) == 1
    assert pod.model.passes <= MOST_PASSES


@SEND
@PLACES
async def test_the_router_halves_a_batch_that_an_old_pod_fails_whole(send, bad):
    async with linked(pod := Pod(is_old=True)) as pool:
        await check_that_only_the_bad_request_fails(pool, send, bad)
    assert 1 < len(pod.calls) == pod.model.passes <= MOST_PASSES
    assert not any(call.suspect for call in pod.calls)


@SEND
@pytest.mark.parametrize("is_old", [False, True])
async def test_the_batch_mates_of_a_bad_request_still_survive_the_loss_of_a_replica(send, is_old):
    pods = [Pod(is_old), Pod(is_old)]
    failed = []

    def die_at_the_second_failure(pod):
        failed.append(pod)
        if len(failed) == 2:
            pod.transport.abort()

    for pod in pods:
        pod.model.after_failing = lambda pod=pod: die_at_the_second_failure(pod)
    async with linked(*pods) as pool:
        await check_that_only_the_bad_request_fails(pool, send, 13)
    assert any(call.suspect for pod in pods for call in pod.calls)


@SEND
@pytest.mark.parametrize("count", [1, COUNT])
async def test_the_router_knows_which_call_is_in_a_pass_and_whether_it_has_batch_mates(
    send, count, monkeypatch
):
    """Without this it could not tell the request that hangs from those that it holds up."""
    monkeypatch.setattr(channel, "BEAT_SECONDS", 0.01)
    monkeypatch.setattr(channel, "SILENT_BEATS", 10_000)
    monkeypatch.setattr(watchdog, "running", {})
    async with linked(Pod()) as pool:
        (replica,) = pool.replicas
        sending = asyncio.create_task(send(router_of(pool), [HELD] * count))
        await until(lambda: replica.stuck)
        assert replica.running.keys() == replica.pending.keys() == {0}
        _, sent, _ = replica.pending[0]
        assert sent.is_shared == (count > 1)
        sending.cancel()


@pytest.mark.parametrize("replicas", [1, 2])
async def test_a_small_request_is_cut_to_fill_a_batch_only_if_there_is_one_replica(replicas):
    """With rows on two replicas that were both lost, it would be taken for the cause."""
    pods = [Echo() for _ in range(replicas)]
    sizes = []
    for pod in pods:
        pod.infer = lambda inputs, call: sizes.append(len(inputs["x"])) or Model().infer(inputs, call)
    async with linked(*pods) as pool:
        router = router_of(pool)
        rows = router.max_rows - 1
        answers = [router.infer({"x": np.full((rows, 1), index, np.uint8)}, call()) for index in range(4)]
        for index, result in enumerate(await asyncio.gather(*answers)):
            assert result["y"].tolist() == [[index + 1]] * rows
    assert all(size % rows == 0 for size in sizes) == (replicas > 1)
