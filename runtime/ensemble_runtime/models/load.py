"""From a pod's configuration to models that are ready: fetch, load, warm up, start. Next: `running/`."""

import asyncio
import contextlib
import gc
import hashlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ensemble_runtime.batching.rows import take
from ensemble_runtime.errors import LoadError, ServingError
from ensemble_runtime.models import devices, formats
from ensemble_runtime.models.calling import SignatureError
from ensemble_runtime.models.interface import CheckedPass, Loaded, Setup, bucket
from ensemble_runtime.models.running.forward import CheckedForward, describe, repeated
from ensemble_runtime.models.running.runner import Runner
from ensemble_runtime.models.warmup.comparing import tolerance_of
from ensemble_runtime.models.warmup.guard import Guard
from ensemble_runtime.models.warmup.warm_up import Verdict, warm_up
from ensemble_runtime.signature import BATCH, Signature
from ensemble_runtime.spec.fields import seconds
from ensemble_runtime.spec.model import Model
from ensemble_runtime.spec.placement import PodConfig
from ensemble_runtime.tensors import Tensors

log = logging.getLogger(__name__)

T = TypeVar("T")

_MOST_PREPARED_ROWS = 1024


async def load_models(config: PodConfig) -> dict[str, Runner]:
    """Downloads run together. Loads take turns, since importing a framework is not thread-safe."""
    loop = asyncio.get_running_loop()
    for model in config.models:
        if model.requirements:  # before any model imports a version that another would replace
            from ensemble_runtime.models.sources.requirements import provide

            await _off_loop(model, provide, model.requirements, install=not config.local)
    downloads = [_off_loop(model, _fetch, model, config) for model in config.models]
    runners = {}
    cores = devices.Cores(config)
    try:
        for model, download in zip(config.models, downloads, strict=True):
            log.info("loading %s", model.name)
            started = time.monotonic()
            path, digest = await download
            device = await _off_loop(model, devices.device_of, model, config)
            setup = Setup(model, path, device, devices.threads_of(model, config), cores)
            runners[model.name] = await _off_loop(model, _load, setup, digest, cores, loop)
            log.info("%s is ready in %.1fs", model.name, time.monotonic() - started)
    finally:
        for download in downloads:
            if not download.cancel() and not download.cancelled():
                download.exception()  # only the first failure is reported
    return runners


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


def _fetch(model: Model, config: PodConfig) -> tuple[Path | None, str]:
    path = None
    digest = ""
    if model.uri and model.scheme != "builtin":
        from ensemble_runtime.models.sources import fetch

        artifact = fetch(model, config)
        path = artifact.path
        digest = artifact.digest
    return path, hashlib.sha256(f"{digest}\n{model.code or ''}".encode()).hexdigest()


def _load(setup: Setup, digest: str, cores: devices.Cores, loop: asyncio.AbstractEventLoop) -> Runner:
    model = setup.model
    loaded = formats.load(setup)
    devices.use_threads(setup.threads)
    max_rows = min(model.batching.max_batch_size, loaded.max_rows or model.batching.max_batch_size)
    is_warmed_up = loaded.signature.batched or loaded.pure  # others may cost money or have side effects
    state = loaded.state() if loaded.state and is_warmed_up else None
    verdict = _warmed_up(setup, loaded, max_rows, loop) if is_warmed_up else Verdict(loaded.signature)
    signature = verdict.signature
    example = verdict.example
    if loaded.state and is_warmed_up and loaded.state() != state:
        loaded = _loaded_again(setup) or loaded
        gc.collect()  # or the first copy's weights would stay in memory
        example = None  # preparing would leave a trace too
    if verdict.note:
        log.warning("%s is served unbatched, because %s", model.name, verdict.note)
    if loaded.on_unbatched and not signature.batched:
        loaded.on_unbatched()
    if model.compile and loaded.prepare and not (example and signature.batched):
        log.warning(
            "%s runs uncompiled: only a batched model that has warmed up and keeps no state can be compiled",
            model.name,
        )
    loaded = replace(loaded, signature=signature)
    guard = None
    if verdict.unproven:
        log.info(
            "%s has its first batches checked against solo runs, because %s", model.name, verdict.unproven
        )
        tolerance = tolerance_of(signature, loaded.tolerance)
        guard = Guard(model.name, signature, _uncounted(model.name, loaded, loop), tolerance)
    runner = Runner(
        CheckedForward(model.name, loaded),
        cores,
        digest=digest,
        max_rows=max_rows,
        instances=model.instances or loaded.instances,
        timeout=seconds(model.pass_timeout),
        note=verdict.note,
        guard=guard,
    )

    def prepare() -> None:
        devices.use_threads(setup.threads)
        if loaded.prepare and example and signature.batched and (model.compile or setup.device == "cuda"):
            loaded.prepare(_batches(example, signature, loaded.min_rows, max_rows))

    runner.start(prepare)
    devices.report_gpu_memory()
    if loaded.inline:
        loop.call_soon_threadsafe(devices.use_threads, setup.threads)
    return runner


def _warmed_up(setup: Setup, loaded: Loaded, max_rows: int, loop: asyncio.AbstractEventLoop) -> Verdict:
    name = setup.model.name
    try:
        return warm_up(name, loaded, _uncounted(name, loaded, loop), max_rows, setup.device)
    except SignatureError:
        if loaded.looser is None:
            raise
        return _warmed_up(setup, replace(loaded, signature=loaded.looser, looser=None), max_rows, loop)


def _loaded_again(setup: Setup) -> Loaded | None:
    """None for a model that can be built only once, such as one that binds a port or registers a metric."""
    log.info("%s is loaded again, because the warm-up changed its state", setup.model.name)
    try:
        return formats.load(replace(setup, again=True))
    except LoadError as error:
        log.warning(
            "%s keeps the state that the warm-up left, because it cannot be built twice (%s). "
            "If that state changes its answers, remove `batch` from its shapes",
            *(setup.model.name, error),
        )
        return None


def _uncounted(name: str, loaded: Loaded, loop: asyncio.AbstractEventLoop) -> CheckedPass:
    """Runs passes that no metric shows, from any thread but the event loop's."""
    work = CheckedForward(name, loaded)

    def run(inputs: Tensors) -> Tensors:
        if work.is_async:
            return asyncio.run_coroutine_threadsafe(work.run_async(inputs), loop).result()
        return work.run(inputs)

    return run


def _batches(example: Tensors, signature: Signature, least: int, most: int) -> list[Tensors]:
    """A batch of each size that is worth preparing for, largest first."""
    rows = signature.check_inputs(example)[BATCH]
    sizes = {max(min(bucket(size), most), least) for size in range(1, min(most, _MOST_PREPARED_ROWS) + 1)}
    full = repeated(signature.inputs, example, rows, max(sizes))
    return [take(signature.inputs, full, 0, size) for size in sorted(sizes, reverse=True)]
