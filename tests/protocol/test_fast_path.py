"""However requests are cut into packets and mixed on a connection, each gets its own answer, in order."""

import http.client
import json
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.faults.sockets import connect, read_to_end
from tests.serving import python_model, serve, service

KINDS = ("plain", "plain", "plain", "lower case", "chunked", "large", "wrong", "metadata", "h2c")


@pytest.fixture(scope="module")
def served():
    with serve(service({"models": [python_model("a", "predict = lambda x: x * 2")]})) as served:
        yield served


def request(kind, number, headers=""):
    if kind == "metadata":
        return b"GET /v2/models/test HTTP/1.1\r\nHost: localhost\r\n\r\n"
    shape = [2] if kind == "wrong" else [1, 2]
    body = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": shape, "data": [number] * 2}]})
    body += " " * 100_000 * (kind == "large")
    head = f"POST /v2/models/test/infer HTTP/1.1\r\nHost: localhost\r\n{headers}"
    if kind == "h2c":  # which Java's HttpClient asks for by default
        head += "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
    if kind == "chunked":
        return f"{head}Transfer-Encoding: chunked\r\n\r\n{len(body):x}\r\n{body}\r\n0\r\n\r\n".encode()
    length = "content-length" if kind == "lower case" else "Content-Length"
    return f"{head}{length}: {len(body)}\r\n\r\n{body}".encode()


def reply_in(stream):
    status = int(stream.readline().split()[1])
    headers = http.client.parse_headers(stream)
    return status, headers, json.loads(stream.read(int(headers["Content-Length"])))


def came_through_aiohttp(headers):
    """The two are meant to look alike from outside, and differ only in that aiohttp names itself."""
    return "aiohttp" in headers.get("Server", "")


bursts = st.tuples(
    st.lists(st.sampled_from(KINDS), min_size=1, max_size=3), st.lists(st.integers(1, 400), max_size=3)
)


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(st.lists(bursts, min_size=1, max_size=4))
def test_cut_and_pipelined_requests_of_every_kind_are_answered_in_order(served, traffic):
    with connect(served) as connection, connection.makefile("rb") as stream:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for burst, (kinds, cuts) in enumerate(traffic):
            data = b"".join(request(kind, 10 * burst + index) for index, kind in enumerate(kinds))
            for start, stop in zip([0, *sorted(cuts)], [*sorted(cuts), None], strict=True):
                connection.sendall(data[start:stop])
                served.http.get(f"{served.url}/v2/health/live")  # so the server has read that packet
            for index, kind in enumerate(kinds):
                status, _, answer = reply_in(stream)
                assert status == (400 if kind == "wrong" else 200)
                if kind not in ("wrong", "metadata"):
                    assert answer["outputs"][0]["data"] == [2 * (10 * burst + index)] * 2


def test_plain_requests_return_to_the_fast_path_after_another_kind(served):
    with connect(served) as connection, connection.makefile("rb") as stream:
        through_aiohttp = []
        for kind in ("plain", "metadata", "plain", "metadata", "wrong"):
            connection.sendall(request(kind, 1))
            through_aiohttp.append(came_through_aiohttp(reply_in(stream)[1]))
    assert through_aiohttp == [False, True, False, True, False]


@pytest.mark.parametrize(
    ("kinds", "cut"),
    [(["large"], 0), (["chunked"], 0), (["chunked"], -3), (["plain"], 20), (["plain", "large", "plain"], 0)],
)
def test_a_connection_returns_to_the_fast_path_however_its_last_requests_came(served, kinds, cut):
    data = b"".join(request(kind, 1) for kind in kinds)
    with connect(served) as connection, connection.makefile("rb") as stream:
        for piece in (data[:cut], data[cut:]):
            connection.sendall(piece)
            served.http.get(f"{served.url}/v2/health/live")  # so the server has read that packet
        assert [came_through_aiohttp(reply_in(stream)[1]) for _ in kinds] == [True] * len(kinds)
        connection.sendall(request("plain", 1))
        status, headers, _ = reply_in(stream)
    assert (status, came_through_aiohttp(headers)) == (200, False)


