"""infinity: its own command, on torch, or on onnxruntime in float32 or int8."""

import os
import subprocess
from pathlib import Path

from benchmarks.harness import wire
from benchmarks.harness.texts import Pretrained
from benchmarks.sides import ROOT, Config, Launch, Tuned, venv

TUNED: Tuned = {
    ("sentences", "onnx"): {"batch": 4},
    ("sentences", "int8"): {"batch": 4, "cosine": 0.95},
    ("passages", "torch"): {"batch": 4},
    ("untyped_passages", "onnx"): {"batch": 4},
}
_OFFLINE = {"HF_HUB_OFFLINE": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0", "ORT_DISABLE_TELEMETRY": "1"}


def endpoint(config: Config, binary: bool) -> tuple[str, wire.Codec]:
    if config["workload"] == "sentences":
        return "/v1/embeddings", wire.Embeddings()
    return "/v1/rerank", wire.Rerank()


def converted(work: Pretrained, form: str) -> Path:
    folder = work.folder.with_name(f"{work.folder.name}-infinity")
    if not folder.exists():
        script = ROOT / "benchmarks/sides/infinity_export.py"
        command: list[str | Path] = [venv("infinity") / "bin/python", "-P", script, work.folder, folder]
        subprocess.run(command, check=True, env=os.environ | _OFFLINE)
    return folder / form


def launch(config: Config, work: Pretrained, scratch: Path) -> Launch:
    command: list[str | Path] = [venv("infinity") / "bin/infinity_emb", "v2", "--device", "cpu"]
    if config["form"] == "torch":
        command += ["--engine", "torch", "--model-id", work.folder, "--no-bettertransformer"]
    else:
        # optimum finds a local file only in the working folder.
        for file in converted(work, config["form"]).iterdir():
            (scratch / file.name).symlink_to(file)
        command += ["--engine", "optimum", "--model-id", "."]
        command += ["--onnx-disable-optimize"]  # the files have been through the same optimiser
    command += ["--pooling-method", "mean", "--batch-size", str(config["batch"]), "--no-vector-disk-cache"]
    command += ["--served-model-name", "bench", "--url-prefix", "/v1", "--log-level", "warning"]
    command += ["--host", "127.0.0.1", "--port", str(config["port"])]
    return command, _OFFLINE | {"INFINITY_HOME": str(scratch)}
