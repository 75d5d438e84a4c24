"""The clients that `hack/clients` installs apart, because they cannot share the project's environment."""

import csv
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.tools import ROOT


def run(name, *arguments):
    path = Path(os.environ.get("TOOLS_DIR", ROOT / ".tools")).resolve() / "clients/bin" / name
    if not path.exists():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
            f"{path} is missing; run hack/clients"
        )
    environment = os.environ | {"PYTHONPATH": str(ROOT / "runtime")}
    done = subprocess.run(
        [path, *map(str, arguments)], capture_output=True, text=True, env=environment, timeout=120
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_kserves_rest_and_grpc_clients(served):
    printed = run("python", Path(__file__).with_name("kserve_calls.py"), served.url, served.grpc)
    over_rest, over_grpc = json.loads(printed.splitlines()[-1])
    for results in (over_rest, over_grpc):
        assert results["probes"] == [True] * 3
        assert results["answers"] == [["k-1", [[2, 4, 6]]]] * 2
        assert "expected FP32 [batch, 3], but got FP32 [1, 2]" in results["error"]


@pytest.mark.parametrize("options", ["-i http -b 2", "-i grpc", "-i grpc --async --streaming"])
def test_perf_analyzer_measures_the_ensemble(served, tmp_path, options):
    address = served.grpc if "grpc" in options else served.url.removeprefix("http://")
    brief = "--concurrency-range 4 --request-count 200"
    printed = run(
        "perf_analyzer", "-m", "test", "-u", address, "-f", tmp_path / "csv", *f"{options} {brief}".split()
    )
    (row,) = csv.DictReader((tmp_path / "csv").read_text().splitlines())
    assert float(row["Inferences/Second"]) > 0
    assert "Request count: 200" in printed
    assert "Successful request count" in printed  # it has read our statistics
