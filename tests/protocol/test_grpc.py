import queue
import signal
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc import StatusCode
from tritonclient.grpc import InferResult, service_pb2, service_pb2_grpc

from ensemble_runtime import limits
from tests.protocol.zoo import ROWS_A_PASS, zoo
from tests.serving import eventually, serve

INFER = "/inference.GRPCInferenceService/ModelInfer"


def request(model="test", datatype="FP32", shape=(1, 3), name="x", raw=(), id="", **contents):
    tensor = {"name": name, "datatype": datatype, "shape": shape, "contents": contents or None}
    return service_pb2.ModelInferRequest(model_name=model, inputs=[tensor], raw_input_contents=raw, id=id)


def rows(values, id=""):
    return request(shape=(len(values), 3), raw=[np.repeat(np.float32(values), 3).tobytes()], id=id)


def gate(folder, id=""):
    return request("gate", "BYTES", [1], "folder", id=id, bytes_contents=[bytes(folder)])


def failure(call, *arguments, **keywords):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **keywords)
    return caught.value.code(), caught.value.details()


@pytest.mark.parametrize(
    ("given", "told"),
    [
        (
            request(fp32_contents=[1, 2]),
            "'x': expected FP32 [1, 3], which is 3 values in fp32_contents, but 2",
        ),
        (request(fp64_contents=[1, 2, 3]), "but 3 in fp64_contents came"),
        (request(raw=[bytes(11)]), "'x': FP32 [1, 3] takes 12 bytes, but 11 came"),
        (request(raw=[bytes(12)], fp32_contents=[1, 2, 3]), "'x' has both"),
        (request(raw=[bytes(12)] * 2), "each of 1 inputs, but 2 came"),
        (request(datatype="FP64", raw=[bytes(24)]), "'x': expected FP32 [batch, 3], but got FP64 [1, 3]"),
        (request("int8", "INT8", (1, 1), int_contents=[300]), "'x': expected INT8, but 300"),
        (request("fp16", "FP16", (1, 1), fp32_contents=[1]), "1 values in raw_input_contents"),
        (request(datatype="FLOAT"), "unknown datatype 'FLOAT'"),
        (request(shape=(-1, 3)), "sizes of 0 or more"),
        (request(shape=(2**40, 3)), "at most 2,147,483,648 elements"),
        (request("bytes", "BYTES", (1, limits.STRINGS + 1), raw=[b""]), f"{limits.STRINGS:,}"),
        (request(shape=[1] * 33), "limit of 32"),
        (request(name="é" * 50_000, raw=[bytes(12)]), "unknown input"),
    ],
)
def test_a_malformed_request_is_invalid_argument_with_what_was_expected_and_what_came(stub, given, told):
    code, details = failure(stub.ModelInfer, given)
    assert code == StatusCode.INVALID_ARGUMENT
    assert told in details


@pytest.mark.parametrize(
    "data",
    [
        b"\xff",
        b"\x0a\x01\xff",
        b"\xff" * 50_000,
        b"\x3a\xff\xff\x7f" + bytes(50_000),
        b"\x2a\x00" * 10_000_000,
    ],
    ids=["cut short", "not UTF-8", "long noise", "a length past the end", "ten million empty tensors"],
)
def test_bytes_that_are_not_a_request_are_invalid_argument(channel, data):
    assert failure(channel.unary_unary(INFER), data)[0] == StatusCode.INVALID_ARGUMENT


def test_a_message_past_the_limit_once_decompressed_is_refused(channel):
    data = bytes(limits.BODY_BYTES + 1)
    code, _ = failure(channel.unary_unary(INFER), data, compression=grpc.Compression.Gzip)
    assert code == StatusCode.RESOURCE_EXHAUSTED


def test_typed_contents_past_their_limit_are_refused_with_the_way_round_it(stub):
    large = request(datatype="BYTES", shape=[1], bytes_contents=[bytes(limits.TYPED_BYTES)])
    code, text = failure(stub.ModelInfer, large)
    assert code == StatusCode.INVALID_ARGUMENT and "32 MiB; use raw_input_contents" in text


def test_each_kind_of_error_has_its_own_code(stub, tmp_path):
    assert failure(stub.ModelInfer, request("nobody"))[0] == StatusCode.NOT_FOUND
    assert failure(stub.ModelInfer, rows([13]))[0] == StatusCode.INTERNAL
    late = gate(tmp_path)
    late.parameters["timeout"].int64_param = 20_000
    assert failure(stub.ModelInfer, late)[0] == StatusCode.DEADLINE_EXCEEDED


