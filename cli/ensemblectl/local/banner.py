"""What `run` prints once it serves: the address, the signature and a command to try."""

import json
import shlex

from ensemble_runtime.link.upgrade import address
from ensemble_runtime.server.http.page.example import example_data, example_file
from ensemble_runtime.server.pod import Pod
from ensemble_runtime.signature import TensorType
from ensemblectl.drawing import printable


def banner(pod: Pod) -> str:
    config = pod.config
    signature = pod.endpoints[pod.config.service].signature
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.host or "", config.host or "")
    assert config.grpc_port is not None
    url = f"http://{address(host, config.port)}"
    width = max(len(tensor.name) for tensor in (*signature.inputs, *signature.outputs))
    lines = [f"Serving {config.service} at {url} (gRPC {address(host, config.grpc_port)})"]
    for role, tensors in (("input ", signature.inputs), ("output", signature.outputs)):
        lines += [f"  {role} {tensor.name:<{width}}  {tensor}" for tensor in tensors]
    lines += [f"{name} is served unbatched, because {why}" for name, why in pod.notes.items()]
    lines.append(f"See the graph, live, at {url}/")
    if pod.keys.required:
        lines.append("Calls need one of the keys of `spec.auth`: put it in $ENSEMBLE_KEY")
    values = [f"{tensor.name}={_example(tensor)}" for tensor in signature.inputs if tensor.default is None]
    lines.append(f"Try: {shlex.join(['ensemblectl', 'infer', f'{url}/v2/models/{config.service}', *values])}")
    return "\n".join(map(printable, lines))


def _example(tensor: TensorType) -> str:
    if file := example_file(tensor):
        return f"@{file}"
    data = example_data(tensor)
    if data is None:
        return f"@{tensor.name}.npy"
    if tensor.datatype == "BYTES":
        return "{}" if tensor.is_json else "some text"
    if tensor.batch_axis == 0 and len(tensor.shape) == 2:
        return ",".join(map(json.dumps, data[0]))
    return json.dumps(data, separators=(",", ":"))
