"""A router's side of scaling to zero: it reads the operator's files, and tells it which pods are in use."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

from ensemble_runtime.link.discovery import Discovery
from ensemble_runtime.link.sleep import Sleep
from ensemble_runtime.spec.sleep import NOTICES_FILE, Demand, Notice, Notices

_POLL_SECONDS = 1.0
_URGENT_POLL_SECONDS = 0.05  # while requests wait for a pod's address


async def follow(folder: Path, discoveries: Sequence[Discovery], changed: Callable[[], None]) -> None:
    """`changed` is called when a pod gains or loses the right to sleep."""
    sleeps = [discovery.sleep for discovery in discoveries]
    while True:
        with contextlib.suppress(OSError):  # the kubelet may be swapping the files
            if _read(folder, discoveries):
                changed()
        if any(sleep.is_waking for sleep in sleeps):
            await asyncio.sleep(_URGENT_POLL_SECONDS)
        else:
            await _next_change(sleeps, _POLL_SECONDS)


def _read(folder: Path, discoveries: Sequence[Discovery]) -> bool:
    try:
        notices = Notices.model_validate_json((folder / NOTICES_FILE).read_bytes()).pods
    except (FileNotFoundError, ValueError):  # it is empty until the operator has a notice for this router
        notices = {}
    has_changed = False
    for discovery in discoveries:
        sleep = discovery.sleep
        offer = folder / sleep.name
        is_stored = offer.is_file()
        if is_stored and not sleep.is_stored:
            discovery.assume(offer.read_bytes())
        notice = notices.get(sleep.name, Notice(state="Asleep") if is_stored else None)
        has_changed = has_changed or (notice is None) != (sleep.notice is None)
        sleep.tell(notice, is_stored)
    return has_changed


async def report(sleeps: Sequence[Sleep], after: str | None, wait: float) -> Demand:
    """Waits for news, unless there has been some since the version `after`."""
    if after == str(_version(sleeps)):
        await _next_change(sleeps, wait)
    uses = {sleep.name: sleep.use() for sleep in sleeps if sleep.notice}
    return Demand(version=_version(sleeps), pods=uses)


def _version(sleeps: Sequence[Sleep]) -> int:
    return sum(sleep.version for sleep in sleeps)


async def _next_change(sleeps: Sequence[Sleep], seconds: float) -> None:
    changed = asyncio.Event()
    for sleep in sleeps:
        sleep.at_next_change(changed.set)
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await changed.wait()
    finally:
        for sleep in sleeps:
            sleep.forget(changed.set)
