"""What `run` prints once it serves: the address, the signature and a command to try."""

import shlex

from ensemble_runtime.server.pod import Pod
from ensemble_runtime.signature import TensorType


def banner(pod: Pod) -> str:
    config, signature = pod.config, pod.endpoints[pod.config.service].signature
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.host or "", config.host or "")
    host = f"[{host}]" if ":" in host else host
    url = f"http://{host}:{config.port}/v2/models/{config.service}"
    width = max(len(tensor.name) for tensor in (*signature.inputs, *signature.outputs))
    lines = [f"Serving {config.service} at http://{host}:{config.port} (gRPC {host}:{config.grpc_port})"]
    for role, tensors in (("input ", signature.inputs), ("output", signature.outputs)):
        lines += [f"  {role} {tensor.name:<{width}}  {tensor}" for tensor in tensors]
    values = [shlex.quote(f"{t.name}={_example(t)}") for t in signature.inputs if t.default is None]
    return "\n".join([*lines, f"Try: ensemblectl infer {url} {' '.join(values)}"])


def _example(tensor: TensorType) -> str:
    if tensor.datatype == "BYTES":
        return "@photo.jpg" if "image" in tensor.name else "some text"
    sizes = [size for size in tensor.wire_shape if size != -1]
    if len(sizes) > 1 or max(sizes, default=1) > 8:
        return f"@{tensor.name}.npy"
    return ",".join(["true" if tensor.datatype == "BOOL" else "1"] * max(sizes, default=1))
