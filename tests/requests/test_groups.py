"""Like requests that arrive together travel the graph as one group, and no caller can tell."""

import asyncio
import gc
import signal
import weakref

import numpy as np
import pytest
from prometheus_client import REGISTRY

from ensemble_runtime.batching.policy import Policy
from ensemble_runtime.errors import (
    DeadlineError,
    InvalidError,
    LostReplicaError,
    MixedRowsError,
    ModelError,
    OverloadedError,
    ServingError,
    UnavailableError,
)
from ensemble_runtime.requests.linger import Linger
from tests.faults.sockets import connect
from tests.graph.graphs import build, call, model, nothing_left, now, request, tensor
from tests.graph.spans import OpenSpans
from tests.protocol import test_fast_path
from tests.serving import python_model, serve, service

pytestmark = pytest.mark.looptime

QUORUM = "combine: {method: mean, minMembers: 1}"
CHAIN = "steps: [{name: a, model: a}, {name: b, model: b, inputs: {x: a}}]"
UNBATCHED = {"takes": "x FP32 rows 2", "gives": "y FP32 rows 2"}


def arrive(endpoint, requests):
    """Each task gives its response or its error, and how long that took."""

    async def send(each):
        started = now()
        try:
            outcome = await endpoint.infer(each)
        except ServingError as error:
            outcome = error
        return outcome, round(now() - started, 6)

    return [asyncio.create_task(send(each)) for each in requests]


async def outcomes(tasks):
    """Each one's `y`, or the type of its error."""
    settled = [outcome for outcome, _ in await asyncio.gather(*tasks)]
    return [type(one) if isinstance(one, ServingError) else one.outputs["y"].tolist() for one in settled]


async def seconds(tasks):
    return [took for _, took in await asyncio.gather(*tasks)]


def rows_of(*numbers, **keywords):
    return [request([[number, number]], **keywords) for number in numbers]


def numbers_in(stub):
    return [[row[0] for row in batch] for batch in stub.batches]


def refusing(error=ValueError, factor=1):
    def function(x):
        if (x == 13).any():
            raise error("unlucky")
        return x * factor

    return function


async def test_each_caller_gets_its_own_rows_and_id():
    endpoint = build({}, a=(stub := model(lambda x: x * 2)))
    requests = [request(np.full((3, 2), number, np.float32)) for number in range(12)]
    for number, each in enumerate(requests):
        each.id = f"call {number}" if number % 2 else None
    async with nothing_left():
        tasks = arrive(endpoint, requests)
        assert await outcomes(tasks) == [[[2 * number] * 2] * 3 for number in range(12)]
    assert [task.result()[0].id for task in tasks] == [each.id for each in requests]
    assert len(stub.batches) == 2


async def test_requests_whose_scalars_differ_do_not_share_them():
    takes = [tensor("x FP32 batch 2"), tensor("scale INT32", default=1)]
    endpoint = build({}, a=(stub := model(lambda x, scale: x * scale, takes)))
    requests = [request(parameters={"scale": scale}) for scale in (1, 3, 3, True)]
    requests += [request(scale=np.array(scale, np.int32)) for scale in (4, 3)]
    expected = [[[1, 2]], [[3, 6]], [[3, 6]], InvalidError, [[4, 8]], [[3, 6]]]
    assert await outcomes(arrive(endpoint, requests)) == expected
    assert sorted(map(len, stub.batches)) == [1, 1, 3]


@pytest.mark.parametrize(
    ("wrong", "said"),
    [
        ({"x": [[1, 2, 3]]}, "but got FP32 [1, 3]"),
        ({"x": np.array(1, np.float32)}, "but got FP32 []"),
        ({"other": [[1]]}, "unknown input 'other'"),
        ({"x": None}, "missing input 'x'"),
    ],
)
async def test_a_wrong_request_hears_of_its_own_fault(wrong, said):
    for task in arrive(build({}, a=model()), [request(**wrong) for _ in range(3)]):
        assert said in str((await task)[0])


@pytest.mark.parametrize("spec", [CHAIN, "combine: {method: mean}"], ids=["a chain", "a fan-out"])
async def test_one_bad_request_in_32_costs_the_other_models_nothing_and_the_next_group_nothing(spec):
    healthy, picky = model(seconds=0.001), model(refusing(), seconds=0.001)
    endpoint = build(spec, a=healthy, b=picky)
    expected = [ModelError if number == 13 else [[number] * 2] for number in range(32)]
    assert await outcomes(arrive(endpoint, rows_of(*range(32)))) == expected
    assert (len(healthy.seen), len(picky.seen)) == (1, 1 + 2 * 5)  # 32 is halved five times
    await outcomes(arrive(endpoint, rows_of(*[1] * 32)))
    assert (len(healthy.seen), len(picky.seen)) == (2, 12)