def test_requests_behind_one_that_asks_for_an_upgrade_are_answered(served):
    kinds = ["h2c", "plain", "h2c", "h2c", "large", "plain"]
    with connect(served) as connection, connection.makefile("rb") as stream:
        connection.sendall(b"".join(request(kind, number) for number, kind in enumerate(kinds)))
        assert [reply_in(stream)[2]["outputs"][0]["data"][0] for _ in kinds] == [0, 2, 4, 6, 8, 10]


def test_the_rest_of_a_refused_body_is_not_taken_for_a_request(served):
    inner = request("plain", 7)
    head = f"POST /nowhere HTTP/1.1\r\nHost: localhost\r\nContent-Length: {20_000 + len(inner)}\r\n\r\n"
    with connect(served) as connection, connection.makefile("rb") as stream:
        connection.sendall(head.encode() + bytes(20_000))
        assert reply_in(stream)[0] == 404
        connection.sendall(inner)
        served.http.get(f"{served.url}/v2/health/live")
        connection.sendall(request("plain", 1))
        assert reply_in(stream)[2]["outputs"][0]["data"] == [2, 2]


@pytest.mark.parametrize(
    "headers",
    [
        "",
        "Host:\r\n",
        "Host: localhost\r\nHost: localhost\r\n",
        "Host: elsewhere.test\r\nhost: localhost\r\n",
        "Host: localhost\r\nContent-Type: a/b\r\nContent-Type: a/b\r\n",
        "Host: localhost\r\nOrigin: http://elsewhere.test\r\nOrigin: http://localhost\r\n",
        "Host: localhost\r\nContent-Encoding: br\r\ncontent-encoding: identity\r\n",
        "Host: localhost\r\nFolded: a\r\n b\r\n",
        "Host: localhost\r\nSpace : a\r\n",
        "Host: localhost\r\nControl: a\x01\r\n",
        "Host: localhost\r\nSec-WebSocket-Key1: a\r\n",
        "Host: localhost \t\r\nEmpty:\r\nAccent: é\r\n",
        "Host: localhost\r\n" + "Again: a\r\n" * 200,
    ],
    ids=lambda headers: repr(headers[:50]),
)
def test_the_fast_path_and_aiohttp_give_a_head_the_same_status(served, headers):
    def status(kind):
        with connect(served) as connection, connection.makefile("rb") as stream:
            connection.sendall(request(kind, 1).replace(b"Host: localhost\r\n", headers.encode()))
            return stream.readline().split()[1]

    assert status("plain") == status("chunked")


@pytest.mark.parametrize("unfinished", [0, 20, -5], ids=["nothing", "half a head", "half a body"])
@pytest.mark.parametrize("kinds", [[kind] for kind in KINDS[3:]] + [["plain"], KINDS])
def test_a_caller_that_has_finished_sending_gets_every_answer_and_then_the_end(served, kinds, unfinished):
    with connect(served) as connection, connection.makefile("rb") as stream:
        connection.sendall(b"".join(request(kind, 1) for kind in kinds) + request("plain", 1)[:unfinished])
        connection.shutdown(socket.SHUT_WR)
        assert [reply_in(stream)[0] for _ in kinds] == [400 if kind == "wrong" else 200 for kind in kinds]
        assert stream.read() == b""


def test_each_request_is_judged_by_its_own_headers(served):
    with connect(served) as connection, connection.makefile("rb") as stream:
        for headers, status in (("", 200), ("Origin: http://elsewhere.test\r\n", 403), ("", 200)):
            connection.sendall(request("plain", 1, headers))
            assert reply_in(stream)[0] == status


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ("Connection: close\r\n", b" 200 "),
        ("Content-Length: 5\r\n", b" 400 "),
        ("content-length: 0\n\n", b" 400 "),
        ("Transfer-Encoding: chunked\r\n", b" 400 "),
        (f"Long: {'x' * 9000}\r\n", b" 400 "),
    ],
    ids=["close", "two lengths", "bare line ends", "a length and chunks", "a long header"],
)
def test_a_request_that_ends_its_connection_does_so_here_too(served, headers, status):
    connection = connect(served)
    connection.sendall(request("plain", 1, headers))
    assert status in read_to_end(connection).partition(b"\r\n")[0]
