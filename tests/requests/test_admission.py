"""Through every transport, each request is counted once, as its caller saw it end, and frees its bytes."""

import contextlib
import json
import subprocess
import sys
import threading
from collections import Counter
from http.client import HTTPResponse
from types import SimpleNamespace
from typing import NamedTuple

import grpc
import httpx
import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc import service_pb2

from ensemble_runtime import limits
from ensemble_runtime.errors import BY_STATUS
from ensemble_runtime.spec.placement import config_of, pods_of
from ensemble_runtime.spec.service import EnsembleService
from tests.faults.sockets import start_request
from tests.serving import eventually, python_model, service

KEY = "the-right-key"
RAISE, WAIT, NAN = 1001, 1002, 1003
MODEL = f"""
import asyncio
import numpy as np
async def predict(x):
    assert x.max() != {RAISE}, "unlucky"
    if x.max() == {WAIT}:
        await asyncio.sleep(60)
    return np.where(x == {NAN}, np.nan, x)
"""
BUDGET = 2 * limits.MIB
LONGEST = limits.MIB // 2
SERVER = f"""
import runpy
from ensemble_runtime import limits
limits.BYTES_IN_FLIGHT = {BUDGET}
limits.BYTES_KEPT_FOR_SMALL = 0
limits.BODY_BYTES = {LONGEST}
runpy.run_module("ensemble_runtime.server", run_name="__main__")
"""


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    """It serves `wide` and `narrow`. The service itself is never ready, because its model has no replica."""
    folder = tmp_path_factory.mktemp("router")
    (folder / "keys").mkdir()
    (folder / "keys/key").write_text(KEY)
    inside = {"colocateWith": "router", "expose": True, "instances": 1}
    models = [
        python_model("absent", MODEL),
        python_model("wide", MODEL, batching={"maxBatchSize": 1, "maxQueuedRows": 100}, **inside),
        python_model("narrow", MODEL, batching={"maxBatchSize": 1, "maxQueuedRows": 1}, **inside),
    ]
    whole = EnsembleService.model_validate(
        service({"models": models, "steps": [{"name": "only", "model": "absent"}]})
    )
    config = config_of(whole, pods_of(whole)[-1], lambda _: []).written()
    config |= {"host": "127.0.0.1", "port": 0, "grpcPort": 0, "keys": str(folder / "keys")}
    (folder / "config").write_text(json.dumps(config))
    with contextlib.ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen([sys.executable, "-c", SERVER, folder / "config"]))
        stack.callback(process.kill)

        def both_ports():
            listening = [c for c in psutil.Process(process.pid).net_connections() if c.status == "LISTEN"]
            return len(listening) == 2 and [c.laddr.port for c in sorted(listening)]  # oldest first

        http_port, grpc_port = eventually(both_ports)
        url = f"http://127.0.0.1:{http_port}"
        http = stack.enter_context(httpx.Client(base_url=url, trust_env=False))
        eventually(lambda: http.get("/v2/models/wide", headers={"Authorization": f"Bearer {KEY}"}).is_success)
        channel = grpc.insecure_channel(f"127.0.0.1:{grpc_port}", [("grpc.enable_http_proxy", 0)])
        yield SimpleNamespace(url=url, http=http, channel=stack.enter_context(channel))


def samples(router, name):
    families = text_string_to_metric_families(router.http.get("/metrics").text)
    return [sample for family in families for sample in family.samples if sample.name == f"ensemble_{name}"]


def total(router, name):
    return sum(sample.value for sample in samples(router, name))


def counts(router):
    found = samples(router, "requests_total")
    return Counter({(s.labels["model"], s.labels["outcome"]): s.value for s in found})


@contextlib.contextmanager
def counted(router, model, outcome):
    """The block must add just this request to the counts, and leave no bytes charged."""
    before = counts(router)
    held = total(router, "in_flight_bytes")
    yield
    eventually(lambda: counts(router) != before, 5)
    eventually(lambda: total(router, "in_flight_bytes") == held, 5)
    assert counts(router) - before == {(model, outcome): 1}


class Ask(NamedTuple):
    rows: tuple[int, ...] = (1,)  # a value for each
    model: str = "wide"
    key: str = KEY
    width: int = 2
    timeout: int = 0  # in microseconds
    body: bytes | None = None  # in place of a proper one
    headers: str = ""

    @property
    def x(self):
        return np.float32(self.rows)[:, None].repeat(self.width, axis=1)


class Seen(NamedTuple):
    outcome: str | None  # None where an error has only its text
    text: str = ""
    slices: int = 0  # that came before the end of a stream


