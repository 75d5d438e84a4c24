"""Fetches and starts a pod's models, off the event loop. Next: `sources/`, then `starting.py`."""

import asyncio
import contextlib
import hashlib
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import TypeAlias, TypeVar

from ensemble_runtime.errors import LoadError, ServingError
from ensemble_runtime.models import devices
from ensemble_runtime.models.interface import Setup
from ensemble_runtime.models.progress import Progress
from ensemble_runtime.models.running.forward import describe
from ensemble_runtime.models.running.runner import Runner
from ensemble_runtime.models.starting import start
from ensemble_runtime.spec.model import Model
from ensemble_runtime.spec.placement import PodConfig

log = logging.getLogger(__name__)

T = TypeVar("T")
_Fetched: TypeAlias = tuple[Path | None, str]  # the artifact, and the digest that replicas compare


async def load_models(config: PodConfig) -> dict[str, Runner]:
    """Downloads run together. Loads take turns, since importing a framework is not thread-safe."""
    for model in config.models:
        if model.requirements:  # before any model imports a version that another would replace
            from ensemble_runtime.models.sources.requirements import provide

            with Progress(model.name, "installing its requirements"):
                await _off_loop(model, provide, model.requirements, install=not config.local)
    downloads = [_off_loop(model, _fetch, model, config) for model in config.models]
    cores = devices.Cores(config)
    try:
        return {
            model.name: await _load(model, config, download, cores)
            for model, download in zip(config.models, downloads, strict=True)
        }
    finally:
        for download in downloads:
            if not download.cancel() and not download.cancelled():
                download.exception()  # only the first failure is reported


async def _load(
    model: Model, config: PodConfig, download: asyncio.Future[_Fetched], cores: devices.Cores
) -> Runner:
    log.info("loading %s", model.name)
    with Progress(model.name, "fetching its artifact") as progress:
        path, digest = await download
        device = await _off_loop(model, devices.device_of, model, config)
        setup = Setup(model, path, device, devices.threads_of(model, config), cores)
        runner = await _off_loop(model, start, setup, digest, progress, asyncio.get_running_loop())
    log.info("%s is ready in %.1fs", model.name, progress.seconds)
    return runner


def _off_loop(model: Model, work: Callable[..., T], *args: object, **keywords: object) -> asyncio.Future[T]:
    """Not an executor's thread, which Ctrl-C would have to wait for."""
    done: Future[T] = Future()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            with _blamed_on(model):
                done.set_result(work(*args, **keywords))
        except LoadError as error:
            done.set_exception(error)

    threading.Thread(target=run, name=f"load-{model.name}", daemon=True).start()
    return asyncio.wrap_future(done)


@contextlib.contextmanager
def _blamed_on(model: Model) -> Iterator[None]:
    place = f"model {model.name!r}"
    try:
        yield
    except BaseException as error:
        cause = str(error) if isinstance(error, LoadError | ServingError) else describe(error)
        raise LoadError(cause if cause.startswith(place) else f"{place}: {cause}") from error


def _fetch(model: Model, config: PodConfig) -> _Fetched:
    path = None
    digest = ""
    if model.uri and model.scheme != "builtin":
        from ensemble_runtime.models.sources import fetch

        artifact = fetch(model, config)
        path = artifact.path
        digest = artifact.digest
    return path, hashlib.sha256(f"{digest}\n{model.code or ''}".encode()).hexdigest()
