"""From a fetched artifact to a model that serves: load it, warm it up, start it. Next: `running/`."""

import asyncio
import gc
import logging
from dataclasses import replace

from ensemble_runtime.batching.rows import take
from ensemble_runtime.errors import LoadError
from ensemble_runtime.models import devices, formats, sizing
from ensemble_runtime.models.compiling import int8
from ensemble_runtime.models.interface import CheckedPass, Loaded, Setup, bucket
from ensemble_runtime.models.progress import Progress
from ensemble_runtime.models.running.forward import CheckedForward, repeated
from ensemble_runtime.models.running.gpu_gate import gated
from ensemble_runtime.models.running.runner import Runner
from ensemble_runtime.models.signatures.scores import without_activations
from ensemble_runtime.models.warmup.comparing import tolerance_of
from ensemble_runtime.models.warmup.guard import Guard
from ensemble_runtime.models.warmup.warm_up import Verdict, warm_up
from ensemble_runtime.observability import metrics
from ensemble_runtime.signature import BATCH, Signature
from ensemble_runtime.spec.fields import seconds
from ensemble_runtime.spec.model import USUAL_BATCH_ROWS, Model
from ensemble_runtime.tensors import Tensors

log = logging.getLogger(__name__)

_MOST_PREPARED_ROWS = 1024


def start(setup: Setup, digest: str, progress: Progress, loop: asyncio.AbstractEventLoop) -> Runner:
    """Blocks, so it is called on a thread other than the event loop's."""
    model = setup.model
    int8.check_device(setup)
    loaded, verdict = _warmed_up(setup, progress, loop)
    if verdict.note:
        log.warning("%s is served unbatched, because %s", model.name, verdict.note)
    if loaded.on_unbatched and not loaded.signature.batched:
        loaded.on_unbatched()
    progress.stage = "choosing its batch size"
    measured = sizing.measure(setup, loaded, verdict)
    progress.stage = "compiling" if model.is_rewritten else "starting its instances"
    assert setup.cores is not None
    runner = Runner(
        _gated_whole(CheckedForward(model.name, loaded), setup.device),
        setup.cores,
        digest=digest,
        max_rows=measured.rows if measured else _max_rows(setup, loaded),
        instances=model.instances or loaded.instances,
        timeout=seconds(model.pass_timeout),
        note=verdict.note,
        guard=_guard(model, loaded, verdict.unproven, loop),
    )
    runner.measured = measured
    metrics.MAX_BATCH_ROWS.labels(model.name).set(runner.max_rows if loaded.signature.batched else 1)
    try:
        _start_instances(runner, setup, loaded, verdict.example)
        int8.check_applied(setup, verdict.note)
    except LoadError:
        runner.close()
        raise
    devices.report_gpu_memory()
    if loaded.inline:
        loop.call_soon_threadsafe(devices.use_threads, setup.threads)
    return runner


def _max_rows(setup: Setup, loaded: Loaded) -> int:
    allowed = setup.model.batching.full_batch
    return min(allowed, loaded.max_rows or allowed)


def _warmed_up(setup: Setup, progress: Progress, loop: asyncio.AbstractEventLoop) -> tuple[Loaded, Verdict]:
    """The model, with the signature that it lives up to and with no trace of the warm-up in its state."""
    progress.stage = "loading the model and its framework"
    loaded = _load(setup)
    int8.check_format(setup, loaded)
    devices.use_threads(setup.threads)
    if not loaded.signature.batched and not loaded.pure:  # a pass may cost money or have side effects
        return loaded, Verdict(loaded.signature, note=loaded.note)
    if loaded.whole_requests:  # its rows are never merged, so there is no promise to test
        return loaded, Verdict(loaded.signature)
    if setup.stand_in is not None:  # a test may count its calls, or have it fail
        return loaded, Verdict(loaded.signature)
    progress.stage = "warming up"
    state = loaded.state() if loaded.state else None
    verdict = _verdict(setup, loaded, loop)
    if loaded.state and loaded.state() != state:
        progress.stage = "loading the model again"
        loaded = _loaded_again(setup) or loaded
        gc.collect()  # or the first copy's weights would stay in memory
        verdict = replace(verdict, example=None)  # preparing would leave a trace too
    return replace(loaded, signature=verdict.signature), verdict


