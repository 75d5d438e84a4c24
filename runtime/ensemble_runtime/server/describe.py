"""What the server says about itself and its models, as plain data that each transport encodes."""

from importlib.metadata import version
from typing import Any

from ensemble_runtime.protocol.rest import VERSION
from ensemble_runtime.server.endpoint import Endpoint
from ensemble_runtime.server.pod import Pod
from ensemble_runtime.signature import TensorType

EXTENSIONS = ["binary_tensor_data", "schedule_policy", "parameters"]


def server_metadata() -> dict[str, Any]:
    return {"name": "ensemble-serving", "version": version("ensemble-serving"), "extensions": EXTENSIONS}


def index(pod: Pod) -> list[dict[str, Any]]:
    """The ensemble comes first."""
    return [
        {"name": name, "version": VERSION, "state": "READY" if name in pod.endpoints else "LOADING"}
        for name in pod.names
    ]


def model_metadata(endpoint: Endpoint) -> dict[str, Any]:
    return {
        "name": endpoint.name,
        "versions": [VERSION],
        "platform": "ensemble-serving",
        "inputs": [_tensor(tensor) for tensor in endpoint.signature.inputs],
        "outputs": [_tensor(tensor) for tensor in endpoint.signature.outputs],
    }


def _tensor(tensor: TensorType) -> dict[str, Any]:
    """The protocol's three fields, and ours where they apply. Clients pass over fields that they do not know."""
    ours = {"batch_axis": tensor.batch_axis, "default": tensor.default, "labels": tensor.labels}
    standard = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.wire_shape}
    return standard | {field: value for field, value in ours.items() if value is not None}
