"""Every datatype over every transport, written and read by code other than ours where there is any."""

import json

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import InferResult, service_pb2

from ensemble_runtime import Client
from ensemble_runtime.tensors import DTYPES, strings
from tests.protocol.zoo import assert_same, extremes

CONTENTS = {
    "BOOL": "bool", "INT8": "int", "INT16": "int", "INT32": "int", "INT64": "int64", "BYTES": "bytes",
    "UINT8": "uint", "UINT16": "uint", "UINT32": "uint", "UINT64": "uint64", "FP32": "fp32", "FP64": "fp64",
}  # fmt: skip


def json_request(datatype, array, nested=False):
    values = array if nested else array.ravel()
    data = (values.astype(float) if datatype == "BF16" else values).tolist()
    tensor = {"name": "x", "datatype": datatype, "shape": array.shape, "data": data}
    return json.dumps({"inputs": [tensor]}, default=bytes.decode)


def from_json(reply):
    (output,) = reply["outputs"]
    if output["datatype"] == "BYTES":
        return strings(output["data"], output["shape"])
    return np.array(output["data"], DTYPES[output["datatype"]]).reshape(output["shape"])


def flat_json(served, stub, datatype, array, nested=False):
    url = f"{served.url}/v2/models/{datatype.lower()}/infer"
    return from_json(served.http.post(url, content=json_request(datatype, array, nested)).json())


def nested_json(served, stub, datatype, array):
    return flat_json(served, stub, datatype, array, nested=True)


def events(served, stub, datatype, array):
    url = f"{served.url}/v2/models/{datatype.lower()}/infer_stream"
    first = served.http.post(url, content=json_request(datatype, array)).content.split(b"\n\n")[0]
    return from_json(json.loads(first.removeprefix(b"data: ")))


def triton(module, address, datatype, array):
    tensor = module.InferInput("x", list(array.shape), datatype)
    tensor.set_data_from_numpy(array)
    with module.InferenceServerClient(address) as client:
        return client.infer(datatype.lower(), [tensor]).as_numpy("y")


def binary(served, stub, datatype, array):
    return triton(tritonclient.http, served.url.removeprefix("http://"), datatype, array)


def grpc_raw(served, stub, datatype, array):
    return triton(tritonclient.grpc, served.grpc, datatype, array)


def grpc_typed(served, stub, datatype, array):
    contents = {f"{CONTENTS[datatype]}_contents": array.ravel().tolist()}
    tensor = {"name": "x", "datatype": datatype, "shape": array.shape, "contents": contents}
    request = service_pb2.ModelInferRequest(model_name=datatype.lower(), inputs=[tensor])
    return InferResult(stub.ModelInfer(request)).as_numpy("y")


def grpc_stream(served, stub, datatype, array):
    tensor = tritonclient.grpc.InferInput("x", list(array.shape), datatype).set_data_from_numpy(array)
    request = service_pb2.ModelInferRequest(
        model_name=datatype.lower(), inputs=[tensor._get_tensor()], raw_input_contents=[tensor._get_content()]
    )
    (reply,) = stub.ModelStreamInfer(iter([request]))
    return InferResult(reply.infer_response).as_numpy("y")


def our_client(served, stub, datatype, array):
    with Client(served.url) as client:
        return client.infer(datatype.lower(), {"x": array})["y"]


def our_stream(served, stub, datatype, array):
    with Client(served.url) as client:
        (only,) = client.stream(datatype.lower(), {"x": array})
    return only["y"]


BINARY = [binary, grpc_raw, grpc_stream, our_client, our_stream]


@pytest.mark.parametrize("transport", [flat_json, nested_json, events, grpc_typed, *BINARY])
def test_every_datatype_comes_back_exactly_even_with_no_rows_or_no_elements(served, stub, transport):
    for datatype in CONTENTS if transport is grpc_typed else DTYPES:
        whole = extremes(datatype)
        for array in (whole, whole[:0], whole[:, :0]):
            assert_same(transport(served, stub, datatype, array), array)


@pytest.mark.parametrize("transport", [grpc_typed, *BINARY])
def test_nan_infinity_and_bytes_that_are_not_text_are_exact_in_binary(served, stub, transport):
    odd = np.array([[np.nan, np.inf, -np.inf, -0.0]], np.float32)
    assert transport(served, stub, "FP32", odd).tobytes() == odd.tobytes()
    assert transport(served, stub, "BYTES", strings([b"\xff\0"], (1, 1))).tolist() == [[b"\xff\0"]]


@pytest.mark.parametrize("transport", BINARY)
def test_a_20_mb_tensor_passes_through_the_router_to_a_model_pod(served, stub, transport):
    large = np.random.default_rng(0).random((5, 1_000_000), np.float32)
    assert np.array_equal(transport(served, stub, "FP32", large), large)


def test_an_image_of_more_than_a_megabyte_of_json_is_served(served, stub):
    image = np.random.default_rng(0).random((224, 224 * 3), np.float32)
    assert len(json_request("FP32", image)) > 1_600_000
    assert np.array_equal(flat_json(served, stub, "FP32", image), image)
