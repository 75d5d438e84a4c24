"""`run` as the first process of a container, here a PID namespace of its own."""

import shutil
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

from tests.serving import eventually, python_model, serve, service

CONTAINER = ("unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child")
# The shell ends at once and leaves its child behind. The model must still get the shell's status.
ORPHANING = """
import subprocess

def predict(x):
    return x + subprocess.run("cat /dev/null & exit 3", shell=True, capture_output=True).returncode
"""


@pytest.fixture
def served():
    if not shutil.which("unshare") or subprocess.run([*CONTAINER, "true"], capture_output=True).returncode:
        pytest.skip("this system lends no PID namespace")
    manifest = service({"models": [python_model("m", ORPHANING)]})
    with serve(manifest, command=(*CONTAINER, sys.executable, "-m", "ensemblectl")) as served:
        (served.first,) = psutil.Process(served.process.pid).children()
        try:
            yield served
        finally:
            served.process.kill()  # `unshare` ignores Ctrl-C


def only_child(process):
    return eventually(lambda: len(children := process.children()) == 1 and children[0], 10)


def test_orphans_are_reaped_and_sigterm_ends_it_cleanly(served):
    assert served.infer({"x": np.float32([[1, 2]])})["y"].tolist() == [[4, 5]]
    assert only_child(served.first).cmdline() == served.first.cmdline()  # the server, and no zombie
    served.first.terminate()
    assert served.process.wait(30) == 0


def test_the_container_ends_with_the_status_of_a_server_that_was_killed(served):
    only_child(served.first).kill()
    assert served.process.wait(30) == 128 + signal.SIGKILL
