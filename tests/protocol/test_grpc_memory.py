"""gRPC messages count against the bytes in flight while they arrive. The limits are made small here."""

import contextlib
import queue
import re
import socket
import sys
import threading
from collections import Counter
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub
from tritonclient.grpc import InferResult, service_pb2

from ensemble_runtime.limits import MIB
from tests.serving import eventually, python_model, serve, service

BUDGET, LONGEST = 64 * MIB, 32 * MIB
SERVER = f"""
import runpy
from ensemble_runtime import limits
limits.BYTES_IN_FLIGHT = {BUDGET}
limits.BYTES_KEPT_FOR_SMALL = 0
limits.BODY_BYTES = {LONGEST}
runpy.run_module("ensemblectl", run_name="__main__")
"""
INFER = "/inference.GRPCInferenceService/ModelInfer"
STREAM = "/inference.GRPCInferenceService/ModelStreamInfer"


@pytest.fixture(scope="module")
def small():
    shape = "UINT8 batch -1"
    models = [
        python_model("count", "predict = lambda x: x.sum(1, 'i8')", {"x": shape}, {"y": "INT64 batch"}),
        python_model("echo", "predict = lambda x: x", {"x": shape}, {"y": shape}, expose=True),
    ]
    manifest = service({"models": models, "steps": [{"name": "only", "model": "count"}]})
    with serve(manifest, command=(sys.executable, "-c", SERVER)) as served:
        yield served
        assert "Traceback" not in served.log and "internal error" not in served.log


def connect(address):
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
    return grpc.insecure_channel(address, options)


def ones(count, model="test"):
    request = service_pb2.ModelInferRequest(model_name=model, raw_input_contents=[b"\1" * count])
    request.inputs.add(name="x", datatype="UINT8", shape=[1, count])
    return request.SerializeToString()


def counted(answer):
    return InferResult(service_pb2.ModelInferResponse.FromString(answer)).as_numpy("y").item()


def counted_on_stream(answer):
    reply = service_pb2.ModelStreamInferResponse.FromString(answer)
    return reply.error_message or InferResult(reply.infer_response).as_numpy("y").item()


@contextlib.contextmanager
def stalling(served, resume, sent=np.inf, received=np.inf):
    """A channel through a relay, which waits for `resume` once so many bytes have been sent or received."""

    def copy(source, sink, allowed):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                allowed -= len(data)
                if allowed < 0:
                    resume.wait(60)
                sink.sendall(data)

    host, port = served.grpc.rsplit(":", 1)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection((host, int(port))) as server,
        connect(f"127.0.0.1:{listener.getsockname()[1]}") as channel,
    ):
        ready = grpc.channel_ready_future(channel)
        with listener.accept()[0] as client:
            threading.Thread(target=copy, args=(client, server, sent), daemon=True).start()
            threading.Thread(target=copy, args=(server, client, received), daemon=True).start()
            ready.result(30)
            yield channel


@pytest.mark.parametrize("method", [INFER, STREAM])
def test_messages_that_find_no_room_are_refused_before_they_have_arrived_and_harm_no_other(small, method):
    resume = threading.Event()
    refused = small.metric("ensemble_requests_total", outcome="overloaded")
    with contextlib.ExitStack() as stack:
        stack.callback(resume.set)
        other = stack.enter_context(connect(small.grpc))
        requests = queue.Queue()
        stack.callback(requests.put, None)
        idle = other.stream_stream(STREAM)(iter(requests.get, None))
        channels = [stack.enter_context(stalling(small, resume, sent=24 * MIB)) for _ in range(5)]
        calls = [channel.unary_stream(method)(ones(28 * MIB)) for channel in channels]

        eventually(lambda: small.metric("ensemble_requests_total", outcome="overloaded") == refused + 3, 20)
        assert counted(other.unary_unary(INFER)(ones(5))) == 5
        requests.put(ones(7))
        assert counted_on_stream(next(idle)) == 7

        resume.set()
        outcomes = Counter()
        for call in calls:
            try:
                (answer,) = call
                outcomes[counted(answer) if method == INFER else counted_on_stream(answer)] += 1
            except grpc.RpcError:
                outcomes[call.code()] += 1
        assert outcomes == {28 * MIB: 2, StatusCode.RESOURCE_EXHAUSTED: 3}
    eventually(lambda: small.metric("ensemble_in_flight_bytes") == 0, 10)


@pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Gzip])
def test_a_flood_on_one_connection_takes_far_less_memory_than_its_messages(small, compression):
    process = Path(f"/proc/{small.process.pid}")

    def peak():
        return int(re.findall(r"VmHWM:\s+(\d+)", (process / "status").read_text())[0]) * 1024

    (process / "clear_refs").write_text("5")  # which resets the peak
    before = peak()
    size, count = 24 * MIB, 32
    request = ones(size)
    with connect(small.grpc) as channel:
        calls = [channel.unary_unary(INFER).future(request, compression=compression) for _ in range(count)]
        outcomes = {call.code() if call.exception() else counted(call.result()) for call in calls}
        assert size in outcomes and outcomes <= {size, StatusCode.RESOURCE_EXHAUSTED}
        assert peak() - before < size * count / 2
        assert counted(channel.unary_unary(INFER)(request, compression=compression)) == size


def test_a_stream_of_large_messages_waits_for_room_and_is_not_refused(small):
    with connect(small.grpc) as channel:
        answers = channel.stream_stream(STREAM)(iter([ones(28 * MIB)] * 5))
        assert [counted_on_stream(answer) for answer in answers] == [28 * MIB] * 5


def test_an_answer_counts_until_its_caller_has_read_it(small):
    resume = threading.Event()
    answered = small.metric("ensemble_requests_total", model="echo", outcome="ok")
    with stalling(small, resume, received=MIB) as channel:
        call = channel.unary_unary(INFER).future(ones(28 * MIB, "echo"))
        eventually(lambda: small.metric("ensemble_requests_total", model="echo", outcome="ok") > answered, 20)
        held = small.metric("ensemble_in_flight_bytes")
        resume.set()
        assert held > 28 * MIB
        assert len(call.result()) == held
    eventually(lambda: small.metric("ensemble_in_flight_bytes") == 0, 10)


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_every_kind_of_call_may_be_compressed(small, compression):
    sizes = [3, 1000, 2**16, 3 * MIB, 1000]
    with grpc.insecure_channel(small.grpc, compression=compression) as channel:
        assert [counted(channel.unary_unary(INFER)(ones(size))) for size in sizes] == sizes
        assert [*map(counted_on_stream, channel.stream_stream(STREAM)(map(ones, sizes)))] == sizes
        told = HealthStub(channel).Check.future(HealthCheckRequest(service="x" * 500))
        assert told.code() == StatusCode.NOT_FOUND and "xxxx" in told.details()
        told = HealthStub(channel).Check.future(HealthCheckRequest(service="x" * MIB))
        assert told.code() == StatusCode.RESOURCE_EXHAUSTED and "once decompressed" in told.details()
