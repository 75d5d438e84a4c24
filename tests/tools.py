"""Find the real programs that `hack/tools` installs."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def program(name: str) -> str:
    """The program's path. Without it the test is skipped, except in CI, where a skip would hide a fault."""
    path = Path(os.environ.get("TOOLS_DIR", ROOT / ".tools")).resolve() / "bin" / name
    if path.exists():
        return str(path)
    advice = f"{name} is not installed; install micromamba and run hack/tools"
    if os.environ.get("CI") == "true":
        pytest.fail(advice)
    pytest.skip(advice)
