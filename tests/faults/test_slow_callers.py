"""Callers that are slow, idle or many cannot keep what the others need."""

import contextlib
import socket
from http.client import HTTPResponse

import psutil
import pytest

from benchmarks.chaos.load import ask, body_of, model, steady
from benchmarks.chaos.watch import MIB, resident_mib
from ensemble_runtime import limits
from tests.faults.sockets import LARGE, asking_for, connect, read_to_end, start_request
from tests.serving import eventually, serve, service


@pytest.fixture(scope="module")
def served():
    with serve(
        service({"models": [model(), LARGE], "steps": [{"name": "double", "model": "victim"}]})
    ) as served:
        yield served


def held(served):
    return served.metric("ensemble_in_flight_bytes")


def reply_on(connection):
    with HTTPResponse(connection) as reply:
        reply.begin()
        return reply.status, reply.read()


def test_an_idle_connection_does_not_keep_its_last_answer(served):
    before = resident_mib(served)
    with contextlib.ExitStack() as stack:
        for _ in range(6):
            connection = stack.enter_context(start_request(served, asking_for(40 * MIB), model="large"))
            assert reply_on(connection)[1].endswith(b"\1" * 40 * MIB)
        eventually(lambda: resident_mib(served) < before + 100, 10)


def test_callers_that_stall_are_cut_off_and_an_idle_one_is_not(served):
    """All at once, because each takes the real ten seconds."""
    idle = start_request(served, body_of(1))
    assert reply_on(idle)[0] == 200
    half_a_head = connect(served)
    half_a_head.sendall(b"POST /v2/models/test/infer HTTP/1.1\r\nHost: local")
    half_a_body = start_request(served, b'{"inputs":', length=1000)
    trickle = start_request(served, b" ", length=10**6)
    unread = [
        start_request(served, asking_for(20 * MIB), model="large", action=a)
        for a in ("infer", "infer_stream")
    ]
    eventually(lambda: held(served) > 40 * MIB)

    def trickled():
        with contextlib.suppress(OSError):
            trickle.send(b" ")
        assert ask(served.model_url) == "right"
        return held(served) == 0

    eventually(trickled)
    assert read_to_end(half_a_head) == b""
    assert all(len(read_to_end(connection)) < 20 * MIB for connection in unread)
    with half_a_body, trickle, idle:
        assert reply_on(half_a_body) == (400, b'{"error":"the body stalled after 10 bytes"}')
        assert b"the body stalled" in reply_on(trickle)[1]
        idle.sendall(b"GET /v2/health/live HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert reply_on(idle)[0] == 200


def test_large_uploads_cannot_take_the_room_of_small_requests(served):
    part = bytes(limits.BODY_BYTES - MIB)
    with steady(served.model_url, 1) as caller, contextlib.ExitStack() as stack:
        uploads = []
        for _ in range(limits.BYTES_IN_FLIGHT // limits.BODY_BYTES):
            uploads.append(stack.enter_context(start_request(served, part, length=limits.BODY_BYTES)))
            assert held(served) <= limits.BYTES_IN_FLIGHT - limits.BYTES_KEPT_FOR_SMALL + MIB
    assert list(caller.outcomes) == ["right"]
    eventually(lambda: held(served) == 0)


def test_idle_connections_make_way_before_the_descriptors_run_out(served):
    psutil.Process(served.process.pid).rlimit(psutil.RLIMIT_NOFILE, (200, 200))
    with contextlib.ExitStack() as stack:
        idle = []
        for _ in range(30):
            idle += [stack.enter_context(connect(served)) for _ in range(10)]
            assert ask(served.model_url) == "right"
        assert idle[0].recv(1) == b""
        idle[-1].setblocking(False)
        with pytest.raises(BlockingIOError):
            idle[-1].recv(1, socket.MSG_PEEK)