class FastPath:
    action = "infer"

    def __init__(self, router, ask, length=None):
        tensor = {"name": "x", "datatype": "FP32", "shape": ask.x.shape, "data": ask.x.ravel().tolist()}
        body = ask.body or json.dumps({"inputs": [tensor], "parameters": {"timeout": ask.timeout}}).encode()
        headers = f"Authorization: Bearer {ask.key}\r\n{ask.headers}"
        self._connection = start_request(router, body, length, ask.model, self.action, headers)

    def seen(self):
        with self._connection, HTTPResponse(self._connection) as reply:
            reply.begin()
            body = reply.read()
        if reply.status != 200:
            return Seen(BY_STATUS[reply.status].kind, json.loads(body)["error"])
        events = [json.loads(event) for event in body.split(b"data: ")[1:]]
        if events and "error" in events[-1]:
            return Seen(BY_STATUS[events[-1]["status"]].kind, events[-1]["error"], len(events) - 1)
        return Seen("ok")

    def leave(self):
        self._connection.close()


class Aiohttp(FastPath):
    action = "versions/1/infer"  # the fast path takes no version


class HttpStream(FastPath):
    action = "infer_stream"


OUTCOME_OF_CODE = {
    grpc.StatusCode.INVALID_ARGUMENT: "invalid",
    grpc.StatusCode.UNAUTHENTICATED: "invalid",
    grpc.StatusCode.NOT_FOUND: "invalid",
    grpc.StatusCode.RESOURCE_EXHAUSTED: "overloaded",
    grpc.StatusCode.UNAVAILABLE: "unavailable",
    grpc.StatusCode.DEADLINE_EXCEEDED: "deadline",
    grpc.StatusCode.INTERNAL: "model",
}


def message_of(ask):
    request = service_pb2.ModelInferRequest(model_name=ask.model, raw_input_contents=[ask.x.tobytes()])
    request.inputs.add(name="x", datatype="FP32", shape=ask.x.shape)
    request.parameters["timeout"].int64_param = ask.timeout
    return ask.body or request.SerializeToString()


class Grpc:
    method = "ModelInfer"

    def __init__(self, router, ask, seconds=None, messages=None):
        self._call = router.channel.stream_stream(f"/inference.GRPCInferenceService/{self.method}")(
            messages or iter([message_of(ask)]), seconds, [("authorization", f"Bearer {ask.key}")]
        )

    def seen(self):
        try:
            return self._judge(list(self._call))
        except grpc.RpcError as error:
            # grpcio itself refuses a message that is too long, with the code of an overload.
            is_too_long = "larger than max" in error.details()
            return Seen("invalid" if is_too_long else OUTCOME_OF_CODE[error.code()], error.details())

    def _judge(self, replies):
        assert len(replies) == 1
        return Seen("ok")

    def leave(self):
        self._call.cancel()


class GrpcStream(Grpc):
    method = "ModelStreamInfer"

    def _judge(self, replies):
        text = service_pb2.ModelStreamInferResponse.FromString(replies[-1]).error_message
        return Seen(None, text, len(replies) - 1) if text else Seen("ok")


HTTP = [FastPath, Aiohttp, HttpStream]
GRPC = [Grpc, GrpcStream]
every_transport = pytest.mark.parametrize("transport", HTTP + GRPC)


def check(router, transport, ask, outcome, says, counted_for=None):
    with counted(router, counted_for or ask.model, outcome):
        seen = transport(router, ask).seen()
        assert seen.outcome in (outcome, None) and says in seen.text, seen
    assert seen.outcome or outcome != "ok"
    return seen


@every_transport
@pytest.mark.parametrize(
    ("ask", "outcome", "says"),
    [
        pytest.param(Ask(), "ok", "", id="one row"),
        pytest.param(Ask(rows=(1, 2, 3)), "ok", "", id="several passes"),
        pytest.param(Ask(model="test"), "unavailable", "not ready", id="not ready"),
        pytest.param(Ask(width=3), "invalid", "expected FP32 [batch, 2]", id="wrong shape"),
        pytest.param(Ask(rows=(RAISE,)), "model", "unlucky", id="model error"),
        pytest.param(Ask(rows=(WAIT,), timeout=20_000), "deadline", "`timeout`", id="deadline"),
    ],
)
def test_a_request_is_counted_as_its_caller_saw_it_end(router, transport, ask, outcome, says):
    check(router, transport, ask, outcome, says)


@every_transport
@pytest.mark.parametrize(
    ("ask", "says"),
    [
        pytest.param(Ask(key="a-wrong-key"), "valid key", id="wrong key"),
        pytest.param(Ask(model="other"), "unknown model", id="unknown model"),
        pytest.param(Ask(body=b"\xff\xff"), "", id="malformed"),
    ],
)
def test_a_refusal_counts_for_the_service_unless_a_model_of_it_is_known(router, transport, ask, says):
    is_known = transport in HTTP and ask.model == "wide"  # gRPC names it in the message
    check(router, transport, ask, "invalid", says, counted_for="wide" if is_known else "test")