async def test_a_bad_request_does_not_take_the_retry_of_its_group():
    errors = [ValueError, LostReplicaError]

    def flaky(x):
        if errors or (x == 13).any():
            raise (errors.pop(0) if errors else ValueError)("no")
        return x

    found = await outcomes(arrive(build({}, a=model(flaky)), rows_of(1, 2, 13, 4)))
    assert found == [[[1, 1]], [[2, 2]], ModelError, [[4, 4]]]


async def test_after_a_replica_is_lost_each_request_is_tried_once_more_alone_and_at_that_step_only():
    first, deadly = model(), model(refusing(LostReplicaError))
    found = await outcomes(arrive(build(CHAIN, a=first, b=deadly), rows_of(1, 13, 3)))
    assert found == [[[1, 1]], LostReplicaError, [[3, 3]]]
    assert (numbers_in(first), numbers_in(deadly)) == ([[1, 13, 3]], [[1, 13, 3], [1], [13], [3]])


async def test_a_second_try_has_only_the_time_that_is_left():
    endpoint = build({}, a=model(refusing(), seconds=0.7))
    tasks = arrive(endpoint, rows_of(1, 13, parameters={"timeout": 1_000_000}))
    assert (await outcomes(tasks), await seconds(tasks)) == ([DeadlineError] * 2, [1, 1])


async def test_each_request_ends_at_its_own_deadline():
    endpoint = build({}, a=model(seconds=1.06))
    timeouts = [1_050_000, 1_080_000, 1_020_000, 3_000_000]
    tasks = arrive(endpoint, [request(parameters={"timeout": timeout}) for timeout in timeouts])
    assert await outcomes(tasks) == [DeadlineError, [[1, 2]], DeadlineError, [[1, 2]]]
    assert await seconds(tasks) == [1.05, 1.06, 1.02, 1.06]


async def test_a_second_try_is_not_refused_for_the_queue_that_has_formed_behind_it():
    endpoint = build({}, a=model(refusing(), seconds=0.008))
    urgent = arrive(endpoint, rows_of(1, 13, 3, parameters={"timeout": 100_000}))
    await asyncio.sleep(0.001)
    later = arrive(endpoint, rows_of(*[0] * 600))
    assert await outcomes(urgent) == [[[1, 1]], ModelError, [[3, 3]]]
    assert await outcomes(later) == [[[0, 0]]] * 600


@pytest.mark.parametrize("spec", [{}, CHAIN], ids=["one model", "two"])
async def test_a_queue_with_room_for_some_of_them_takes_those(spec):
    others = {"b": model(seconds=0.001)} if spec else {}
    endpoint = build(spec, Policy(max_queued_rows=10), a=model(seconds=0.001, max_rows=4), **others)
    found = await outcomes(arrive(endpoint, rows_of(*range(12))))
    assert found == [[[number] * 2] for number in range(10)] + [OverloadedError] * 2


async def test_the_work_ends_when_its_last_caller_leaves():
    endpoint = build({}, a=(stub := model(seconds=1)))
    async with nothing_left():
        tasks = arrive(endpoint, rows_of(1, 2))
        await asyncio.sleep(0.5)
        tasks[0].cancel()
        assert (await outcomes(tasks[1:]), stub.cancelled) == ([[[2, 2]]], 0)
        tasks = arrive(endpoint, rows_of(1, 2))
        await asyncio.sleep(0.5)
        for task in tasks:
            task.cancel()
    assert stub.cancelled == 1


async def test_a_request_that_has_left_goes_no_further():
    endpoint = build(CHAIN, a=model(seconds=1), b=(second := model()))
    tasks = arrive(endpoint, rows_of(1, 2, 3))
    await asyncio.sleep(0.5)
    tasks.pop(1).cancel()
    assert (await outcomes(tasks), numbers_in(second)) == ([[[1, 1]], [[3, 3]]], [[1, 3]])


async def test_where_a_group_takes_several_passes_each_request_is_answered_after_its_own():
    endpoint = build({}, a=(stub := model(seconds=1, max_rows=4)))
    tasks = arrive(endpoint, [request([[number] * 2] * 3) for number in range(4)])
    assert await outcomes(tasks) == [[[number] * 2] * 3 for number in range(4)]
    assert await seconds(tasks) == [1, 2, 3, 3]
    assert numbers_in(stub) == [[0, 0, 0, 1], [1, 1, 2, 2], [2, 3, 3, 3]]


async def answers_and_absent(tasks):
    found = await outcomes(tasks)
    absent = [task.result()[0].parameters.get("missing_members") for task in tasks]
    return [(rows[0][0], member) for rows, member in zip(found, absent, strict=True)]


