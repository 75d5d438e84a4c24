"""Health and reflection, called with the clients from grpcio's own packages."""

import queue
import signal

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.serving import eventually, python_model, serve, service

INFERENCE = "inference.GRPCInferenceService"
LIST = ServerReflectionRequest(list_services="")


def code_of(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as raised:
        call(*arguments, **options)
    return raised.value.code()


@pytest.mark.parametrize("name", ["", INFERENCE])
def test_the_server_and_its_inference_service_are_serving(channel, name):
    health, request = HealthStub(channel), HealthCheckRequest(service=name)
    assert health.Check(request).status == HealthCheckResponse.SERVING
    watch = health.Watch(request)
    assert next(watch).status == HealthCheckResponse.SERVING
    watch.cancel()


def test_an_unknown_service_is_not_found_and_can_still_be_watched(channel):
    health, request = HealthStub(channel), HealthCheckRequest(service="nobody")
    assert code_of(health.Check, request) == StatusCode.NOT_FOUND
    watch = health.Watch(request)
    assert next(watch).status == HealthCheckResponse.SERVICE_UNKNOWN
    assert watch.cancel()  # it was still open


@pytest.mark.parametrize(
    ("method", "data"),
    [
        ("grpc.health.v1.Health/Check", b"\xff"),
        ("grpc.health.v1.Health/Watch", HealthCheckRequest(service="x" * 2000).SerializeToString()),
        ("grpc.reflection.v1.ServerReflection/ServerReflectionInfo", b"\xff"),
    ],
    ids=["check", "watch", "reflection"],
)
def test_a_bad_message_is_an_invalid_argument(channel, method, data):
    assert channel.unary_stream(f"/{method}")(data).code() == StatusCode.INVALID_ARGUMENT


def test_a_client_with_no_proto_files_finds_every_service_and_calls_one(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    pool = DescriptorPool(database)
    services = {name: pool.FindServiceByName(name) for name in database.get_services()}
    assert set(services) == {INFERENCE, "grpc.health.v1.Health", "grpc.reflection.v1alpha.ServerReflection"}
    method = services[INFERENCE].methods_by_name["ModelMetadata"]
    request = GetMessageClass(method.input_type)(name="test")
    reply = channel.unary_unary(f"/{INFERENCE}/{method.name}")(request.SerializeToString())
    assert GetMessageClass(method.output_type).FromString(reply).name == "test"
    for method in services[INFERENCE].methods:
        call = channel.unary_stream(f"/{INFERENCE}/{method.name}")(b"")
        try:
            assert list(call), method.name
        except grpc.RpcError:
            assert call.code() == StatusCode.NOT_FOUND, method.name  # no model was named


@pytest.mark.parametrize(
    ("symbol", "found"),
    [
        (f"{INFERENCE}.ModelInfer", True),
        ("grpc.health.v1.Health.Watch", True),
        ("inference.ModelInferRequest", True),
        (f"{INFERENCE}.Nothing", False),
        ("nothing", False),
        ("", False),
    ],
)
def test_reflection_finds_the_file_of_a_method_or_a_message(channel, symbol, found):
    request = ServerReflectionRequest(file_containing_symbol=symbol)
    (reply,) = ServerReflectionStub(channel).ServerReflectionInfo(iter([request]))
    assert bool(reply.file_descriptor_response.file_descriptor_proto) == found
    assert reply.error_response.error_code == (0 if found else StatusCode.NOT_FOUND.value[0])


def test_reflection_answers_under_its_v1_name_too(channel):
    call = channel.unary_stream("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo")
    (reply,) = map(ServerReflectionResponse.FromString, call(LIST.SerializeToString()))
    assert INFERENCE in [found.name for found in reply.list_services_response.service]


def test_open_streams_lose_a_removed_key_hear_of_a_drain_and_do_not_hold_up_the_stop(tmp_path):
    # The model registers tritonclient's `inference.*` messages in the router's own process.
    model = python_model("a", "import tritonclient.grpc\npredict = lambda x: x * 2")
    secret = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "keys"},
        "stringData": {"old": "old-key", "new": "new-key"},
    }
    guarded = service({"models": [model], "auth": {"secretName": "keys"}, "timeout": "1h"})
    old, new = ([("authorization", f"Bearer {key}")] for key in ("old-key", "new-key"))
    infer = service_pb2.ModelInferRequest(model_name="test", raw_input_contents=[bytes(8)])
    infer.inputs.add(name="x", datatype="FP32", shape=[1, 2])
    with (
        serve([guarded, secret], env={"TMPDIR": str(tmp_path)}) as served,
        grpc.insecure_channel(served.grpc) as channel,
    ):
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        reflect = ServerReflectionStub(channel).ServerReflectionInfo
        assert code_of(next, reflect(iter([LIST]))) == StatusCode.UNAUTHENTICATED
        health = HealthStub(channel)
        watch = health.Watch(HealthCheckRequest())
        assert next(watch).status == HealthCheckResponse.SERVING

        streams = []
        for key in (old, new):
            for method, request in ((stub.ModelStreamInfer, infer), (reflect, LIST)):
                requests = queue.Queue()
                requests.put(request)
                replies = method(iter(requests.get, None), metadata=key)
                streams.append((key, request, requests, replies, next(replies)))
        assert streams[0][-1].infer_response.raw_output_contents == [bytes(8)]

        (file,) = tmp_path.glob("*/secret/keys/old")
        file.unlink()
        eventually(lambda: stub.ModelInfer.future(infer, metadata=old).code() == StatusCode.UNAUTHENTICATED)
        for key, request, requests, replies, first in streams:
            requests.put(request)
            if key is old:
                assert code_of(next, replies) == StatusCode.UNAUTHENTICATED
            else:
                assert next(replies) == first

        served.process.send_signal(signal.SIGTERM)
        assert next(watch).status == HealthCheckResponse.NOT_SERVING
        assert code_of(next, watch) == StatusCode.UNAVAILABLE
        assert served.process.wait(30) == 0
        assert "Traceback" not in served.log
        for _, _, requests, _, _ in streams:
            requests.put(None)
