"""Find the real programs that `hack/tools` installs."""

import os
from pathlib import Path
from typing import NoReturn

import pytest

ROOT = Path(__file__).parent.parent


def program(name: str) -> str:
    """The program's path. Without it the test cannot run."""
    path = Path(os.environ.get("TOOLS_DIR", ROOT / ".tools")).resolve() / "bin" / name
    if not path.exists():
        unavailable(f"{name} is not installed; install micromamba and run hack/tools")
    return str(path)


def unavailable(advice: str) -> NoReturn:
    """Skip the test, except in CI, where a skip would hide a fault."""
    if os.environ.get("CI") == "true":
        pytest.fail(advice)
    pytest.skip(advice)
