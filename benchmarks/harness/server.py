"""One side's server: started once, checked against plain torch, put under load, and stopped."""

import importlib
import itertools
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks.harness import calls, canary, wire, workloads
from benchmarks.harness.collector import Collector
from benchmarks.harness.load import Load, Sample, h2load, write_grpc, write_http, wrk
from benchmarks.harness.table import Side
from benchmarks.sides import ROOT, STATE, BenchError, Config, venv

# The namespace is ours alone. After a server's HTTP port come its gRPC port and its collector's.
_PORTS = itertools.count(8000, 10)
_START_SECONDS = 600  # compiling takes minutes
_CHECKED_TOGETHER = 16


class Server:
    def __init__(self, side: Side, overrides: Config) -> None:
        self.name, self.port = side.name, next(_PORTS)
        self._module = importlib.import_module(f"benchmarks.sides.{side.server}")
        self.settings = {**self._module.TUNED[side.workload, side.form], **side.changes, **overrides}
        self._config = {"workload": side.workload, "form": side.form, "port": self.port, **self.settings}
        self._work = workloads.get(side.workload)
        self._requests = self._work.requests()
        self._folders: dict[Load, Path] = {}  # of ready-made requests, once their answers have been checked
        self._rates: dict[Load, float] = {}
        self._grpc_answer_bytes = 0
        self._collector = Collector(self.port + 2) if "sampling" in self.settings else None
        self._sent = 0.0

        (STATE / "logs").mkdir(parents=True, exist_ok=True)
        self._log = STATE / "logs" / f"{side.name}.log"
        self._scratch = Path(tempfile.mkdtemp(prefix="r", dir=STATE))
        command, extra = self._module.launch(self._config, self._work, self._scratch)
        environment = {  # built from nothing, so that no proxy or account setting reaches a server
            "PATH": f"{venv(side.server)}/bin:/usr/bin:/bin",
            "HOME": str(self._scratch),
            "TMPDIR": str(self._scratch),
            "LANG": "C.UTF-8",
            "DO_NOT_TRACK": "1",
            "ORT_DISABLE_TELEMETRY": "1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "PYTHONPATH": str(ROOT),
            "PYTHONWARNINGS": "ignore",
            "BENCH_CONFIG": json.dumps(self._config),
            **extra,
        }
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command, cwd=self._scratch, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self._deadline = time.monotonic() + _START_SECONDS

    def processes(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            root = psutil.Process(self._process.pid)
            return [root, *root.children(recursive=True)]
        return []

    def listeners(self) -> dict[int, psutil.Process]:
        """By port. A child comes after its parent, which may hold a socket only to hand it down."""
        found = {}
        for process in self.processes():
            with suppress(psutil.Error):
                found.update(
                    {c.laddr.port: process for c in process.net_connections("tcp") if c.status == "LISTEN"}
                )
        return found

    def keep_waiting(self, seconds: float) -> None:
        if self._process.poll() is not None or time.monotonic() > self._deadline:
            raise BenchError(f"{self.name} did not start; see {self._log}")
        time.sleep(seconds)

    def prepare(self, load: Load) -> None:
        """Wait for the first answer, check some, and write the requests for the load generator."""
        if load in self._folders:
            return
        while (first := self._send(load, self._requests[:1])[0]).status in (0, 404, 503):
            self.keep_waiting(0.1)
        if load.protocol == "grpc":
            self._grpc_answer_bytes = len(first.body)
        self._drain(30)  # replicas may still be loading
        self._check(load)

        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        files = {str(index): request for index, request in enumerate(self._requests)}
        if load.failing_members:
            files["bad"] = self._work.bad_request(load.failing_members)
        for name, request in files.items():
            headers, body = self.message(load, request)
            if load.protocol == "grpc":
                write_grpc(folder / name, body)
            else:
                write_http(folder / name, self.port, self.endpoint(load)[0], headers, body)
        self._folders[load] = folder

    def measure(self, load: Load, seconds: int) -> Sample:
        self.prepare(load)
        if "canary" in self.settings:
            canary.begin(load, self.port, self._scratch)
        if load not in self._rates:
            self._rates[load] = self._generate(load, 1)["rps"]
            self._drain()
        # What is in flight at the end goes uncounted, so a slow server gets long enough to keep that small.
        enough = 20 * load.connections / max(self._rates[load], 1)
        seconds = max(seconds, min(round(enough), 3 * seconds))
        before = self._cpu_seconds()
        sample = self._generate(load, seconds)
        server, generator, machine = ((self._cpu_seconds() - before) / seconds).tolist()
        other = max(machine - server - generator, 0)
        sample.update(seconds=seconds, server_cores=server, load_cores=generator, other_cores=other)
        self._rates[load] = sample["rps"]
        self._drain()
        if not sample["rps"]:
            raise BenchError(f"{self.name} answered nothing under load; see {self._log}")
        if self._collector:  # since the server started, because spans are sent up to 5 s late
            sample["traced_share"] = len(self._collector.traces) / self._sent
        if "canary" in self.settings:
            sample.update(canary.figures(self.port))
        return sample

    def endpoint(self, load: Load) -> tuple[str, wire.Codec]:
        if load.protocol == "grpc":
            return wire.GRPC_METHOD, wire.Grpc()
        path, codec = self._module.endpoint(self._config, load.protocol == "binary")
        return path, codec

    def message(self, load: Load, request: workloads.Request) -> wire.Message:
        return self.endpoint(load)[1].encode(dict(zip(self._work.inputs, request, strict=True)))

    def stop(self) -> None:
        processes = self.processes()
        for process in processes:  # parents first, or they would replace their children
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes, timeout=3)
        shutil.rmtree(self._scratch, ignore_errors=True)
        if self._collector:
            self._collector.stop()

    def _send(self, load: Load, requests: Sequence[workloads.Request]) -> list[calls.Reply]:
        messages = [self.message(load, request) for request in requests]
        if load.protocol == "grpc":
            return calls.grpc_together(self.port + 1, messages)
        return calls.post_together(self.port, self.endpoint(load)[0], messages)

    def _check(self, load: Load) -> None:
        """Compare with plain torch, many at a time so that batches form. A bad request must fail alone."""
        upcoming = itertools.cycle(self._requests)
        together = min(self._work.checked, _CHECKED_TOGETHER)
        for _ in range(self._work.checked // together):
            requests = list(itertools.islice(upcoming, together))
            expected: list[workloads.Array | None] = [*self._work.reference(requests)]
            if load.failing_members:
                requests.insert(_CHECKED_TOGETHER // 2, self._work.bad_request(load.failing_members))
                expected.insert(_CHECKED_TOGETHER // 2, None)
            for reply, right in zip(self._send(load, requests), expected, strict=True):
                if mistake := self._mistake(load, reply, right):
                    raise BenchError(f"{self.name} {mistake}; see {self._log}")

    def _mistake(self, load: Load, reply: calls.Reply, right: workloads.Array | None) -> str | None:
        said = f"answered {reply.status} {reply.body[:300]!r}"
        if right is None:  # torch's own words show that it passed validation and reached a model
            failed = reply.status >= 400 and b"index out of range" in reply.body
            return None if failed else f"{said} to a request that makes a model raise"
        if reply.status != 200:
            return said
        answer = self.endpoint(load)[1].decode(reply.headers, reply.body).ravel()
        if answer.size != right.size or not self._agrees(answer, right.ravel()):
            return f"answered {answer[:4]}..., but plain torch gives {right.ravel()[:4]}..."
        return None

    def _agrees(self, answer: workloads.Array, right: workloads.Array) -> bool:
        """A side that is known to approximate has a least `cosine` among its settings."""
        if least := self.settings.get("cosine"):
            return bool(answer @ right >= least * np.linalg.norm(answer) * np.linalg.norm(right))
        return np.allclose(answer, right, rtol=0, atol=self._work.tolerance)

    def _generate(self, load: Load, seconds: int) -> Sample:
        folder = self._folders[load]
        try:
            if load.protocol == "grpc":
                url = f"http://127.0.0.1:{self.port + 1}{wire.GRPC_METHOD}"
                sample = h2load(url, folder / "0", self._grpc_answer_bytes, load, seconds)
            else:
                sample = wrk(self.port, folder, len(self._requests), load, seconds)
        except BenchError as error:
            raise BenchError(f"{self.name}: {error}; see {self._log}") from None
        self._sent += sample["requests"]
        return sample

    def _cpu_seconds(self) -> workloads.Array:
        """Used so far by the server's processes, the load generator, and the machine with its steal."""
        server = 0.0
        for process in self.processes():
            with suppress(psutil.Error):
                server += sum(process.cpu_times()[:4])
        machine, own = psutil.cpu_times(), os.times()
        busy = sum(machine[:8]) - machine.idle - machine.iowait
        return np.array([server, own.children_user + own.children_system, busy])

    def _drain(self, seconds: int = 6) -> None:
        """Wait until the server is idle, so that abandoned requests cost the next run nothing."""
        for _ in range(10 * seconds):
            before = self._cpu_seconds()[0]
            time.sleep(0.1)
            if self._cpu_seconds()[0] - before < 0.025:
                return
