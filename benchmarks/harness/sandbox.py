"""Installs the peers, then shuts the run into namespaces that have only loopback and end with it."""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

import psutil

from benchmarks.sides import venv

REQUIREMENTS = {
    "triton": ["nvidia-pytriton==0.7.0"],
    "bentoml": ["bentoml==1.4.40", "uvloop", "httptools"],
    "ray": ["ray[serve]==2.60.0", "httptools"],
    "mosec": ["mosec==0.9.8"],
    # MLServer's workers do not start on a later uvloop.
    "mlserver": ["mlserver==1.7.1", "mlserver-xgboost==1.7.1", "xgboost==3.2.0", "uvloop==0.21.0"],
    # infinity needs NumPy 1 and transformers 4, and these are releases that work with them.
    "infinity": [
        *("infinity-emb[server,torch,optimum]==0.0.78", "optimum-onnx==0.1.0", "transformers==4.53.3"),
        *("optimum==2.1.0", "scipy==1.15.3", "kernels==0.6.2"),
    ],
    "llama": ["gguf==0.19.0"],
    "py-spy": ["--ignore-installed", "py-spy"],  # its program must be here, even if the project has it
}
_FROM_CONDA_FORGE = {"llama": "llama.cpp=9222=cpu*"}
_PACKAGES = {"wrk": "wrk", "h2load": "nghttp2-client", "ip": "iproute2", "unshare": "util-linux"}


def require(programs: Iterable[str]) -> None:
    if missing := [program for program in programs if not shutil.which(program)]:
        packages = " ".join(_PACKAGES[program] for program in missing)
        sys.exit(f"{', '.join(missing)} not found; on Debian or Ubuntu: apt-get install {packages}")


def install(names: Iterable[str]) -> None:
    """A virtual environment each. All see the project's too, so that every side runs the same torch."""
    for name in sorted(REQUIREMENTS.keys() & set(names)):
        folder, wanted = venv(name), " ".join([*REQUIREMENTS[name], sys.prefix])
        if (folder / "installed").exists() and (folder / "installed").read_text() == wanted:
            continue
        print(f"installing {name} into {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", folder], check=True)
        (site,) = folder.glob("lib/python*/site-packages")
        (site / "project.pth").write_text(sysconfig.get_path("purelib"))
        pip = [f"{folder}/bin/python", "-m", "pip", "install", "-qq", "--no-warn-conflicts"]
        subprocess.run([*pip, *REQUIREMENTS[name]], check=True)
        if name in _FROM_CONDA_FORGE:
            _install_program(_FROM_CONDA_FORGE[name], folder / "conda")
        (folder / "installed").write_text(wanted)


def _install_program(package: str, prefix: Path) -> None:
    if not shutil.which("micromamba"):
        sys.exit(f"micromamba not found; it is needed to install {package} from conda-forge")
    command = ["micromamba", "create", "--quiet", "--yes", "--override-channels", "--channel", "conda-forge"]
    subprocess.run([*command, "--prefix", str(prefix), package], check=True)


def is_inside() -> bool:
    up = [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup]
    return os.getpid() == 1 and up == ["lo"]


def enter() -> NoReturn:
    """Run this command again inside. Some peers listen on every interface, or look for a cloud's metadata."""
    require(["ip", "unshare"])
    user = ["--map-root-user"] if os.geteuid() else []
    # A private /dev/shm takes a killed peer's shared memory with it.
    script = 'ip link set lo up && mount -t tmpfs shm /dev/shm && exec "$@"'
    namespaces = [*user, "--net", "--pid", "--mount-proc", "--kill-child"]
    os.execvp(
        "unshare", ["unshare", *namespaces, "sh", "-c", script, "-", sys.executable, *sys.orig_argv[1:]]
    )