@pytest.mark.parametrize("how", ["unary", "stream", "deadline"])
def test_work_stops_and_its_bytes_are_released_when_the_caller_leaves(served, stub, tmp_path, how):
    if how == "stream":
        call = stub.ModelStreamInfer(iter([gate(tmp_path)]))
    else:
        call = stub.ModelInfer.future(gate(tmp_path), timeout=1 if how == "deadline" else None)
    eventually((tmp_path / "entered").exists)
    if how != "deadline":
        assert served.metric("ensemble_in_flight_bytes") > 0
        call.cancel()
    eventually((tmp_path / "cancelled").exists, 10)
    eventually(lambda: served.metric("ensemble_in_flight_bytes") == 0, 10)


def test_a_stream_runs_its_requests_together_answers_in_order_and_outlives_an_error(stub, tmp_path):
    first, last = folders = tmp_path / "first", tmp_path / "last"
    for folder in folders:
        folder.mkdir()
    requests = [gate(first, "a"), rows([13], "b"), request("nobody", id="c"), rows([1], "d"), gate(last, "e")]
    replies = stub.ModelStreamInfer(iter(requests))
    (last / "open").touch()
    eventually((last / "entered").exists)
    (first / "open").touch()
    told = [(reply.infer_response.id, bool(reply.error_message)) for reply in replies]
    assert told == [("a", False), ("b", True), ("c", True), ("d", False), ("e", False)]


def test_a_request_of_several_passes_is_streamed_in_slices_and_ends_with_a_final_flag(stub):
    count = 2 * ROWS_A_PASS + 1
    *slices, last = (reply.infer_response for reply in stub.ModelStreamInfer(iter([rows(range(count))])))
    by_offset = {s.parameters["row_offset"].int64_param: InferResult(s).as_numpy("y")[:, 0] for s in slices}
    assert sorted(by_offset) == [0, ROWS_A_PASS, 2 * ROWS_A_PASS]
    assert all(part.tolist() == [2 * (at + i) for i in range(len(part))] for at, part in by_offset.items())
    assert [s.parameters["triton_final_response"].bool_param for s in (*slices, last)] == [False] * 3 + [True]


def test_only_the_router_loads_grpc_and_it_listens_on_loopback(served):
    def has_grpc(replica):
        return "cygrpc" in Path(f"/proc/{served.member(replica).pid}/maps").read_text()

    assert (has_grpc("router-0"), has_grpc("double-0")) == (True, False)
    listening = [c.laddr for c in served.member("router-0").net_connections() if c.status == "LISTEN"]
    assert len(listening) == 2
    assert all(address.ip.endswith("127.0.0.1") for address in listening)


def test_with_keys_only_the_probes_are_open_and_a_drain_finishes_the_calls_in_flight(tmp_path):
    secret = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "keys"},
        "stringData": {"k": "right"},
    }
    right, wrong = ([("authorization", f"Bearer {key}")] for key in ("right", "wrong"))
    with (
        serve([zoo(auth={"secretName": "keys"}), secret]) as served,
        grpc.insecure_channel(served.grpc) as channel,
    ):
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        assert stub.ServerLive(service_pb2.ServerLiveRequest()).live
        assert stub.ServerReady(service_pb2.ServerReadyRequest()).ready
        for method in service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods:
            if method.name not in ("ServerLive", "ServerReady"):
                call = channel.unary_unary(f"/inference.GRPCInferenceService/{method.name}")
                for metadata in (None, wrong):
                    code, _ = failure(call, b"", metadata=metadata)
                    assert code in (StatusCode.UNAUTHENTICATED, StatusCode.UNIMPLEMENTED), method.name

        (other := tmp_path / "other").mkdir()
        unary = stub.ModelInfer.future(gate(tmp_path), metadata=right)
        (requests := queue.Queue()).put(gate(other, "streamed"))
        stream = stub.ModelStreamInfer(iter(requests.get, None), metadata=right)
        eventually(lambda: (tmp_path / "entered").exists() and (other / "entered").exists())
        served.process.send_signal(signal.SIGINT)  # SIGTERM would first wait 25 s for these two calls

        def is_closed():
            try:
                stub.ServerLive(service_pb2.ServerLiveRequest())
            except grpc.RpcError:
                return True

        eventually(is_closed)
        (tmp_path / "open").touch()
        (other / "open").touch()
        assert InferResult(unary.result()).as_numpy("y").tolist() == [bytes(tmp_path)]
        assert next(stream).infer_response.id == "streamed"
        assert failure(next, stream)[0] == StatusCode.UNAVAILABLE
        requests.put(None)
        assert served.process.wait(30) == 0
