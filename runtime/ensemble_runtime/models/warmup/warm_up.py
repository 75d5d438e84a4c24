"""Decides how a model is served, from how it answers sample inputs. `guard.py` takes over where it cannot."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ensemble_runtime.batching.rows import take
from ensemble_runtime.errors import ServingError
from ensemble_runtime.models.interface import CheckedPass, Loaded
from ensemble_runtime.models.signatures.declared import resized
from ensemble_runtime.models.warmup import acceptance
from ensemble_runtime.models.warmup.acceptance import FEW_ROWS, MOST_ELEMENTS, RefusedError, free_dims
from ensemble_runtime.models.warmup.checks import Trial
from ensemble_runtime.models.warmup.comparing import is_uniform, tolerance_of
from ensemble_runtime.models.warmup.observed import Observer
from ensemble_runtime.models.warmup.samples import Floats, Samples, is_mask
from ensemble_runtime.signature import ANY, BATCH, Signature
from ensemble_runtime.tensors import FLOATS, Tensors

log = logging.getLogger(__name__)

_MOST_ROWS = 1024
_MOST_SECONDS = 60  # for a full batch
_QUICK_SECONDS = 2
_LONG = (72, 120)  # a length and what it is padded to, within the 128 positions of a small model
_SOME_ROWS = 8  # where the rows are known to be independent, and for further trials of a large model
_SMALL_ELEMENTS = 2**20
_ORDINARY: tuple[Floats, ...] = ("signed", "unit")  # tried in turn


@dataclass(frozen=True)
class Verdict:
    signature: Signature  # the one that the model lives up to
    example: Tensors | None = None  # inputs that it took
    unproven: str | None = None  # why its promises must be checked on real requests
    note: str | None = None  # why it is not batched, though it might have been
    # Whether so many rows are independent too, where only the trial of a full batch has shown that they are.
    holds_for: Callable[[int], bool] | None = None


class _DependentError(Exception):
    """Why the model cannot be batched."""


def warm_up(name: str, loaded: Loaded, run: CheckedPass, max_rows: int, device: str) -> Verdict:
    """`run` gives the outputs before their activations, so that a second softmax can be noticed."""
    signature = loaded.signature
    observer = Observer(run, signature)
    try:
        verdict = _WarmUp(name, loaded, observer, max_rows, device).verdict()
    except _DependentError as error:
        fixed = loaded.min_rows == loaded.max_rows
        unbatched = resized(signature, {BATCH: loaded.min_rows}) if fixed else signature.unbatched()
        verdict = Verdict(unbatched, note=str(error))
    return replace(verdict, signature=observer.described(verdict.signature))


class _WarmUp:
    def __init__(self, name: str, loaded: Loaded, run: CheckedPass, max_rows: int, device: str) -> None:
        self._name = name
        self._loaded = loaded
        self._signature = loaded.signature
        self._run = run
        self._tolerance = tolerance_of(loaded.signature, loaded.tolerance)
        # An index out of range would break the CUDA context, so ranges cannot be found by trial there.
        self._may_widen = device == "cpu"
        # Several rows even where a pass takes one, because slicing a request relies on the promise too.
        self._rows = min(max(max_rows, FEW_ROWS), loaded.max_rows or _MOST_ROWS, _MOST_ROWS)
        self._some_rows = min(_SOME_ROWS, loaded.max_rows or _SOME_ROWS)

    def verdict(self) -> Verdict:
        signature = self._signature
        loaded = self._loaded
        if loaded.example:
            trial = self._trial(loaded.example(FEW_ROWS if loaded.independent else self._some_rows))
            if not loaded.independent:
                self._check_rows(trial, self._tolerance)
            return Verdict(signature, trial.inputs)
        try:
            samples = acceptance.accepted(loaded, self._run)
        except RefusedError as error:
            return self._unsampled(f"it refused sample inputs ({error})")
        seconds = acceptance.seconds_for_a_row(samples, self._run) or 0
        is_slow = seconds * self._rows > _MOST_SECONDS
        if is_slow:
            self._rows = self._some_rows = min(FEW_ROWS, self._rows)
        elif self._may_widen:
            samples = acceptance.widened(samples, self._run, seconds, cost_follows_shapes=loaded.inline)
        self._vary_sizes(samples)
        trials = self._trials(samples, is_quick=seconds * self._rows < _QUICK_SECONDS)
        if not signature.batched or not trials:
            return self._unsampled("it takes sample inputs only in some batches")
        first = next(iter(trials.values()))
        self._refuse_random_sizes(first)
        unproven = None
        if loaded.independent:  # a second line of defence, which rounding must never trip
            self._check_rows(first, np.inf)
        else:
            for kind, trial in trials.items():
                self._check_rows(trial, self._tolerance if kind == "ordinary" else np.inf)
            unproven = "a full batch takes too long" if is_slow else self._why_unproven(list(trials.values()))
        if signature.padded_dims:
            try:
                changed = self._changed_by_padding(samples)
            except RefusedError as error:
                changed = None
                unproven = str(error)
            if changed:
                signature = self._unpadded(changed)
        example = take(signature.inputs, first.inputs, 0, FEW_ROWS)
        holds_for = None if loaded.independent else partial(self._holds_for, samples)
        return Verdict(signature, example, unproven, holds_for=holds_for)

    def _holds_for(self, samples: Samples, rows: int) -> bool:
        trial = self._first_taken(samples.make(rows, kind, seed=5) for kind in _ORDINARY)
        try:
            if trial:
                self._check_rows(trial, self._tolerance)
        except _DependentError:
            return False
        return trial is not None

    def _unsampled(self, why: str) -> Verdict:
        signature = self._signature
        loaded = self._loaded
        if not signature.batched or (loaded.independent and not signature.padded_dims):
            return Verdict(signature, note=loaded.note)
        if not loaded.independent and (free := _with_own_size(signature)):
            raise _DependentError(f"a size of output {free!r} may depend on all rows, and {why}")
        return Verdict(signature, unproven=why)

    def _trial(self, inputs: Tensors) -> Trial:
        return Trial(self._signature, self._run, inputs, self._run(inputs), self._tolerance)

    def _first_taken(self, candidates: Iterator[Tensors]) -> Trial | None:
        for inputs in candidates:
            # Real inputs may never be like these, so even a misfit only counts as a refusal.
            with contextlib.suppress(ServingError):
                return self._trial(inputs)
        return None

    def _trials(self, samples: Samples, is_quick: bool) -> dict[str, Trial]:
        """A full batch of ordinary values, and others of all sizes and with gaps, if the model takes them."""
        rows = self._some_rows if self._loaded.independent else self._rows
        full = _fitting(samples, rows, MOST_ELEMENTS)
        ordinary = (samples.make(n, kind, seed=1) for n in (full, min(FEW_ROWS, full)) for kind in _ORDINARY)
        trials = {"ordinary": self._first_taken(ordinary)}
        if any(tensor.datatype in FLOATS and tensor.shape for tensor in self._signature.inputs):
            wide = samples.make(
                _fitting(samples, full if is_quick else self._some_rows, _SMALL_ELEMENTS), "wide", seed=2
            )
            positive = {name: np.abs(a) if a.dtype.kind == "f" and a.ndim else a for name, a in wide.items()}
            trials["wide"] = self._first_taken(iter([wide, positive]))
            if self._may_widen and not self._loaded.independent:
                trials["missing"] = self._first_taken(
                    iter([samples.make(min(FEW_ROWS, full), "missing", seed=4)])
                )
        return {kind: trial for kind, trial in trials.items() if trial}

    def _vary_sizes(self, samples: Samples) -> None:
        """So that a free size of an output is seen to follow those of the inputs, or not to."""
        if free_dims(self._signature.inputs) and _with_own_size(self._signature):
            doubled = {dim: 2 * size for dim, size in samples.sizes.items()}
            larger = replace(samples, sizes=doubled, free=2 * samples.free)
            if larger.elements(FEW_ROWS) <= MOST_ELEMENTS:
                self._first_taken(iter([larger.make(min(2, self._rows))]))

    def _refuse_random_sizes(self, trial: Trial) -> None:
        """Such an output cannot be compared, and its size may come from the longest row."""
        free = [tensor for tensor in self._signature.outputs if free_dims((tensor,))]
        for tensor in replace(trial).random_outputs(repeats=2) if free else ():
            if tensor in free:
                raise _DependentError(f"output {tensor.name!r} is random and has a free size")

    def _check_rows(self, trial: Trial, rounding: float) -> None:
        try:
            name = trial.changed_by_other_rows(rounding) or trial.changed_with_the_same_draws()
        except ServingError as error:
            why = f"it took a batch, but then failed on the same rows ({error})"
            raise _DependentError(f"its rows affect each other: {why}") from None
        if name:
            why = f"output {name!r} for a row alone is not what it is in a batch"
            raise _DependentError(f"its rows affect each other: {why}")

    def _why_unproven(self, trials: list[Trial]) -> str | None:
        signature = self._signature
        if acceptance.takes_unknown_bytes(signature):
            return "sample texts may be unlike its real inputs"
        if not self._may_widen:
            return "only small values are tried on a GPU"
        for trial in trials:
            if not all(is_uniform(trial.answer[t.name], t.batch_axis) for t in signature.outputs):
                return None
        return "it gave the same answer for every sample"

    def _changed_by_padding(self, samples: Samples) -> str | None:
        dims = self._signature.padded_dims
        usual = {dim: samples.sizes.get(dim, samples.free) for dim in dims}
        pairs = [
            ({dim: size // 4 + 1 for dim, size in usual.items()}, usual),
            ({dim: max(size - 1, 1) for dim, size in usual.items()}, usual),
            (usual, {dim: 2 * size for dim, size in usual.items()}),  # for a model that takes only multiples
        ]
        if len(dims) == 1 and usual[dims[0]] < _LONG[0]:
            pairs.append(({dims[0]: _LONG[0]}, {dims[0]: _LONG[1]}))
        checked = False
        for short, long in pairs:
            trial = self._first_taken(self._of_length(samples, short)) if short != long else None
            try:
                if trial and (name := trial.changed_by_padding(long)):
                    return f"padding changes output {name!r}"
            except ServingError as error:
                if long is usual:  # it has taken this size, so the padding is what it refuses
                    return f"it fails on padded rows ({error})"
            else:
                checked = checked or trial is not None
        if not checked:
            raise RefusedError("it took sample inputs of only one size")
        return None

    def _of_length(self, samples: Samples, sizes: Mapping[str, int]) -> Iterator[Tensors]:
        """An integer for each row may be its length, and must then not reach into the padding."""
        samples = replace(samples, sizes={**samples.sizes, **sizes})
        # A small change shows in any row of scores, but in only some rows of class numbers.
        gives_scores = all(tensor.datatype in FLOATS for tensor in self._signature.outputs)
        rows = _fitting(samples, self._some_rows if gives_scores else self._rows, _SMALL_ELEMENTS)
        length = min(sizes.values())
        counts = [
            tensor.name
            for tensor in self._signature.inputs
            if set(tensor.shape) - {1} == {BATCH} and "INT" in tensor.datatype and not is_mask(tensor)
        ]
        for kind in _ORDINARY:
            inputs = samples.make(rows, kind, seed=3)
            if counts:
                yield inputs | {name: np.full_like(inputs[name], length) for name in counts}
            yield inputs | {name: np.minimum(inputs[name], length - 1) for name in counts}

    def _unpadded(self, why: str) -> Signature:
        log.warning(
            "%s is not padded, so only equal shapes share a pass: %s. Does it take a mask?", self._name, why
        )
        inputs = tuple(replace(tensor, pad_value=None) for tensor in self._signature.inputs)
        return replace(self._signature, inputs=inputs)


def _fitting(samples: Samples, rows: int, elements: int) -> int:
    """As many of these rows as fit in so many elements, but a few in any case."""
    return min(rows, max(elements // max(samples.elements(1), 1), FEW_ROWS))


def _with_own_size(signature: Signature) -> str | None:
    """An output with a free size that no input gives."""
    given = free_dims(signature.inputs) - {ANY}
    return next((tensor.name for tensor in signature.outputs if free_dims((tensor,)) - given), None)
