"""`ensemblectl run` in a process of its own, which ends when the benchmark does, however that ends."""

import contextlib
import os
import re
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import click

from ensemble_runtime.client import KEY_VARIABLE

_BANNER = re.compile(r"Serving \S+ at (\S+)")
_PATIENCE_SECONDS = 10


@contextlib.contextmanager
def running(
    file: Path, name: str | None, split: bool, log: IO[str] | None = None
) -> Iterator[tuple[str, str]]:
    """Gives the server's URL and key. Its log goes to stderr, or to the file `log`."""
    if sys.platform == "win32":
        raise click.ClickException("the server needs Linux, macOS or WSL; start it there, and give --url")
    # For a service with `auth`, whose Secret is elsewhere.
    key = os.getenv(KEY_VARIABLE) or secrets.token_urlsafe()
    options = ["--split"] * split + ([f"--name={name}"] if name else [])
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, "--port", "0", *options, "--", str(file)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log,
        env=os.environ | {KEY_VARIABLE: key},
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    ) as process:
        assert process.stdin and process.stdout
        try:
            banner = next(filter(None, map(_BANNER.search, process.stdout)), None)
            if banner is None:
                raise click.ClickException("the server did not start")
            # A model that prints would otherwise fill the pipe and stop.
            reader = threading.Thread(target=_discard, args=(os.dup(process.stdout.fileno()),), daemon=True)
            reader.start()
            yield banner[1], key
        finally:
            process.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_PATIENCE_SECONDS)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _discard(pipe: int) -> None:
    while os.read(pipe, 2**16):
        pass
    os.close(pipe)


def _follow_benchmark() -> None:
    """The system closes the pipe even if the benchmark is killed."""
    _discard(os.dup(sys.stdin.fileno()))
    os.kill(os.getpid(), signal.SIGINT)
    threading.Event().wait(_PATIENCE_SECONDS)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    from ensemblectl.main import main

    threading.Thread(target=_follow_benchmark, daemon=True).start()
    main(["run", *sys.argv[1:]], prog_name="ensemblectl")
