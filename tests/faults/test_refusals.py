"""429 promises that nothing was computed. A request that has begun gets 504 or 503, with what to change."""

import asyncio
import random
from collections import Counter

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton

from ensemble_runtime.batching.batcher import Batcher
from ensemble_runtime.batching.policy import Policy
from ensemble_runtime.errors import (
    DeadlineError,
    OverloadedError,
    ServingError,
    TooLateError,
    UnavailableError,
)
from tests.batching.stubs import ask
from tests.faults.test_overload import Ahead
from tests.graph import graphs
from tests.graph.graphs import build, call, model, request
from tests.link import pair
from tests.serving import python_model, serve, service

CHAIN = "steps: [{name: a, model: a}, {name: b, model: b, inputs: {x: a.y}%s}]"
GRAPHS = {
    "a mean": "combine: {method: mean}",
    "a mean with a timeout": "steps: [{name: a, model: a, timeout: 9s}, {name: b, model: b}, "
    "{name: both, combine: {method: mean, of: [a, b]}}]",
    "a quorum": "combine: {method: mean, minMembers: 1}",
    "a chain": CHAIN % "",
    "a chain with a timeout": CHAIN % ", timeout: 30s",
}
POISON = -1


def rows(count, number=1):
    return np.full((count, 2), number, np.float32)


def picky(x):
    if (x == POISON).any():
        raise ValueError("poison")
    return x


async def failure_of(pending):
    with pytest.raises(ServingError) as caught:
        await pending
    return caught.value


async def outcome_of(endpoint, way, each):
    try:
        if way == "stream":
            return [piece async for piece in endpoint.stream(each)]
        return await endpoint.infer(each)
    except ServingError as error:
        return error


@pytest.mark.looptime
@pytest.mark.parametrize("split", [False, True], ids=["colocated", "split"])
@pytest.mark.parametrize("most_queued", [24, 1_000_000])
@pytest.mark.parametrize("graph", GRAPHS)
async def test_no_model_has_seen_a_request_that_gets_429(monkeypatch, graph, most_queued, split):
    chance, policy = random.Random(0), Policy(max_queued_rows=most_queued)

    def linked(name, stub, policy):
        pod = Batcher(name, stub, policy)
        return Batcher(name, Ahead(pod, 6), policy, linked=True)  # as deep as several routers together

    if split:
        monkeypatch.setattr(graphs, "Batcher", linked)
    stubs = {"a": model(picky, seconds=0.002, max_rows=4), "b": model(picky, seconds=0.004, max_rows=4)}
    endpoint = build(GRAPHS[graph], policy, **stubs)

    async def send(number):
        await asyncio.sleep(chance.randrange(40) * 0.005)
        x = rows(chance.choice([1, 1, 1, 1, 3, 30]), POISON if number % 37 == 36 else number)
        each = request(x, parameters={"timeout": chance.choice([20_000, 60_000])})
        return await outcome_of(endpoint, chance.choice(["plain", "plain", "plain", "stream"]), each)

    outcomes = await asyncio.gather(*map(send, range(250)))
    await asyncio.sleep(1)
    computed = {int(value) for stub in stubs.values() for seen in stub.seen for value in seen["x"].flat}
    refused = {number for number, outcome in enumerate(outcomes) if isinstance(outcome, OverloadedError)}
    assert not refused & computed
    assert refused or graph == "a quorum", Counter(map(type, outcomes))
    for outcome in outcomes:
        if isinstance(outcome, DeadlineError):
            assert "Raise the request's `timeout` parameter" in str(outcome)


@pytest.mark.looptime
@pytest.mark.parametrize("graph", ["a mean with a timeout", "a chain with a timeout"])
async def test_a_request_is_refused_before_its_first_step_if_another_would_refuse_it(graph):
    endpoint = build(
        GRAPHS[graph], Policy(max_queued_rows=8), a=(a := model()), b=model(seconds=1, max_rows=1)
    )
    first = asyncio.create_task(call(endpoint, rows(20)))
    await asyncio.sleep(0.5)
    error = await failure_of(call(endpoint, rows(1, 7)))
    assert (error.status, str(error)) == (429, "step 'b': the queue is full, with 19 rows; try again shortly")
    await first
    assert a.batches == [rows(20).tolist()]


