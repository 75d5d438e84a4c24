"""While its request is computed, a caller closes its sending side, or the whole connection."""

import json
import socket
from http.client import HTTPResponse

import pytest

from tests.faults.sockets import start_request
from tests.serving import eventually

# The first goes through the fast path, and the others through aiohttp.
WAYS = {
    "plain": {},
    "closing": {"headers": "Connection: close\r\n"},
    "expecting": {"headers": "Expect: 100-continue\r\n"},
    "stream": {"action": "infer_stream"},
}


def start_waiting(served, folder, way):
    tensor = {"name": "folder", "datatype": "BYTES", "shape": [1], "data": [str(folder)]}
    connection = start_request(served, json.dumps({"inputs": [tensor]}).encode(), model="gate", **WAYS[way])
    eventually((folder / "entered").exists)
    return connection


@pytest.mark.parametrize("way", WAYS)
def test_a_caller_that_only_finished_sending_gets_its_answer(served, tmp_path, way):
    with start_waiting(served, tmp_path, way) as connection:
        connection.shutdown(socket.SHUT_WR)
        served.http.get(f"{served.url}/v2/health/live")  # so the server has seen that
        (tmp_path / "open").touch()
        with HTTPResponse(connection) as reply:
            reply.begin()
            assert reply.status == 200
            assert str(tmp_path).encode() in reply.read()
        assert connection.recv(1) == b""


@pytest.mark.parametrize("half_first", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_the_work_of_a_caller_that_has_gone_is_dropped(served, tmp_path, way, half_first):
    with start_waiting(served, tmp_path, way) as connection:
        if half_first:
            connection.shutdown(socket.SHUT_WR)
            served.http.get(f"{served.url}/v2/health/live")
    eventually((tmp_path / "cancelled").exists, 10)
    eventually(lambda: served.metric("ensemble_in_flight_bytes") == 0, 10)
