"""Requests that arrive in the same instant travel as one, and no caller can tell."""

import asyncio
import signal

import numpy as np
import pytest
from prometheus_client import REGISTRY

from ensemble_runtime.batching.policy import Policy
from ensemble_runtime.errors import (
    DeadlineError,
    InvalidError,
    ModelError,
    OverloadedError,
    UnavailableError,
    as_serving_error,
)
from ensemble_runtime.protocol import rest
from ensemble_runtime.server.http.bundles import Bundler
from ensemble_runtime.tensors import strings
from tests.faults.sockets import connect
from tests.graph.graphs import build, call, model, nothing_left, now, request, tensor
from tests.protocol import test_lane
from tests.serving import python_model, serve, service

pytestmark = pytest.mark.looptime


class Caller:
    def __init__(self):
        self.pending, self.gone, self.outcome = None, False, asyncio.get_running_loop().create_future()

    def answer(self, body):
        self.outcome.set_result(
            rest.decode_response(body.data, body.header_length and str(body.header_length))
        )

    def fail(self, error):
        self.outcome.set_result(as_serving_error(error))

    def release(self):
        self.outcome.set_result(None)

    def leave(self):
        self.gone = True
        self.pending.cancel()


async def quick(stub, policy=None, example=None, spec=None, **others):
    """An endpoint that has seen how quick its model is, and the size of each bundle that it begins."""
    endpoint, sizes = build(spec or {}, policy, a=stub, **others), []
    await call(endpoint, **example or {})
    begin = endpoint.begin

    def noting(*arguments, **keywords):
        sizes.append(keywords["callers"])
        return begin(*arguments, **keywords)

    endpoint.begin = noting
    stub.seen.clear()
    return endpoint, sizes


def arrive(endpoint, requests):
    bundler, callers = Bundler(), [Caller() for _ in requests]
    for caller, each in zip(callers, requests, strict=True):
        bundler.add(caller, endpoint, each, {})
    return callers


async def outcomes(callers):
    """Each one's `y`, or the type of its error."""
    settled = await asyncio.gather(*(caller.outcome for caller in callers))
    return [one.outputs["y"].tolist() if hasattr(one, "outputs") else one and type(one) for one in settled]


def rows_of(*numbers):
    return [request([[number, number]]) for number in numbers]


def counted():
    return [
        REGISTRY.get_sample_value("ensemble_requests_total", {"model": "test", "outcome": outcome})
        for outcome in ("ok", "model")
    ] + [REGISTRY.get_sample_value("ensemble_request_duration_seconds_count", {"model": "test"})]


async def test_each_caller_gets_its_own_rows_and_id():
    endpoint, sizes = await quick(model(lambda x: x * 2, seconds=0.001))
    requests = [request(np.full((3, 2), number, np.float32)) for number in range(12)]
    for number, each in enumerate(requests):
        each.id = f"call {number}" if number % 2 else None
    async with nothing_left():
        callers = arrive(endpoint, requests)
        assert await outcomes(callers) == [[[2 * number] * 2] * 3 for number in range(12)]
    assert [caller.outcome.result().id for caller in callers] == [each.id for each in requests]
    assert sizes == [10, 2]


async def test_strings_of_any_length_go_back_to_their_callers_in_binary():
    stub = model(lambda x: x + x, "x BYTES batch", "y BYTES batch", seconds=0.001)
    endpoint, sizes = await quick(stub, example={"x": ["a"]})
    words = [b"", b"\xff\x00", b"a long one"]
    requests = [request(strings([word], [1]), parameters={"binary_data_output": True}) for word in words]
    assert await outcomes(arrive(endpoint, requests)) == [[word * 2] for word in words]
    assert sizes == [3]


async def test_requests_whose_options_differ_do_not_share_them():
    takes = [tensor("x FP32 batch 2"), tensor("scale INT32", default=1)]
    endpoint, sizes = await quick(model(lambda x, scale: x * scale, takes, seconds=0.001))
    requests = [request(parameters={"scale": scale}) for scale in (1, 3, 3, True)]
    requests += [request(scale=np.array(scale, np.int32)) for scale in (4, 5)]
    expected = [[[1, 2]], [[3, 6]], [[3, 6]], InvalidError, [[4, 8]], [[5, 10]]]
    assert await outcomes(arrive(endpoint, requests)) == expected
    assert sorted(sizes) == [1, 1, 1, 1, 2]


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
    endpoint, _ = await quick(model(seconds=0.001))
    for caller in arrive(endpoint, [request(**wrong) for _ in range(3)]):
        assert said in str(await caller.outcome)


