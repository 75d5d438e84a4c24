"""How a request is written for each server, and how its answer is read."""

import json
from http.client import HTTPMessage
from typing import Any, Protocol, TypeAlias

import numpy as np
from tritonclient.grpc import service_pb2

from benchmarks.harness.workloads import Array

Message: TypeAlias = tuple[dict[str, str], bytes]  # headers and body

DATATYPES = {"float32": "FP32", "int64": "INT64"}
GRPC_METHOD = "/inference.GRPCInferenceService/ModelInfer"
_JSON = {"Content-Type": "application/json"}
_HEADER_LENGTH = "Inference-Header-Content-Length"


class Codec(Protocol):
    def encode(self, tensors: dict[str, Array]) -> Message: ...

    def decode(self, headers: HTTPMessage, body: bytes) -> Array: ...


class Json:
    """`{"name": nested list, ...}` in, a nested list out."""

    def encode(self, tensors: dict[str, Array]) -> Message:
        return _JSON, _dumps({name: array.tolist() for name, array in tensors.items()})

    def decode(self, headers: HTTPMessage, body: bytes) -> Array:
        return np.asarray(json.loads(body), np.float32)


class Record:
    """One row as `{"name": value, ...}` in, and as an object with one output out."""

    def encode(self, tensors: dict[str, Array]) -> Message:
        return _JSON, _dumps({name: array[0].tolist() for name, array in tensors.items()})

    def decode(self, headers: HTTPMessage, body: bytes) -> Array:
        (output,) = json.loads(body).values()
        return np.asarray(output, np.float32)


class Embeddings:
    """OpenAI's API, with the embedding as a list of floats."""

    def encode(self, tensors: dict[str, Array]) -> Message:
        return _JSON, _dumps({"model": "bench", "input": tensors["input"].item()})

    def decode(self, headers: HTTPMessage, body: bytes) -> Array:
        (item,) = json.loads(body)["data"]
        return np.asarray(item["embedding"], np.float32)


class Rerank:
    """Cohere's API. `raw_scores` asks infinity for the model's own logits, which we give anyway."""

    def encode(self, tensors: dict[str, Array]) -> Message:
        fields = {name: rows.tolist()[0] for name, rows in tensors.items()}
        return _JSON, _dumps({"model": "bench", "raw_scores": True, **fields})

    def decode(self, headers: HTTPMessage, body: bytes) -> Array:
        results = sorted(json.loads(body)["results"], key=lambda result: result["index"])
        return np.asarray([result["relevance_score"] for result in results], np.float32)


class Oip:
    """The Open Inference Protocol, with tensors in JSON."""

    def encode(self, tensors: dict[str, Array]) -> Message:
        inputs = [_tensor(name, array, data=array.ravel().tolist()) for name, array in tensors.items()]
        return _JSON, _dumps({"inputs": inputs})

    def decode(self, headers: HTTPMessage, body: bytes) -> Array:
        (output,) = json.loads(body)["outputs"]
        return np.asarray(output["data"], np.float32)


class OipBinary:
    """The Open Inference Protocol, with its binary tensor extension."""

    def encode(self, tensors: dict[str, Array]) -> Message:
        inputs = [_tensor(name, a, parameters={"binary_data_size": a.nbytes}) for name, a in tensors.items()]
        head = _dumps({"parameters": {"binary_data_output": True}, "inputs": inputs})
        headers = {"Content-Type": "application/octet-stream", _HEADER_LENGTH: str(len(head))}
        return headers, head + b"".join(array.tobytes() for array in tensors.values())

    def decode(self, headers: HTTPMessage, body: bytes) -> Array:
        return np.frombuffer(body[int(headers[_HEADER_LENGTH]) :], np.float32)


class Grpc:
    """The Open Inference Protocol's gRPC messages, with tensors as raw bytes."""

    def encode(self, tensors: dict[str, Array]) -> Message:
        request = service_pb2.ModelInferRequest(
            model_name="bench",
            inputs=[_tensor(name, array) for name, array in tensors.items()],
            raw_input_contents=[array.tobytes() for array in tensors.values()],
        )
        return {}, request.SerializeToString()

    def encode_answer(self, answer: Array) -> bytes:
        response = service_pb2.ModelInferResponse(
            model_name="bench", outputs=[_tensor("output", answer)], raw_output_contents=[answer.tobytes()]
        )
        return bytes(response.SerializeToString())

    def decode(self, headers: HTTPMessage, body: bytes) -> Array:
        (raw,) = service_pb2.ModelInferResponse.FromString(body).raw_output_contents
        return np.frombuffer(raw, np.float32)


def _tensor(name: str, array: Array, **fields: Any) -> dict[str, Any]:
    return {"name": name, "shape": array.shape, "datatype": DATATYPES[array.dtype.name], **fields}


def _dumps(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
