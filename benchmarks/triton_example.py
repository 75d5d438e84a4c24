"""Check that the Python models of examples/triton give the same results on the real Triton server as here.

Usage: python -m benchmarks.triton_example, once `benchmarks/compare` has installed Triton. That build has
only the Python backend, so each model is asked by itself, and the ONNX model's logits come from ours.
"""

import shutil
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from benchmarks.sides import ROOT, triton, venv
from ensemble_runtime.protocol import rest
from ensemble_runtime.protocol.messages import Request
from ensemble_runtime.tensors import Tensors, strings
from tests.serving import ensemblectl, eventually, serve


def ask(url: str, model: str, inputs: Tensors) -> Any:
    """The outputs, or the status of the error."""
    body = rest.encode_request(Request(inputs, {}, None))
    headers = {rest.HEADER_LENGTH: str(body.header_length)}
    reply = httpx.post(f"{url}/v2/models/{model}/infer", content=body.data, headers=headers, trust_env=False)
    if reply.status_code != 200:
        return reply.status_code
    return rest.decode_response(reply.content, reply.headers.get(rest.HEADER_LENGTH)).outputs


def compare(ours: str, theirs: str, model: str, requests: list[Tensors]) -> list[Any]:
    with ThreadPoolExecutor(16) as callers:
        here = list(callers.map(lambda inputs: ask(ours, model, inputs), requests))
        there = list(callers.map(lambda inputs: ask(theirs, model, inputs), requests))
    difference = 0.0
    for own, other in zip(here, there, strict=True):
        if isinstance(own, int) or isinstance(other, int):
            assert own == other
            continue
        assert own.keys() == other.keys()
        for name, array in own.items():
            assert (array.dtype, array.shape) == (other[name].dtype, other[name].shape)
            if array.dtype.hasobject:
                assert array.tolist() == other[name].tolist()
            else:
                difference = max(difference, float(np.abs(array - other[name]).max()))
    assert difference < 1e-6
    refusals = [answer for answer in here if isinstance(answer, int)]
    print(
        f"{model}: {len(here)} equal answers, with the errors {refusals}; largest difference {difference:g}"
    )
    return [answer for answer in here if not isinstance(answer, int)]


def is_ready(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/v2/health/ready", trust_env=False).is_success
    return False


def main(folder: Path) -> None:
    shutil.copytree(ROOT / "examples/triton", folder, dirs_exist_ok=True)
    subprocess.run([sys.executable, folder / "train.py"], check=True)
    (folder / "service.yaml").write_text(ensemblectl("import-triton", folder / "models", check=True).stdout)
    for model in ("preprocess", "postprocess"):
        shutil.copytree(folder / "models" / model, folder / "python_models" / model)
    files = [file.read_bytes() for file in sorted((folder / "artifacts").iterdir())]
    lists = [files[index : index + 1 + index % 3] for index in range(len(files))]
    images = [{"IMAGE": strings(own, (-1, 1))} for own in (*lists, [b"not an image"], files[:17])]

    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command, environment = triton.server(folder / "python_models", port)
    environment = {**environment, "PATH": f"{venv('triton')}/bin:/usr/bin:/bin"}
    with subprocess.Popen([*command, "--log-info=false"], env=environment) as server:
        try:
            with serve(folder / "service.yaml") as served:
                eventually(lambda: is_ready(url))
                pixels = compare(served.url, url, "preprocess", images)
                logits = [ask(served.url, "classifier", {"pixels": own["PIXELS"]}) for own in pixels]
                compare(served.url, url, "postprocess", [{"LOGITS": own["logits"]} for own in logits])
        finally:
            server.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
