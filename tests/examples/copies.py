"""Run an example's scripts in a copy of it, so that nothing is written into the repository."""

import shutil
import subprocess
import sys

from tests.serving import EXAMPLES


def copy_of(name, tmp_path_factory):
    folder = tmp_path_factory.mktemp(name)
    shutil.copytree(EXAMPLES / name, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("artifacts"))
    return folder


def script(path, *arguments):
    return subprocess.check_output([sys.executable, path, *arguments], text=True)
