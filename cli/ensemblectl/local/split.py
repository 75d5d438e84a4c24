"""Do for `run --split` what the kubelet does: start each pod's process, replace it, and stop it in order."""

import asyncio
import contextlib
import json
import math
import os
import signal
import socket
import sys
from dataclasses import dataclass, field
from pathlib import Path

import click

from ensemble_runtime.spec.fields import seconds
from ensemble_runtime.spec.placement import PodConfig

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 10.0
_LEAST_SILENCE_SECONDS = 5.0
_MODELS_GRACE_SECONDS = 5.0


@dataclass
class Member:
    name: str
    config: PodConfig
    environment: dict[str, str]
    process: asyncio.subprocess.Process | None = None
    said: str = ""  # once it is ready
    ready: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def longest_silence(self) -> float:
        """As long as a pass may take. The process's own watchdog cannot run while a model holds the GIL."""
        timeouts = [model.pass_timeout for model in self.config.models]
        timeouts += [self.config.spec.timeout] if self.config.spec else []
        return max([_LEAST_SILENCE_SECONDS, *map(seconds, timeouts)])

    def signal(self, number: int) -> None:
        if self.process and self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                self.process.send_signal(number)


def supervise(members: list[Member], folder: Path) -> int:
    return asyncio.run(_Supervisor(members, folder).run())


class _Supervisor:
    def __init__(self, members: list[Member], folder: Path) -> None:
        self._members = members
        self._folder = folder
        self._stop: asyncio.Queue[int] = asyncio.Queue()
        self._stopping = asyncio.Event()
        self._status = 0

    async def run(self) -> int:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._stop.put_nowait, number)
        keepers = {member.name: asyncio.create_task(self._keep(member)) for member in self._members}
        announce = asyncio.create_task(self._announce())
        first = signal.SIGTERM if await self._stop.get() == signal.SIGTERM else signal.SIGINT
        self._stopping.set()
        announce.cancel()
        impatience = asyncio.create_task(self._kill_at_next_interrupt())
        # The routers first: their last requests still need the models.
        for routers, number in ((True, first), (False, signal.SIGINT)):
            group = [member for member in self._members if bool(member.config.spec) == routers]
            for member in group:
                member.signal(number if member.ready.is_set() else signal.SIGKILL)
                if not routers:  # nobody waits for their answers any more, and they may be hung
                    asyncio.get_running_loop().call_later(
                        _MODELS_GRACE_SECONDS, member.signal, signal.SIGKILL
                    )
            await asyncio.gather(*(keepers[member.name] for member in group))
        impatience.cancel()
        return self._status

    async def _kill_at_next_interrupt(self) -> None:
        while await self._stop.get() != signal.SIGINT:
            pass
        for member in self._members:
            member.signal(signal.SIGKILL)

    async def _announce(self) -> None:
        for member in self._members:
            await member.ready.wait()
        for member in self._members:
            if not member.config.spec:
                click.echo(f"{member.name} has its metrics at http://127.0.0.1:{member.config.port}/metrics")
        click.echo(self._members[-1].said)

    async def _keep(self, member: Member) -> None:
        file = self._folder / f"{member.name}.json"
        file.write_text(member.config.dumps(), "utf-8")
        pause = _FIRST_PAUSE
        while not self._stopping.is_set():
            member.ready.clear()
            status = await self._run_once(member, file)
            if self._stopping.is_set():
                return
            if not member.said:  # it has never worked, so it will not the next time
                click.echo(f"{member.name} could not start (exit status {status})", err=True)
                self._status = 1
                self._stop.put_nowait(signal.SIGHUP)
                return
            pause = _FIRST_PAUSE if member.ready.is_set() else min(pause * 2, _LONGEST_PAUSE)
            click.echo(f"{member.name} ended with status {status}; starting another", err=True)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), pause)

    async def _run_once(self, member: Member, file: Path) -> int:
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_unix_connection(sock=ours, limit=2**24)
        with theirs:
            # A session of its own keeps the terminal's Ctrl-C from stopping models before their routers.
            member.process = process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "ensemblectl.local.member", str(file), str(theirs.fileno())),
                env=os.environ | member.environment,
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        if self._stopping.is_set():
            process.kill()
        listening = asyncio.create_task(_probe(member, reader, writer))
        with contextlib.closing(writer):
            status = await process.wait()
        listening.cancel()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # whatever its models started
        return status


async def _probe(member: Member, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Wait until the member is ready, and kill it if it then stops answering."""
    with contextlib.suppress(ConnectionError):
        if not (said := await reader.readline()):
            return
        member.said = json.loads(said)
        member.ready.set()
        while True:
            await asyncio.sleep(1)
            writer.write(b"?")
            # Seconds are counted one by one, so that a supervisor back from Ctrl-Z blames nobody.
            for _ in range(math.ceil(member.longest_silence)):
                with contextlib.suppress(TimeoutError):
                    if not await asyncio.wait_for(reader.read(1), 1):
                        return
                    break
            else:
                click.echo(
                    f"{member.name} has not answered for {member.longest_silence:g}s; killing it", err=True
                )
                member.signal(signal.SIGKILL)
                return
