"""The settings that `ensemblectl fit` picks for a text model, on other sentences than those of the load."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from benchmarks import prose
from benchmarks.sides import STATE, BenchError


def rewrite(manifest: Path, program: str, environment: Mapping[str, str]) -> None:
    """Fitting takes minutes, so its result is kept until that file is deleted."""
    kept = STATE / "fitted" / f"{hashlib.sha256(manifest.read_bytes()).hexdigest()[:12]}.yaml"
    if not kept.exists():
        data = manifest.with_name("sample.jsonl")
        data.write_text("".join(json.dumps({"text": text}) + "\n" for text in prose.library_sentences()))
        command: list[str | Path] = [program, "fit", manifest, data, "--out", manifest]
        if subprocess.run(command, env={**os.environ, **environment}, stdout=sys.stderr).returncode:
            raise BenchError("ensemblectl fit failed")
        kept.parent.mkdir(exist_ok=True)
        shutil.copy(manifest, kept)  # unchanged, if no setting was faster
    print(f"serving the fitted manifest {kept}", file=sys.stderr)
    shutil.copy(kept, manifest)
