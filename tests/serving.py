"""Run the shipped `ensemblectl run` on a manifest, and talk to it as a user would."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

from ensemble_runtime.errors import BY_STATUS
from ensemble_runtime.protocol import rest
from ensemble_runtime.protocol.messages import Request

EXAMPLES = Path(__file__).parents[1] / "examples"


def service(spec, name="test"):
    """A whole EnsembleService around a spec, which may be YAML text."""
    spec = yaml.safe_load(spec) if isinstance(spec, str) else spec
    head = {"apiVersion": "ensembleserving.io/v1alpha1", "kind": "EnsembleService"}
    return {**head, "metadata": {"name": name}, "spec": spec}


def python_model(name, code, inputs=None, outputs=None, **fields):
    """A `models` entry. Tensors are given as {"x": "FP32 batch 2"}; by default x in and y out, like that."""

    def tensors(described):
        return [
            {
                "name": tensor,
                "datatype": text.split()[0],
                "shape": yaml.safe_load(f"[{','.join(text.split()[1:])}]"),
            }
            for tensor, text in described.items()
        ]

    inputs, outputs = inputs or {"x": "FP32 batch 2"}, outputs or {"y": "FP32 batch 2"}
    return {"name": name, "code": code, "inputs": tensors(inputs), "outputs": tensors(outputs), **fields}


def eventually(check, seconds=60):
    """Wait for something that another process does in its own time, and return it."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"not within {seconds}s: {check}"
        time.sleep(0.02)
    return result


def ensemblectl(*arguments, **keywords):
    command = [sys.executable, "-m", "ensemblectl", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **keywords)


class Served:
    def __init__(self, process, log_file):
        self.process, self._log_file = process, log_file
        pattern = r"Serving (\S+) at (\S+) \(gRPC (\S+)\)"
        eventually(lambda: process.poll() is not None or re.search(pattern, self.log), 240)
        assert process.poll() is None, self.log
        self.name, self.url, self.grpc = re.search(pattern, self.log).groups()
        self.model_url = f"{self.url}/v2/models/{self.name}"
        self.replicas = dict(re.findall(r"(\S+) has its metrics at (\S+)/metrics", self.log))
        self.http = httpx.Client(timeout=120, trust_env=False)

    @property
    def log(self):
        return self._log_file.read_text()

    def call(self, inputs, parameters=None, outputs=None, model=None, headers=None):
        """A binary request. Gives the protocol's Response, or raises the typed error."""
        tensors = {name: np.asarray(array) for name, array in inputs.items()}
        body = rest.encode_request(
            Request(tensors, parameters or {}, outputs and {name: {} for name in outputs})
        )
        length = {} if body.header_length is None else {rest.HEADER_LENGTH: str(body.header_length)}
        url = f"{self.url}/v2/models/{model or self.name}/infer"
        reply = self.http.post(url, content=body.data, headers=length | (headers or {}))
        if reply.status_code != 200:
            raise BY_STATUS[reply.status_code](reply.json()["error"])
        return rest.decode_response(reply.content, reply.headers.get(rest.HEADER_LENGTH))

    def infer(self, inputs, **keywords):
        return self.call(inputs, **keywords).outputs

    def metric(self, name, replica=None, **labels):
        """The sum of the matching samples, over every process or in one replica such as `a-0`."""
        urls = [self.replicas[replica]] if replica else [self.url, *self.replicas.values()]
        return sum(
            sample.value
            for url in urls
            for family in text_string_to_metric_families(self.http.get(f"{url}/metrics").text)
            for sample in family.samples
            if sample.name == name
            and labels.items() <= sample.labels.items()
            and "replica" not in sample.labels
        )

    def batches(self, model):
        """(passes, rows) so far."""
        return tuple(
            int(self.metric(f"ensemble_batch_rows_{part}", model=model)) for part in ("count", "sum")
        )

    def member(self, replica):
        """The current process of a replica under --split, such as `a-0` or `router-0`; None between two."""
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.Error):
                if any(word.endswith(f"/{replica}.json") for word in child.cmdline()):
                    return child
        return None


@contextlib.contextmanager
def serve(manifest, split=False, env=None, arguments=(), command=(sys.executable, "-m", "ensemblectl")):
    """`manifest` is a file's path, a whole object, or a list of objects."""
    with tempfile.TemporaryDirectory() as folder:
        if not isinstance(manifest, Path):
            documents, manifest = (
                manifest if isinstance(manifest, list) else [manifest],
                Path(folder, "service.yaml"),
            )
            manifest.write_text(yaml.safe_dump_all(documents, default_style='"'))
        log_file = Path(folder, "log")
        command = [*command, "run", str(manifest), "--port", "0", *arguments]
        with log_file.open("w") as log:
            process = subprocess.Popen(
                command + ["--split"] * split, stdout=log, stderr=log, env=os.environ | (env or {})
            )
        try:
            served = Served(process, log_file)
            with served.http:
                yield served
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(30)
            finally:
                process.kill()
                print(log_file.read_text()[-5000:])
