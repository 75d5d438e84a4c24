"""llama.cpp's server, which is native code, on the same float32 weights."""

import subprocess
from pathlib import Path

from benchmarks.harness import wire
from benchmarks.harness.texts import Pretrained
from benchmarks.sides import ROOT, Config, Launch, Tuned, venv

# Its GELU comes from a table of float16 values, so its answers are close but not equal.
TUNED: Tuned = {("sentences", "single"): {"slots": 4, "flash": "on", "cosine": 0.9999}}
_TOKENS = 512  # for each slot, and for a call of the model


def endpoint(config: Config, binary: bool) -> tuple[str, wire.Codec]:
    return "/v1/embeddings", wire.Embeddings()


def launch(config: Config, work: Pretrained, scratch: Path) -> Launch:
    file = work.folder.with_name(f"{work.folder.name}.gguf")
    if not file.exists():
        script = ROOT / "benchmarks/sides/llama_export.py"
        subprocess.run([venv("llama") / "bin/python", "-P", script, work.folder, file], check=True)
    return [
        *(venv("llama") / "conda/bin/llama-server", "--model", file, "--embeddings", "--offline", "--no-ui"),
        *("--parallel", str(config["slots"]), "--ctx-size", str(_TOKENS * config["slots"])),
        *("--batch-size", str(_TOKENS), "--ubatch-size", str(_TOKENS), "--flash-attn", config["flash"]),
        *("--no-cache-prompt", "--cache-ram", "0", "--log-verbosity", "1", "--threads-http", "72"),
        *("--host", "127.0.0.1", "--port", str(config["port"])),
    ], {}
