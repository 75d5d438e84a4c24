"""One side's server: started once, checked against plain torch, loaded with wrk, and stopped."""

import http.client
import importlib
import itertools
import json
import os
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeAlias

import numpy as np
import psutil

from benchmarks.harness import wire, workloads
from benchmarks.harness.table import Side
from benchmarks.sides import ROOT, STATE, BenchError, Config, venv

Sample: TypeAlias = dict[str, float]

_PORTS = itertools.count(8000, 10)  # the namespace is ours alone
_START_SECONDS = 600  # compiling takes minutes


def request(
    port: int, path: str, message: wire.Message | None = None
) -> tuple[int, http.client.HTTPMessage, bytes]:
    """The status is 0 where nothing answered."""
    headers, body = message or ({}, None)
    try:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("POST" if message else "GET", path, body, headers)
            response = connection.getresponse()
            return response.status, response.headers, response.read()
    except (OSError, http.client.HTTPException) as error:
        return 0, http.client.HTTPMessage(), str(error).encode()


class Server:
    def __init__(self, side: Side, overrides: Config) -> None:
        self.name, self.port = side.name, next(_PORTS)
        self._module = importlib.import_module(f"benchmarks.sides.{side.server}")
        self.settings = {**self._module.TUNED[side.workload, side.form], **side.changes, **overrides}
        self._config = {"workload": side.workload, "form": side.form, "port": self.port, **self.settings}
        self._work = workloads.get(side.workload)
        self._requests = self._work.requests()
        self._checked: set[bool] = set()
        self._rates: dict[tuple[int, bool], float] = {}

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

    def keep_waiting(self, seconds: float) -> None:
        if self._process.poll() is not None or time.monotonic() > self._deadline:
            raise BenchError(f"{self.name} did not start; see {self._log}")
        time.sleep(seconds)

    def prepare(self, binary: bool) -> None:
        """Wait for the first answer. Then compare with plain torch, 16 at a time so that batches form."""
        if binary in self._checked:
            return
        path, codec = self._module.endpoint(self._config, binary)
        messages = [codec.encode(dict(zip(self._work.inputs, r, strict=True))) for r in self._requests]
        for index, (headers, body) in enumerate(messages):
            lines = "".join(f"{k}: {v}\r\n" for k, v in {**headers, "Content-Length": len(body)}.items())
            head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1:{self.port}\r\n{lines}\r\n"
            (self._scratch / f"{binary}-{index}").write_bytes(head.encode() + body)
        while request(self.port, path, messages[0])[0] in (0, 404, 503):
            self.keep_waiting(0.1)
        self._drain(30)  # replicas may still be loading
        expected = self._work.reference(self._requests[:32])

        def check(index: int) -> None:
            status, headers, body = request(self.port, path, messages[index])
            if status != 200:
                raise BenchError(f"{self.name} answered {status} {body[:300]!r}; see {self._log}")
            answer, right = codec.decode(headers, body).ravel(), expected[index].ravel()
            if answer.shape != right.shape or not np.allclose(answer, right, rtol=0, atol=2e-5):
                raise BenchError(
                    f"{self.name} answered {answer[:4]}..., but plain torch gives {right[:4]}..."
                )

        with ThreadPoolExecutor(16) as pool:
            list(pool.map(check, [index % len(expected) for index in range(64 if binary else 32)]))
        self._checked.add(binary)

    def measure(self, connections: int, binary: bool, seconds: int) -> Sample:
        self.prepare(binary)
        if (connections, binary) not in self._rates:
            self._rates[connections, binary] = self._wrk(connections, binary, 1)["rps"]
            self._drain()
        # What is in flight at the end goes uncounted, so a slow server gets long enough to keep that small.
        enough = 20 * connections / max(self._rates[connections, binary], 1)
        seconds = max(seconds, min(round(enough), 3 * seconds))
        before = self._cpu_seconds()
        sample = self._wrk(connections, binary, seconds)
        server, load, machine = ((self._cpu_seconds() - before) / seconds).tolist()
        sample.update(
            seconds=seconds, server_cores=server, wrk_cores=load, other_cores=max(machine - server - load, 0)
        )
        self._rates[connections, binary] = sample["rps"]
        self._drain()
        if not sample["rps"]:
            raise BenchError(f"{self.name} answered nothing under load; see {self._log}")
        return sample

    def stop(self) -> None:
        processes = self.processes()
        for process in processes:  # parents first, or they would replace their children
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes, timeout=3)
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _wrk(self, connections: int, binary: bool, seconds: int) -> Sample:
        script = Path(__file__).with_name("load.lua")
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=30s", f"--script={script}"]
        command += [
            f"http://127.0.0.1:{self.port}",
            "--",
            f"{self._scratch}/{binary}-",
            str(len(self._requests)),
        ]
        run = subprocess.run(command, capture_output=True, text=True, timeout=seconds + 30)
        if run.returncode:
            raise BenchError(f"wrk failed on {self.name}: {run.stderr.strip()}; see {self._log}")
        sample: Sample = json.loads(run.stdout.splitlines()[-1])
        return sample

    def _cpu_seconds(self) -> workloads.Array:
        """Used so far by the server's processes, by wrk, and by the whole machine, steal included."""
        server = 0.0
        for process in self.processes():
            with suppress(psutil.Error):
                server += sum(process.cpu_times()[:4])
        machine, own = psutil.cpu_times(), os.times()
        busy = sum(machine[:8]) - machine.idle - machine.iowait
        return np.array([server, own.children_user + own.children_system, busy])

    def _drain(self, seconds: int = 6) -> None:
        """Wait until the server is idle, so that what wrk abandoned costs the next run nothing."""
        for _ in range(10 * seconds):
            before = self._cpu_seconds()[0]
            time.sleep(0.1)
            if self._cpu_seconds()[0] - before < 0.025:
                return