@pytest.mark.parametrize("error", [ValueError, LostReplicaError])
async def test_only_the_request_that_fails_a_member_goes_without_it(error):
    endpoint = build(QUORUM, a=model(refusing(error, 3)), b=(healthy := model()))
    assert await answers_and_absent(arrive(endpoint, rows_of(1, 13, 3))) == [(2, None), (13, "a"), (6, None)]
    assert len(healthy.seen) == 1


@pytest.mark.parametrize("error", [UnavailableError, OverloadedError])
async def test_a_member_that_is_down_is_asked_once_for_the_whole_group(error):
    endpoint = build(QUORUM, a=(down := model(refusing(error))), b=model())
    assert await answers_and_absent(arrive(endpoint, rows_of(13, 13))) == [(13, "a")] * 2
    assert len(down.seen) == 1


async def test_a_member_that_is_late_is_not_waited_for_twice():
    steps = [{"name": "a", "model": "a", "timeout": "100ms"}, {"name": "b", "model": "b"}]
    steps += [{"name": "both", "combine": {"method": "mean", "of": ["a", "b"], "minMembers": 1}}]
    tasks = arrive(build({"steps": steps}, a=model(seconds=5), b=model()), rows_of(1, 2))
    assert (await answers_and_absent(tasks), await seconds(tasks)) == ([(1, "a"), (2, "a")], [0.1, 0.1])


async def test_in_a_cascade_no_request_waits_for_a_step_that_it_skips():
    steps = [{"name": "a", "model": "a"}, {"name": "b", "model": "b", "when": {"tensor": "a", "maxBelow": 5}}]
    steps += [{"name": "best", "combine": {"method": "fallback", "of": ["b", "a"]}}]
    small, big = model(seconds=1), model(lambda x: x * 10, seconds=5)
    tasks = arrive(build({"steps": steps}, a=small, b=big), rows_of(1, 9, 2))
    assert (await outcomes(tasks), await seconds(tasks)) == ([[[10, 10]], [[9, 9]], [[20, 20]]], [6, 1, 6])
    assert (numbers_in(small), numbers_in(big)) == ([[1, 9, 2]], [[1, 2]])


async def test_a_step_without_batch_sees_each_request_once_and_the_next_step_sees_them_together():
    each = model(refusing(), **UNBATCHED, instances=4, seconds=1)
    endpoint = build(CHAIN, a=each, b=(batched := model()))
    assert await outcomes(arrive(endpoint, rows_of(1, 13, 3))) == [[[1, 1]], ModelError, [[3, 3]]]
    assert (numbers_in(each), numbers_in(batched)) == ([[1], [13], [3]], [[1, 3]])


async def test_no_request_waits_for_anothers_call_to_a_step_without_batch():
    tasks = arrive(build(CHAIN, a=model(**UNBATCHED, seconds=1), b=model()), rows_of(1, 2, 3))
    assert await seconds(tasks) == [1, 2, 3]


async def test_a_step_without_batch_is_not_called_for_a_request_that_has_left():
    each = model(**UNBATCHED, seconds=1)
    tasks = arrive(build({}, a=each), rows_of(1, 2, 3))
    await asyncio.sleep(0.5)
    tasks[0].cancel()
    tasks[1].cancel()
    assert await outcomes(tasks[2:]) == [[[3, 3]]]
    assert (numbers_in(each), each.cancelled) == ([[1], [3]], 1)


async def test_a_class_that_cannot_be_aligned_fails_only_its_own_request():
    def classes(labels):
        return model(lambda x: x[:, 0], gives=tensor("y INT64 batch", labels=labels))

    endpoint = build("combine: {method: vote}", a=classes(("p", "q")), b=classes(("q", "p")))
    assert await outcomes(arrive(endpoint, rows_of(0, 7, 1))) == [[0], ModelError, [1]]


async def test_the_span_of_a_step_ends_once_when_its_last_caller_leaves(monkeypatch, caplog):
    spans = OpenSpans(monkeypatch)
    endpoint = build({}, a=model(seconds=1))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(endpoint.infer(request(), spans.tracer.start_span("request")), 0.5)
    await asyncio.sleep(0.001)
    assert (spans.names, caplog.messages) == (["request"], [])


async def test_the_span_of_a_step_ends_if_the_model_refuses_its_inputs(monkeypatch):
    spans = OpenSpans(monkeypatch)
    three_columns = model(lambda x: np.ones((len(x), 3)), gives="y FP32 batch -1")
    endpoint = build(CHAIN, a=three_columns, b=model())
    with pytest.raises(InvalidError, match="step 'b'"):
        await endpoint.infer(request(), spans.tracer.start_span("request"))
    assert spans.names == ["request"]


