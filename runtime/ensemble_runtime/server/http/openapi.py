"""An OpenAPI document of the JSON interface, with each served model's own tensors."""

import math
from typing import Any, TypeAlias

from ensemble_runtime.requests.endpoint import Endpoint
from ensemble_runtime.server.metadata import describe
from ensemble_runtime.server.pod import Pod
from ensemble_runtime.signature import ANY, TensorType
from ensemble_runtime.tensors import FLOATS

Schema: TypeAlias = dict[str, Any]

_TYPES = {"BOOL": "boolean", "BYTES": "string", **dict.fromkeys(FLOATS, "number")}
_EXAMPLES = {"boolean": True, "string": "text", "number": 0.0, "integer": 0}
_LONGEST_EXAMPLE = 4096
_STRING = {"type": "string"}
_PARAMETERS = {"type": "object", "additionalProperties": {"type": ["string", "number", "boolean"]}}


def document(pod: Pod) -> Schema:
    server = describe.server_metadata()
    paths = {
        "/v2": _get("server_metadata", "The server's name, version and extensions"),
        "/v2/health/live": _get("live", "Whether the process runs", security=[]),
        "/v2/health/ready": _get("ready", "Whether it can answer; 503 if not", security=[]),
    }
    for name in pod.names:
        paths |= _model_paths(pod.endpoint(name))
    failure = {
        "description": "400, 401, 404, 413, 429, 500, 503 or 504",
        **_json(_object({"error": _STRING})),
    }
    return {
        "openapi": "3.1.0",
        "info": {
            "title": pod.config.service,
            "version": pod.config.revision,
            "description": f"The Open Inference Protocol, served by {server['name']} {server['version']}.",
        },
        "paths": paths,
        "security": [{"key": []}] if pod.keys.required else [],
        "components": {
            "responses": {"Failure": failure},
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _model_paths(endpoint: Endpoint) -> Schema:
    name, signature = endpoint.name, endpoint.signature
    needed = [tensor for tensor in signature.inputs if tensor.is_required]
    wanted = _object({"name": {"enum": [t.name for t in signature.outputs]}}, {"parameters": _PARAMETERS})
    request = _object(
        {"inputs": _tensors(signature.inputs)},
        {"id": _STRING, "parameters": _PARAMETERS, "outputs": {"type": "array", "items": wanted}},
    )
    if sum(math.prod(_least_shape(tensor)) for tensor in needed) <= _LONGEST_EXAMPLE:
        request["examples"] = [{"inputs": [_example(tensor) for tensor in needed]}]
    response = _object(
        {"model_name": {"const": name}, "outputs": _tensors(signature.outputs)},
        {"model_version": _STRING, "id": _STRING, "parameters": _PARAMETERS},
    )
    body = {"required": True, **_json(request)}
    events = {"content": {"text/event-stream": {"schema": _STRING}}}
    at = f"/v2/models/{name}"
    return {
        at: _get(f"{name}_metadata", "The inputs and outputs"),
        f"{at}/ready": _get(f"{name}_ready", "Whether it can answer; 503 if not"),
        f"{at}/infer": {
            "post": _operation(f"{name}_infer", "The outputs", _json(response), requestBody=body)
        },
        f"{at}/infer_stream": {
            "post": _operation(
                f"{name}_stream", "A response for each slice of rows", events, requestBody=body
            )
        },
    }


def _get(name: str, gives: str, **fields: Any) -> Schema:
    return {"get": _operation(name, gives, _json({"type": "object"}), **fields)}


def _operation(name: str, gives: str, content: Schema, **fields: Any) -> Schema:
    responses = {
        "200": {"description": gives, **content},
        "default": {"$ref": "#/components/responses/Failure"},
    }
    return {"operationId": name, "summary": gives, "responses": responses, **fields}


def _json(schema: Schema) -> Schema:
    return {"content": {"application/json": {"schema": schema}}}


def _object(required: Schema, optional: Schema | None = None) -> Schema:
    return {"type": "object", "required": list(required), "properties": required | (optional or {})}


def _tensors(tensors: tuple[TensorType, ...]) -> Schema:
    return {"type": "array", "items": {"oneOf": [_tensor(tensor) for tensor in tensors]}}


def _tensor(tensor: TensorType) -> Schema:
    sizes = [
        {"type": "integer", "minimum": 0} if size == ANY else {"const": size} for size in tensor.wire_shape
    ]
    shape = {"type": "array", "items": {"type": "integer"}, "minItems": len(sizes), "maxItems": len(sizes)}
    fields = {
        "name": {"const": tensor.name},
        "datatype": {"const": tensor.datatype},
        "shape": shape | ({"prefixItems": sizes} if sizes else {}),
        "data": {
            "type": "array",
            "items": {"type": _type(tensor)},
            "description": "Flat, in row-major order.",
        },
    }
    return {"title": tensor.name, "description": str(tensor), **_object(fields)}


def _example(tensor: TensorType) -> Schema:
    shape = _least_shape(tensor)
    data = ["{}" if tensor.is_json else _EXAMPLES[_type(tensor)]] * math.prod(shape)
    return {"name": tensor.name, "datatype": tensor.datatype, "shape": shape, "data": data}


def _least_shape(tensor: TensorType) -> list[int]:
    return [1 if size == ANY else size for size in tensor.wire_shape]


def _type(tensor: TensorType) -> str:
    return _TYPES.get(tensor.datatype, "integer")
