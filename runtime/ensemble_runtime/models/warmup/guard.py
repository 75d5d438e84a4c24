"""Checks on a model's first real batches that batching and padding are safe, if the warm-up could not."""

import logging

from ensemble_runtime.errors import MixedRowsError, ServingError
from ensemble_runtime.models.interface import CheckedPass
from ensemble_runtime.models.warmup.checks import Trial
from ensemble_runtime.models.warmup.comparing import is_uniform
from ensemble_runtime.signature import Signature
from ensemble_runtime.tensors import Tensors

log = logging.getLogger(__name__)

# The checks end once they have covered this many passes and this many rows.
_PASSES = 4
_ROWS = 16
_UNIFORM_SHARE = 1 / 16  # what a pass counts for if its rows all got one answer, which shows little
_ROUNDING = 1e-2  # real values may be large, and their rounding with them


class Guard:
    """For passes whose rows were merged or sliced. Once one fails, the batchers send each request whole."""

    def __init__(self, name: str, signature: Signature, run: CheckedPass, tolerance: float) -> None:
        self._name = name
        self._signature = signature
        self._run = run
        self._tolerance = tolerance
        self._passes = 0.0
        self._rows = 0
        self._has_checked_copies = False
        self._failure: str | None = None

    @property
    def is_satisfied(self) -> bool:
        return self._failure is None and self._passes >= _PASSES and self._rows >= _ROWS

    def refuse_if_failed(self) -> None:
        if self._failure:
            raise MixedRowsError(f"model {self._name!r}: {self._failure}")

    def check(self, inputs: Tensors, answer: Tensors) -> None:
        """Raises unless the answer may be given."""
        trial = Trial(self._signature, self._run, inputs, answer, self._tolerance)
        # Callers that all send the same file, as in a load test, show nothing new after the first time.
        copies = all(
            is_uniform(inputs[t.name], t.batch_axis) for t in self._signature.inputs if t.name in inputs
        )
        if trial.rows > 1 and not (copies and self._has_checked_copies):
            if failure := self._failure_of(trial):
                self._fail(failure)
            self._has_checked_copies = self._has_checked_copies or copies
            if not copies:
                uniform = all(is_uniform(answer[t.name], t.batch_axis) for t in self._signature.outputs)
                self._passes += _UNIFORM_SHARE if uniform else 1
                self._rows += trial.rows
        self.refuse_if_failed()  # also after a check on another thread

    def _failure_of(self, trial: Trial) -> str | None:
        if name := trial.changed_by_other_rows(max(self._tolerance, _ROUNDING)):
            return f"its rows affect each other, as output {name!r} shows. Remove `batch` from its shapes"
        sizes = self._signature.check_inputs(trial.inputs)
        try:
            longer = {dim: 2 * sizes[dim] for dim in self._signature.padded_dims}
            name = trial.changed_by_padding(longer) if longer else None
        except ServingError:  # it has a limit of length
            return None
        return name and f"padding changes output {name!r}. Remove `padValue` from its inputs"

    def _fail(self, failure: str) -> None:
        if self._failure is None:
            log.warning("%s is served unbatched from now on, because %s", self._name, failure)
        self._failure = failure
