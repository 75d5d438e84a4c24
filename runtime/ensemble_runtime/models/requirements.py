"""A model's pip requirements: installed in a pod, only checked on a user's own machine."""

import importlib
import logging
import shlex
import site
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from ensemble_runtime.errors import LoadError

log = logging.getLogger(__name__)


def provide(requirements: list[str], *, install: bool) -> None:
    missing = [text for text in requirements if not _is_met(Requirement(text))]
    if not missing:
        return
    if not install:
        raise LoadError(f"its requirements are not met; run: pip install {shlex.join(missing)}")
    log.info("installing %s", ", ".join(missing))
    # The image is read-only. Unlike --target, --prefix reuses what the image has, such as torch.
    prefix = Path(tempfile.mkdtemp(prefix="requirements-"))
    flags = ["--quiet", "--no-cache-dir", "--no-input", "--disable-pip-version-check"]
    pip = [sys.executable, "-m", "pip", "install", *flags]
    _run([*pip, "--prefix", str(prefix), *requirements])
    for folder in prefix.glob("lib*/python*/site-packages"):
        sys.path.insert(0, str(folder))
        site.addsitedir(str(folder))
    importlib.invalidate_caches()


def _run(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise LoadError(f"pip could not install its requirements: {done.stderr.strip()[-1000:]}")
    return done.stdout


def _is_met(requirement: Requirement, extra: str = "") -> bool:
    if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
        return True
    try:
        found = metadata.distribution(requirement.name)
    except metadata.PackageNotFoundError:
        return False
    needs = [need for need in map(Requirement, found.requires or ()) if "extra" in str(need.marker)]
    return requirement.specifier.contains(found.version, prereleases=True) and all(
        _is_met(need, wanted) for wanted in requirement.extras for need in needs
    )