async def test_a_request_that_the_model_refuses_fails_alone_and_each_is_counted_once():
    def picky(x):
        assert (x != 13).all()
        return x

    endpoint, sizes = await quick(model(picky, seconds=0.001))
    before = counted()
    assert await outcomes(arrive(endpoint, rows_of(4, 5))) == [[[4, 4]], [[5, 5]]]
    assert await outcomes(arrive(endpoint, rows_of(1, 13, 3))) == [[[1, 1]], ModelError, [[3, 3]]]
    assert (sizes, np.subtract(counted(), before).tolist()) == ([2, 3, 1, 1, 1], [4, 1, 5])


async def test_an_answer_that_json_cannot_carry_fails_alone():
    endpoint, sizes = await quick(model(lambda x: np.where(x == 13, np.nan, x), seconds=0.001))
    assert await outcomes(arrive(endpoint, rows_of(1, 13, 3))) == [[[1, 1]], InvalidError, [[3, 3]]]
    assert sizes == [3]


async def test_after_a_replica_is_lost_each_request_is_tried_once_more_and_alone():
    def deadly(x):
        if (x == 13).any():
            raise UnavailableError("lost")
        return x

    endpoint, _ = await quick(stub := model(deadly, seconds=0.001))
    assert await outcomes(arrive(endpoint, rows_of(1, 13, 3))) == [[[1, 1]], UnavailableError, [[3, 3]]]
    assert [[row[0] for row in batch] for batch in stub.batches] == [[1, 13, 3], [1], [13], [3]]


async def test_a_second_try_has_only_the_time_that_is_left():
    def picky(x):
        assert len(x) == 1
        return x

    endpoint, _ = await quick(stub := model(picky, seconds=0.001))
    stub.seconds, started = 0.7, now()
    callers = arrive(endpoint, [request(parameters={"timeout": 1_000_000}) for _ in range(2)])
    assert (await outcomes(callers), now() - started) == ([DeadlineError] * 2, pytest.approx(1))


async def test_a_second_try_is_not_refused_for_the_queue_that_has_formed_behind_it():
    def picky(x):
        assert (x != 13).all()
        return x

    endpoint, _ = await quick(model(picky, seconds=0.008))
    urgent = [request([[number] * 2], parameters={"timeout": 100_000}) for number in (1, 13, 3)]
    callers = arrive(endpoint, urgent)
    await asyncio.sleep(0.001)
    later = arrive(endpoint, rows_of(*[0] * 600))
    assert await outcomes(callers) == [[[1, 1]], ModelError, [[3, 3]]]
    assert await outcomes(later) == [[[0, 0]]] * 600


async def test_a_queue_with_room_for_some_of_them_takes_those():
    endpoint, _ = await quick(model(seconds=0.001, max_rows=4), Policy(max_queued_rows=66))
    found = await outcomes(arrive(endpoint, rows_of(*range(68))))
    assert found == [[[number] * 2] for number in range(66)] + [OverloadedError] * 2


async def test_the_work_ends_when_its_last_caller_leaves():
    endpoint, _ = await quick(stub := model(seconds=0.001))
    async with nothing_left():
        callers = arrive(endpoint, rows_of(1, 2))
        callers[0].leave()
        assert (await outcomes(callers))[1] == [[2, 2]]
        callers = arrive(endpoint, rows_of(1, 2))
        await asyncio.sleep(0.0005)
        for caller in callers:
            caller.leave()
        assert await outcomes(callers) == [None, None]
    assert stub.cancelled == 1


async def test_a_bundle_that_is_cut_to_fill_a_batch_keeps_its_place():
    endpoint, _ = await quick(stub := model(seconds=0.001, max_rows=4))
    callers = arrive(endpoint, [request([[0, 0]] * 3), *rows_of(*range(1, 13))])
    await outcomes(callers)
    assert [row[0] for batch in stub.batches for row in batch] == [0, 0, 0, *range(1, 13)]


async def test_requests_to_a_slow_model_keep_their_own_places():
    endpoint, sizes = await quick(model(seconds=1))
    assert await outcomes(arrive(endpoint, rows_of(1, 2))) == [[[1, 1]], [[2, 2]]]
    assert sizes == [1, 1]


