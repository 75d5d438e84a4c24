"""What is sent to a server, and the programs that send it: wrk for HTTP/1.1 and h2load for gRPC."""

import json
import random
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

from benchmarks.sides import BenchError

Sample: TypeAlias = dict[str, float]

_GRPC_PREFIX_BYTES = 5  # before each message: a flag for compression, and its length


@dataclass(frozen=True)
class Load:
    connections: int = 64  # requests in flight; gRPC has them all on one connection
    protocol: Literal["json", "binary", "grpc"] = "json"
    header: Literal["x-request-id", "traceparent"] | None = None  # with a new value in every request
    failing_members: int = 0  # how many members' models raise on every hundredth request
    pause_ms: int = 0  # of each connection between requests, for a load that leaves the server time to spare
    weight: int = 0  # a canary's percentages, for a side with `canary`
    shadow: int = 0

    def plain(self) -> "Load":
        return Load(self.connections, self.protocol, pause_ms=self.pause_ms)


def write_http(file: Path, port: int, path: str, headers: dict[str, str], body: bytes) -> None:
    lines = "".join(f"{k}: {v}\r\n" for k, v in {**headers, "Content-Length": len(body)}.items())
    file.write_bytes(f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\n{lines}\r\n".encode() + body)


def write_grpc(file: Path, body: bytes) -> None:
    file.write_bytes(len(body).to_bytes(_GRPC_PREFIX_BYTES, "big") + body)


def wrk(port: int, folder: Path, count: int, load: Load, seconds: int) -> Sample:
    """Cycle through the requests in the files `0` to `count - 1`. The bad request is in the file `bad`."""
    script = Path(__file__).with_name("load.lua")
    command = ["wrk", "-t1", f"-c{load.connections}", f"-d{seconds}s", "--timeout=30s", f"--script={script}"]
    command += [f"http://127.0.0.1:{port}", "--", f"{folder}/", str(count)]
    command += [load.header or "none", "bad" if load.failing_members else "none", str(random.getrandbits(31))]
    command.append(str(load.pause_ms))
    sample: Sample = json.loads(_run(command, seconds).splitlines()[-1])
    # wrk cannot pair a reply with its request, so failures are matched to bad requests by their number.
    # Up to one bad request a connection was still in flight at the end.
    failed = sample.pop("failed")
    sample["errors"] += max(failed - sample["bad"], sample["bad"] - load.connections - failed, 0)
    return sample


def h2load(url: str, file: Path, answer_bytes: int, load: Load, seconds: int) -> Sample:
    """Repeat the one call in `file`, whose answer has `answer_bytes`."""
    command = ["h2load", f"-D{seconds}", f"-m{load.connections}", f"--data={file}"]
    command += ["-Hcontent-type: application/grpc", "-Hte: trailers"]
    said = _run([*command, url], seconds)
    # h2load does not read gRPC's status. A failed call has no message, so answers are counted by their bytes.
    done = int(re.findall(r"(\d+) done", said)[0])
    answers = min(int(re.findall(r"\((\d+)\) data", said)[0]) // (_GRPC_PREFIX_BYTES + answer_bytes), done)
    return {"requests": done, "rps": answers / seconds, "errors": done - answers}


def _run(command: list[str], seconds: int) -> str:
    run = subprocess.run(command, capture_output=True, text=True, timeout=seconds + 30)
    if run.returncode:
        raise BenchError(f"{command[0]} failed: {run.stderr.strip()}")
    return run.stdout