async def test_a_stream_that_a_full_queue_holds_back_frees_its_tensors_without_the_collector():
    endpoint = build({}, Policy(max_queued_rows=1), a=(stub := model(seconds=1, max_rows=1)))
    x = np.ones((3, 2), np.float32)
    reference = weakref.ref(x)
    gc.disable()
    try:
        assert len([response async for response in endpoint.stream(request(x))]) == 4
        del x
        stub.seen.clear()
        await asyncio.sleep(0.001)
        assert reference() is None
    finally:
        gc.enable()


async def test_once_a_replica_finds_that_a_model_mixes_rows_no_shared_batch_of_that_group_is_used():
    stub = model(max_rows=2, instances=8)
    passes = {}

    def infer(inputs, _):
        numbers = tuple(inputs["x"][:, 0])
        passes[numbers] = asyncio.get_running_loop().create_future()
        return passes[numbers]

    stub.infer = infer
    tasks = arrive(build({}, a=stub), rows_of(0, 1, 2, 3))
    await asyncio.sleep(1)
    passes[0, 1].set_exception(MixedRowsError("its rows affect each other"))
    await asyncio.sleep(1)
    # The other shared batch ends in the same turn as a second try of one of its requests.
    for numbers in [(0,), (2,), (2, 3)]:
        passes[numbers].set_result({"y": np.repeat(numbers, 2).reshape(-1, 2)})
    await asyncio.sleep(1)
    for number in (1, 3):
        if not passes[number,].done():
            passes[number,].set_result({"y": np.full((1, 2), number)})
    assert await outcomes(tasks) == [[[number] * 2] for number in range(4)]


async def test_the_metrics_of_a_step_count_requests_and_not_groups():
    def counted():
        failures = REGISTRY.get_sample_value(
            "ensemble_step_failures_total", {"step": "a", "outcome": "model"}
        )
        calls = REGISTRY.get_sample_value("ensemble_step_duration_seconds_count", {"step": "a"})
        return np.array([failures or 0, calls or 0])

    before = counted()
    await outcomes(arrive(build({}, a=model(refusing())), rows_of(1, 13, 13, 4, 5)))
    assert (counted() - before).tolist() == [2, 5]


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def test_a_backlog_of_grpc_calls_travels_together_though_they_come_turns_apart():
    endpoint = build({}, a=(stub := model(seconds=1, instances=8)))
    tasks = []
    for each in rows_of(1, 2, 3, 4, 5):
        tasks.append(asyncio.create_task(endpoint.infer_lingering(each, None, None)))
        await turns(8)
    started = now()
    await asyncio.gather(*tasks)
    assert (numbers_in(stub), now() - started) == ([[1], [2, 3, 4, 5]], 1)


async def test_overlapping_grpc_calls_take_no_more_turns_once_the_loop_proves_to_be_busy():
    linger = Linger()
    linger.call_began()
    linger.call_began()
    assert linger.goes_on(quiet_turns=1)
    await asyncio.sleep(0.003)  # one long turn
    assert not linger.goes_on(quiet_turns=2)


async def test_a_lone_grpc_call_reaches_its_model_as_soon_as_an_http_request_even_after_a_burst():
    endpoint = build({}, a=(stub := model()))

    async def turns_to_model(**keywords):
        passes = len(numbers_in(stub))
        task = asyncio.create_task(call(endpoint, **keywords))
        count = 0
        while len(numbers_in(stub)) == passes:
            await turns(1)
            count += 1
        await task
        return count

    await asyncio.gather(*[call(endpoint, timeout=60) for _ in range(8)])
    await asyncio.sleep(0.01)
    assert await turns_to_model(timeout=60) == await turns_to_model()


async def test_a_lone_grpc_call_does_not_wait_for_calls_to_another_model():
    busy, idle = build({}, a=model(seconds=5)), build({}, a=model())
    others = [asyncio.create_task(call(busy, timeout=60)) for _ in range(3)]
    await asyncio.sleep(1)
    started = now()
    await call(idle, timeout=60)
    assert now() == started
    await asyncio.gather(*others)


def test_over_real_connections_each_gets_its_own_answer_though_one_hangs_up():
    with serve(service({"models": [python_model("a", "predict = lambda x: x * 2")]})) as served:
        connections = [connect(served) for _ in range(20)]
        for connection in connections * 3:
            connection.sendall(test_fast_path.request("plain", 0))
            assert test_fast_path.reply_in(connection.makefile("rb"))[0] == 200
        served.process.send_signal(signal.SIGSTOP)  # so that it finds them all at once
        for number, connection in enumerate(connections):
            connection.sendall(test_fast_path.request("plain", number))
        connections[0].close()
        served.process.send_signal(signal.SIGCONT)
        for number, connection in enumerate(connections[1:], 1):
            with connection, connection.makefile("rb") as stream:
                (output,) = test_fast_path.reply_in(stream)[2]["outputs"]
            assert (output["shape"], output["data"]) == ([1, 2], [2 * number] * 2)
        assert served.metric("ensemble_in_flight_bytes") == 0
