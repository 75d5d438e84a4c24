"""The servers under test. Each has a module with `TUNED`, `endpoint(config, binary)` and `launch(...)`.

A peer's `*_app.py` is the code that its users would write; it runs in the peer's own virtual environment.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

ROOT = Path(__file__).resolve().parents[2]
STATE = Path(os.environ.get("BENCH_STATE", "/var/tmp/ensemble-bench"))  # short: Unix sockets live under it

Config: TypeAlias = dict[str, Any]  # `workload`, `form`, `port`, and the side's own settings
Tuned: TypeAlias = dict[tuple[str, str], Config]  # by workload and form
Launch: TypeAlias = tuple[Sequence[str | Path], Mapping[str, str]]  # a command and its environment

# The peers' models run in several processes, each of which would otherwise start a thread for every core.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class BenchError(Exception):
    """A server did not start, or gave a wrong answer."""


def venv(name: str) -> Path:
    return STATE / "venvs" / name