QUORUM = {"combine": {"method": "mean", "minMembers": 1}}


async def answers_and_absent(callers):
    found = await outcomes(callers)
    absent = [caller.outcome.result().parameters.get("missing_members") for caller in callers]
    return [(rows[0][0], member) for rows, member in zip(found, absent, strict=True)]


@pytest.mark.parametrize("error", [ValueError, UnavailableError])
async def test_only_the_request_that_fails_a_member_goes_without_it(error):
    def picky(x):
        if (x == 13).any():
            raise error("no")
        return x * 3

    endpoint, sizes = await quick(a := model(picky, seconds=0.001), spec=QUORUM, b=model(seconds=0.001))
    assert await answers_and_absent(arrive(endpoint, rows_of(1, 2))) == [(2, None), (4, None)]
    assert await answers_and_absent(arrive(endpoint, rows_of(1, 13, 3))) == [(2, None), (13, "a"), (6, None)]
    assert sizes == [2, 3, 1, 1, 1]
    assert sum([13, 13] in batch for batch in a.batches) == 2


@pytest.mark.parametrize("error", [ValueError, UnavailableError, OverloadedError])
async def test_while_a_member_is_down_requests_are_not_run_twice(error):
    endpoint, sizes = await quick(a := model(seconds=0.001), spec=QUORUM, b=model(seconds=0.001))
    working = a.function

    def down(x):
        raise error("no")

    for a.function, absent, pause in ((down, "a", 1), (down, "a", 10), (working, None, 0)):
        assert await answers_and_absent(arrive(endpoint, rows_of(1, 2))) == [(1, absent), (2, absent)]
        await asyncio.sleep(pause)
    assert sizes == [2, 1, 1, 1, 1, 2]


async def test_a_member_that_is_late_for_a_bundle_is_not_waited_for_twice():
    steps = [{"name": "a", "model": "a", "timeout": "100ms"}, {"name": "b", "model": "b"}]
    steps += [{"name": "both", "combine": {"of": ["a", "b"], **QUORUM["combine"]}}]
    endpoint, sizes = await quick(a := model(seconds=0.001), spec={"steps": steps}, b=model(seconds=0.001))
    a.seconds, started = 5, now()
    assert await answers_and_absent(arrive(endpoint, rows_of(1, 2))) == [(1, "a"), (2, "a")]
    assert (sizes, now() - started) == ([2], pytest.approx(0.1))


async def test_a_bundle_fits_one_pass_of_every_member():
    endpoint, sizes = await quick(model(seconds=0.001, max_rows=2), spec=QUORUM, b=model(seconds=0.001))
    await outcomes(arrive(endpoint, rows_of(*range(5))))
    assert sizes == [2, 2, 1]


async def test_in_a_cascade_no_request_waits_for_a_step_that_it_skips():
    steps = [{"name": "a", "model": "a"}, {"name": "b", "model": "b", "when": {"tensor": "a", "maxBelow": 5}}]
    steps += [{"name": "best", "combine": {"method": "fallback", "of": ["b", "a"]}}]
    endpoint, _ = await quick(model(seconds=0.001), spec={"steps": steps}, b=(b := model(seconds=0.001)))
    b.seconds, started = 5, now()
    hard, easy = arrive(endpoint, rows_of(1, 9))
    assert (await outcomes([easy]), now() - started) == ([[[9, 9]]], pytest.approx(0.001))
    await hard.outcome


def test_over_real_connections_each_gets_its_own_answer_though_one_hangs_up():
    with serve(service({"models": [python_model("a", "predict = lambda x: x * 2")]})) as served:
        connections = [connect(served) for _ in range(20)]
        for connection in connections * 3:
            connection.sendall(test_lane.request("plain", 0))
            assert test_lane.reply_in(connection.makefile("rb"))[0] == 200
        served.process.send_signal(signal.SIGSTOP)  # so that it finds them all at once
        for number, connection in enumerate(connections):
            connection.sendall(test_lane.request("plain", number))
        connections[0].close()
        served.process.send_signal(signal.SIGCONT)
        for number, connection in enumerate(connections[1:], 1):
            with connection, connection.makefile("rb") as stream:
                (output,) = test_lane.reply_in(stream)[2]["outputs"]
            assert (output["shape"], output["data"]) == ([1, 2], [2 * number] * 2)
        assert served.metric("ensemble_in_flight_bytes") == 0
