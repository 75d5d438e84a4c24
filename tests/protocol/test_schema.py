"""Our message definitions against Triton's, in one process."""

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from tritonclient.grpc import model_config_pb2, service_pb2

from ensemble_runtime.protocol.schema import message

SERVED = [
    "ServerLiveResponse", "ServerReadyResponse", "ModelReadyResponse", "ServerMetadataResponse",
    "ModelMetadataResponse", "ModelConfigResponse", "ModelStatisticsResponse", "RepositoryIndexResponse",
    "ModelInferRequest", "ModelStreamInferResponse", "ModelReadyRequest", "ModelMetadataRequest",
    "ModelConfigRequest", "ModelStatisticsRequest",
]  # fmt: skip


def fields_of(descriptor, path=""):
    for field in descriptor.fields:
        values = field.enum_type and tuple((value.name, value.number) for value in field.enum_type.values)
        yield (
            f"{path}.{field.name}",
            field.number,
            field.type,
            field.is_repeated,
            bool(field.containing_oneof),
            values,
        )
        if field.message_type:
            yield from fields_of(field.message_type, f"{path}.{field.name}")


@pytest.mark.parametrize("name", SERVED)
def test_every_field_of_ours_is_one_of_tritons(name):
    ours, theirs = (set(fields_of(kind.DESCRIPTOR)) for kind in (message(name), getattr(service_pb2, name)))
    assert ours
    assert ours <= theirs


def test_every_method_of_ours_is_one_of_tritons():
    def methods(file):
        (service,) = FileDescriptorProto.FromString(file.serialized_pb).service
        return {
            (m.name, m.input_type, m.output_type, m.client_streaming, m.server_streaming)
            for m in service.method
        }

    assert methods(message("ModelInferRequest").DESCRIPTOR.file) < methods(service_pb2.DESCRIPTOR)


def test_the_model_configuration_has_all_of_tritons_fields():
    ours, theirs = (
        set(fields_of(k.DESCRIPTOR)) for k in (message("ModelConfig"), model_config_pb2.ModelConfig)
    )
    assert ours == theirs
