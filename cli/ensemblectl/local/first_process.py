"""Do the work of `init` where `run` is the first process of a container, as under `docker run`.

That process adopts every orphan, such as a helper that a model started, and each stays a zombie until it is
waited for. The server cannot wait for any child itself, or it would take the exit status of the models' own
subprocesses. A pod needs none of this, because its first process is the pause container.
"""

import os
import signal
from typing import NoReturn

_SIGNALS = {signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1}
_SI_KERNEL = 0x80


def fork_if_first() -> None:
    """In the first process, this returns only in a child. Call it before any thread starts."""
    if os.getpid() != 1:
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    if server := os.fork():
        _act_as_init(server)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _act_as_init(server: int) -> NoReturn:
    while True:
        received = signal.sigwaitinfo(_SIGNALS)
        # A terminal sends Ctrl-C to the server too, and a second one would cut its requests short.
        is_ctrl_c = received.si_signo == signal.SIGINT and received.si_code == _SI_KERNEL
        if received.si_signo == signal.SIGCHLD:
            _reap(server)
        elif not is_ctrl_c:
            os.kill(server, received.si_signo)


def _reap(server: int) -> None:
    """Wait for every child that has ended. If the server has, exit with its status, as a shell gives it."""
    while True:
        child, status = os.waitpid(-1, os.WNOHANG)
        if not child:
            return
        if child == server:
            code = os.waitstatus_to_exitcode(status)
            os._exit(code if code >= 0 else 128 - code)