def _load(setup: Setup) -> Loaded:
    loaded = gated(formats.load, setup.device)(setup)
    return replace(
        loaded,
        forward=gated(loaded.forward, setup.device),
        prepare=loaded.prepare and gated(loaded.prepare, setup.device),
    )


def _gated_whole(work: CheckedForward, device: str) -> CheckedForward:
    """A pass uses the GPU outside `forward` too, to fetch the tensors that a Python function returns."""
    if device == "cuda":
        work.run = gated(work.run, device)  # type: ignore[method-assign]
        work.run_async = gated(work.run_async, device)  # type: ignore[method-assign]
    return work


def _verdict(setup: Setup, loaded: Loaded, loop: asyncio.AbstractEventLoop) -> Verdict:
    name = setup.model.name
    run = _uncounted(name, replace(loaded, signature=without_activations(loaded.signature)), loop)
    return warm_up(name, loaded, run, _max_rows(setup, loaded), setup.device)


def _loaded_again(setup: Setup) -> Loaded | None:
    """None for a model that can be built only once, such as one that binds a port or registers a metric."""
    log.info("%s is loaded again, because the warm-up changed its state", setup.model.name)
    try:
        return _load(replace(setup, again=True))
    except LoadError as error:
        log.warning(
            "%s keeps the state that the warm-up left, because it cannot be built twice (%s). "
            "If that state changes its answers, remove `batch` from its shapes",
            *(setup.model.name, error),
        )
        return None


def _guard(
    model: Model, loaded: Loaded, unproven: str | None, loop: asyncio.AbstractEventLoop
) -> Guard | None:
    if not unproven:
        return None
    name = model.name
    log.info("%s has its first batches checked against solo runs, because %s", name, unproven)
    tolerance = tolerance_of(
        loaded.signature, int8.TOLERANCE if model.precision == "int8" else loaded.tolerance
    )
    return Guard(name, loaded.signature, _uncounted(name, loaded, loop), tolerance)


def _uncounted(name: str, loaded: Loaded, loop: asyncio.AbstractEventLoop) -> CheckedPass:
    """Runs passes that no metric shows, from any thread but the event loop's."""
    work = CheckedForward(name, loaded)

    def run(inputs: Tensors) -> Tensors:
        if work.is_async:
            return asyncio.run_coroutine_threadsafe(work.run_async(inputs), loop).result()
        return work.run(inputs)

    return run


def _start_instances(runner: Runner, setup: Setup, loaded: Loaded, example: Tensors | None) -> None:
    model = setup.model
    signature = loaded.signature
    runner.can_compile = bool(loaded.prepare and example and signature.batched)
    if model.compile and loaded.prepare and not runner.can_compile:
        log.warning(
            "%s runs uncompiled: only a batched model that has warmed up and keeps no state can be compiled",
            model.name,
        )

    def prepare() -> None:
        devices.use_threads(setup.threads)
        if (
            loaded.prepare
            and example
            and signature.batched
            and (model.is_rewritten or setup.device == "cuda")
        ):
            loaded.prepare(_batches(example, signature, loaded.min_rows, runner.max_rows, setup.device))

    runner.start(prepare)
    runner.is_compiled = setup.compiled.is_set()


def _batches(example: Tensors, signature: Signature, least: int, most: int, device: str) -> list[Tensors]:
    """A batch of each size that is worth preparing for, largest first."""
    rows = signature.check_inputs(example)[BATCH]
    sizes = {max(min(bucket(size), most), least) for size in range(1, min(most, _MOST_PREPARED_ROWS) + 1)}
    if device == "cpu":  # there they are only timed against the original, which a few large ones show
        sizes = {n for n in sizes if n <= USUAL_BATCH_ROWS or n.bit_count() == 1 or n == max(sizes)}
    full = repeated(signature.inputs, example, rows, max(sizes))
    return [take(signature.inputs, full, 0, size) for size in sorted(sizes, reverse=True)]