@pytest.mark.looptime
@pytest.mark.parametrize(
    ("policy", "seconds", "kind", "setting"),
    [
        (Policy(max_queued_rows=8), 30, UnavailableError, "raise `batching.maxQueuedRows`"),
        (Policy(), 2, DeadlineError, "Raise the gRPC call's deadline (now 2s)"),
    ],
)
async def test_a_queue_that_fills_during_an_earlier_step_gives_no_429(policy, seconds, kind, setting):
    endpoint = build(CHAIN % "", policy, a=model(seconds=1), b=model(seconds=0.7, max_rows=1))
    await call(endpoint)
    pending = asyncio.create_task(call(endpoint, timeout=seconds))
    await asyncio.sleep(0.5)
    b = endpoint.plan.nodes[1].model
    others = [ask(b, rows(1)) for _ in range(8)]
    await asyncio.sleep(0.1)
    others.append(ask(b, rows(1)))  # in place of the one that has started
    error = await failure_of(pending)
    await asyncio.gather(*others)
    assert type(error) is kind and setting in str(error) and "may have been computed" in str(error)


@pytest.mark.looptime
@pytest.mark.parametrize(
    ("step", "delay", "asked", "setting"),
    [
        ("", 0, {}, "Raise `spec.timeout` (now 60s), send fewer rows, or give the model more `replicas`"),
        ("", 0, {"parameters": {"timeout": 1_500_000}}, "Raise the request's `timeout` parameter (now 1.5s)"),
        ("", 0, {"parameters": {"timeout": 10**9}}, "Raise `spec.timeout`"),
        ("", 0, {"timeout": 3}, "Raise the gRPC call's deadline (now 3s)"),
        ("", 70, {}, "lower `batching.maxQueueDelay`"),
        (", timeout: 2s", 0, {}, "Raise the `timeout` of step 'b'"),
        (", timeout: 80s", 0, {}, "Raise `spec.timeout`"),
    ],
)
async def test_a_504_names_the_setting_that_ended_the_request(step, delay, asked, setting):
    endpoint = build(CHAIN % step, Policy(delay=delay), a=model(), b=model(seconds=100))
    error = await failure_of(call(endpoint, **asked))
    assert type(error) is DeadlineError and setting in str(error)


@pytest.mark.parametrize("kind", [OverloadedError, TooLateError])
async def test_the_reason_for_a_refusal_crosses_a_link(kind):
    async with pair.linked(replica := pair.Echo(holds=True)) as pool:
        answer = pair.send(pool)
        await pair.until(lambda: replica.answers)
        replica.answers[0].set_exception(kind("no room"))
        assert type(await failure_of(answer)) is kind


@pytest.mark.parametrize("split", [False, True], ids=["colocated", "split"])
def test_a_request_that_is_too_long_for_its_deadline_gets_504_by_every_protocol(split):
    code = "import time\ndef predict(x):\n    time.sleep(%s)\n    return x"
    models = [
        python_model(name, code % seconds, batching={"maxBatchSize": 2})
        for name, seconds in (("a", 0), ("b", 0.04))
    ]
    steps = [{"name": "a", "model": "a"}, {"name": "b", "model": "b", "inputs": {"x": "a.y"}}]
    with serve(service({"models": models, "steps": steps, "timeout": "400ms"}), split=split) as served:
        for count in (200, 20_000):  # by the fast path, and by aiohttp
            with pytest.raises(DeadlineError, match=r"Raise `spec.timeout` \(now 0.4s\)"):
                served.infer({"x": rows(count)})
        x = triton.InferInput("x", [200, 2], "FP32").set_data_from_numpy(rows(200))
        with (
            triton.InferenceServerClient(served.grpc) as client,
            pytest.raises(triton.InferenceServerException, match=r"Raise `spec\.timeout`") as caught,
        ):
            client.infer("test", [x])
        assert caught.value.status() == str(grpc.StatusCode.DEADLINE_EXCEEDED)
        assert served.metric("ensemble_requests_total", outcome="deadline") == 3