@pytest.mark.parametrize(
    "transport", [*HTTP, Grpc]
)  # on a stream, grpcio shows it as the end of the messages
def test_a_request_that_is_too_large_is_invalid(router, transport):
    ask = Ask(body=bytes(LONGEST + 1))
    check(router, transport, ask, "invalid", "larger than", "wide" if transport in HTTP else "test")


@pytest.mark.parametrize("transport", HTTP)
def test_a_call_from_another_origin_is_counted(router, transport):
    check(router, transport, Ask(headers="Origin: http://elsewhere.test\r\n"), "invalid", "another origin")


@every_transport
def test_a_nan_is_a_failure_only_where_the_answer_is_json(router, transport):
    outcome, says = ("invalid", "NaN") if transport in HTTP else ("ok", "")
    check(router, transport, Ask(rows=(NAN,)), outcome, says)


@pytest.mark.parametrize(
    ("transport", "last", "outcome", "says"),
    [
        (HttpStream, RAISE, "model", "unlucky"),
        (HttpStream, NAN, "invalid", "NaN"),
        (GrpcStream, RAISE, "model", "unlucky"),
    ],
)
def test_a_stream_that_fails_midway_is_one_failure(router, transport, last, outcome, says):
    assert check(router, transport, Ask(rows=(1, 1, 1, 1, last)), outcome, says).slices > 0


@contextlib.contextmanager
def waiting(router, ask, count):
    """So many requests are in flight during the block."""
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.callback(FastPath(router, ask).leave)
        eventually(lambda: total(router, "in_flight_bytes") // limits.REQUEST_OVERHEAD_BYTES == count, 5)
        eventually(lambda: total(router, "queued_rows"), 5)
        yield
    eventually(lambda: total(router, "in_flight_bytes") == 0, 5)


def test_a_refusal_for_want_of_bytes_is_counted(router):
    with waiting(router, Ask(rows=(WAIT,)), BUDGET // limits.REQUEST_OVERHEAD_BYTES - 1):
        for transport in HTTP + GRPC:
            check(router, transport, Ask(), "overloaded", "as many requests as it can")


def test_a_refusal_by_a_full_queue_is_counted(router):
    with waiting(router, Ask(rows=(WAIT,) * 10, model="narrow"), 1):
        for transport in HTTP + GRPC:
            check(router, transport, Ask(model="narrow"), "overloaded", "the queue is full")


@every_transport
@pytest.mark.parametrize("rows", [(WAIT,), (1, WAIT)], ids=["at once", "after a pass"])
def test_a_caller_that_leaves_is_counted_as_cancelled(router, transport, rows):
    with counted(router, "wide", "cancelled"):
        call = transport(router, Ask(rows=rows))
        eventually(lambda: total(router, "in_flight_bytes"))
        call.leave()


@pytest.mark.parametrize("transport", HTTP)
def test_a_caller_that_leaves_during_its_upload_is_counted_as_cancelled(router, transport):
    with counted(router, "wide", "cancelled"):
        call = transport(router, Ask(), length=100_000)
        eventually(lambda: total(router, "in_flight_bytes"))
        call.leave()


@pytest.mark.parametrize("transport", GRPC)
def test_a_deadline_that_the_grpc_client_enforces_is_a_deadline_and_not_a_cancellation(router, transport):
    """The client's timer and the server's race, so there are several calls."""
    for _ in range(3):
        with counted(router, "wide", "deadline"):
            seen = transport(router, Ask(rows=(WAIT,)), seconds=0.2).seen()
        assert seen.outcome in ("deadline", None) and "deadline" in seen.text.lower(), seen


def test_a_grpc_caller_that_leaves_long_before_its_deadline_is_counted_as_cancelled(router):
    with counted(router, "wide", "cancelled"):
        call = Grpc(router, Ask(rows=(WAIT,)), seconds=60)
        eventually(lambda: total(router, "in_flight_bytes"))
        call.leave()


def test_a_grpc_deadline_that_passes_before_the_message_has_come_is_a_deadline(router):
    over = threading.Event()
    with contextlib.ExitStack() as stack, counted(router, "test", "deadline"):
        stack.callback(over.set)
        assert Grpc(router, Ask(), seconds=0.2, messages=iter(over.wait, True)).seen().outcome == "deadline"


def test_each_request_of_a_grpc_stream_is_counted_by_itself(router):
    before = counts(router)
    asks = [Ask(), Ask(rows=(RAISE,)), Ask(model="other"), Ask()]
    assert GrpcStream(router, Ask(), messages=map(message_of, asks)).seen().outcome == "ok"
    assert counts(router) - before == {("wide", "ok"): 2, ("wide", "model"): 1, ("test", "invalid"): 1}
