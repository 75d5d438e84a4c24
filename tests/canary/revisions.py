"""Revisions of one service as real processes, with files where the kubelet would put them."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
from http.client import HTTPConnection

import httpx
import numpy as np

from ensemble_runtime.spec.parse import parse_service
from ensemble_runtime.spec.placement import config_of, pods_of
from ensemble_runtime.spec.split import EVIDENCE_PATH, SPLIT_FILE, Evidence, Split
from tests.control_plane import free_port
from tests.serving import Served, eventually, service

_STEPS = itertools.count(1)


class Router(Served):
    def __init__(self, process, config, folder):
        self.process, self.config, self.folder = process, config, folder
        self.name, self.revision, self.replicas = config.service, config.revision, {}
        self.address = f"127.0.0.1:{config.port}"
        self.url, self.grpc = f"http://{self.address}", f"127.0.0.1:{config.grpc_port}"
        self.monitoring = f"http://127.0.0.1:{config.monitoring_port}"
        self._log_file = folder / "log"
        self.http = httpx.Client(timeout=30, trust_env=False)

    def wait(self):
        eventually(lambda: self.process.poll() is not None or self._get("/v2/health/started"))
        assert self.process.poll() is None, self.log
        return self

    def write(self, text):
        (self.folder / "next").write_text(text)
        (self.folder / "next").rename(self.folder / "admitted" / SPLIT_FILE)

    def split(self, candidate, obstacle=None, **fields):
        """Begin a step, and wait until the router has found this obstacle, or none."""
        fields = {"revision": candidate.revision, "addresses": [candidate.address]} | fields
        split = Split(step=f"{next(_STEPS)}/99", **fields)
        self.write(split.dumps())
        return self.until(lambda seen: (seen.step, seen.obstacle) == (split.step, obstacle))

    def evidence(self):
        reply = self._get(EVIDENCE_PATH)
        return reply and Evidence.model_validate_json(reply.content)

    def until(self, holds):
        return eventually(lambda: (seen := self.evidence()) and holds(seen) and seen, 20)

    def row(self, first, second=0, **keywords):
        return self.call({"x": np.float32([[first, second]])}, **keywords)

    def together(self, rows):
        """The process is stopped until all have been sent, so that they form a group."""
        with contextlib.ExitStack() as stack:
            connections = [
                stack.enter_context(contextlib.closing(HTTPConnection(self.address))) for _ in rows
            ]
            self.process.send_signal(signal.SIGSTOP)
            try:
                for connection, row in zip(connections, rows, strict=True):
                    body = json.dumps({"x": row})
                    connection.request("POST", "/predict", body, {"Content-Type": "application/json"})
            finally:
                self.process.send_signal(signal.SIGCONT)
            return [json.load(connection.getresponse()) for connection in connections]

    def _get(self, path):
        with contextlib.suppress(httpx.TransportError):
            reply = self.http.get(self.monitoring + path)
            return reply if reply.status_code == 200 else None


class Cluster(contextlib.ExitStack):
    """A model pod that two revisions have in common is started once."""

    def __init__(self, folder, env=None):
        super().__init__()
        self._env = os.environ | (env or {})
        self._folder = folder
        self._ports = {}  # of the model pods, by revision
        self._numbers = itertools.count()

    def router(self, spec, admitted=False, keys=None):
        """It is still starting; `wait` for it."""
        parsed = parse_service(service(spec))
        *members, router = pods_of(parsed)
        for pod in members:
            if pod.revision not in self._ports:
                self._ports[pod.revision] = self._start(config_of(parsed, pod, list), keys)[1].port
        config = config_of(parsed, router, lambda pod: [f"127.0.0.1:{self._ports[pod.revision]}"])
        started = Router(*self._start(config, keys, admitted))
        self.enter_context(started.http)
        return started

    def _start(self, config, keys, admitted=False):
        folder = self._folder / str(next(self._numbers))
        (folder / "admitted").mkdir(parents=True)
        ports = {name: free_port() for name in ("port", "grpc_port", "monitoring_port")}
        changes = {"host": "127.0.0.1", **ports}
        if config.spec:
            changes["admitted"] = str(folder / "admitted")
        if admitted:
            (folder / "admitted/record").write_text(config.revision)
        if keys:
            (folder / "keys").mkdir()
            (folder / "keys/key").write_text(keys)
            changes["keys"] = str(folder / "keys")
        config = config.model_copy(update=changes)
        (folder / "pod.json").write_text(config.dumps())
        with (folder / "log").open("w") as log:
            command = [sys.executable, "-m", "ensemble_runtime.server", folder / "pod.json"]
            process = self.enter_context(subprocess.Popen(command, stdout=log, stderr=log, env=self._env))
        self.callback(_check_log, folder / "log")
        self.callback(process.kill)
        return process, config, folder


def _check_log(file):
    text = file.read_text()
    assert "Exception in callback" not in text and "never retrieved" not in text, text[-5000:]
    assert "internal error" not in text, text[-5000:]
