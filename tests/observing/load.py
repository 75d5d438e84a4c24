"""Keep a service busy, or hold it still, while a test looks at it."""

import contextlib
import os
import signal
import threading

import psutil

from ensemble_runtime.errors import ServingError
from tests.serving import eventually


@contextlib.contextmanager
def calling(*calls, pause=0.02):
    """Repeat each function in a thread of its own, whether or not the service answers."""
    done = threading.Event()

    def repeat(call):
        while not done.wait(pause):
            with contextlib.suppress(ServingError):
                call()

    threads = [threading.Thread(target=repeat, args=(call,)) for call in calls]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()


@contextlib.contextmanager
def paused(pid):
    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)
