"""Our side of a row with no peer beside it, for tuning and profiling."""

import subprocess
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks.harness import calls
from benchmarks.harness.load import Sample
from benchmarks.harness.server import Server
from benchmarks.harness.table import Row
from benchmarks.sides import STATE, Config, venv

_BATCHES = ("ensemble_batch_rows_sum", "ensemble_batch_rows_count", "ensemble_padding", "ensemble_batched")


def measure(row: Row, overrides: Config, seconds: int, profile: bool) -> Sample:
    server = Server(row.ours, overrides)
    try:
        server.measure(row.load, 1)
        before = {process: _cpu_seconds(process) for process in server.processes()}
        with ExitStack() as spies:
            for process in before if profile else ():
                spy = [f"{venv('py-spy')}/bin/py-spy", "record", "--nonblocking", "--format=raw", "--threads"]
                spy += [
                    f"--pid={process.pid}",
                    f"--duration={seconds}",
                    f"--output={STATE}/logs/{process.pid}.stacks",
                ]
                spies.enter_context(subprocess.Popen(spy, stdout=subprocess.DEVNULL))
            sample = server.measure(row.load, seconds)

        print(f"{row.name}: " + ", ".join(f"{key} {value:,.5g}" for key, value in sample.items()))
        for line in calls.get(server.port, "/metrics").body.decode().splitlines():
            if line.startswith(_BATCHES):
                print(f"  {line}")
        for process, used in before.items():
            each = (_cpu_seconds(process) - used) / sample["requests"] * 1e6
            name = next((Path(word).stem for word in process.cmdline() if word.endswith(".json")), "run")
            print(f"  {name}: {each:,.0f} us of CPU a request")
            if profile and each >= 1:
                _print_busiest_lines(process.pid)
        return sample
    finally:
        server.stop()


def _print_busiest_lines(pid: int) -> None:
    stacks, lines = STATE / f"logs/{pid}.stacks", Counter[str]()
    for stack in stacks.read_text().splitlines():
        frames, _, count = stack.rpartition(" ")
        lines[frames.rpartition(";")[2]] += int(count)
    print(f"    all stacks: {stacks}")
    for line, samples in lines.most_common(15):
        print(f"    {samples / lines.total():5.1%} {line}")


def _cpu_seconds(process: psutil.Process) -> float:
    return float(sum(process.cpu_times()[:2]))
