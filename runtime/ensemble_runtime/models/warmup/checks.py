"""Tests the promises of `batch` and `padValue` on one batch: that no row's answer depends on the others."""

import contextlib
import itertools
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ensemble_runtime.batching.rows import merge, take, trim
from ensemble_runtime.models.interface import CheckedPass
from ensemble_runtime.models.warmup.comparing import distance, noise, same
from ensemble_runtime.signature import BATCH, Signature, TensorType
from ensemble_runtime.tensors import FLOATS, Array, Tensors

_SOLO_ROWS = 4  # the others run in two groups, since a pass may take long whatever its size
_REPEATS = 6  # to measure the randomness of an output that differs
_NOISE_MARGIN = 6  # a difference this many times the largest between repeats is not chance
_SECOND_OPINIONS = 8
_FLIPPED_SHARE = 0.01  # of a row's class numbers, which rounding may change where two scores are close
_SEEDS = 4  # since one draw of a dropout may hide a whole row


@dataclass
class Trial:
    """One batch and the model's answer to it. Each check gives the name of an output that fails it."""

    signature: Signature
    run: CheckedPass
    inputs: Tensors
    answer: Tensors
    tolerance: float
    _noise: dict[str, float] | None = None  # by output, once a difference has made it worth measuring

    @property
    def rows(self) -> int:
        return self.signature.check_inputs(self.inputs)[BATCH]

    def random_outputs(self, repeats: int = _REPEATS) -> list[TensorType]:
        outputs = self.signature.outputs
        if self._noise is None:
            answers = [self.answer, *(self.run(self.inputs) for _ in range(repeats))]
            self._noise = {t.name: noise(t, [a[t.name] for a in answers], self.tolerance) for t in outputs}
        return [tensor for tensor in outputs if self._noise[tensor.name]]

    def changed_by_other_rows(self, rounding: float) -> str | None:
        """Runs every row again, alone or in a smaller group, and at another place.

        A framework picks its kernels by the size of the batch, and their rounding can grow large. So a
        difference of up to `rounding` is excused if the row gets the same answer among copies of itself.
        """
        excused = 0
        for group in _groups(self.rows):
            apart = self.run(self._picked(group))
            for (place, row), tensor in itertools.product(enumerate(group), self.signature.outputs):
                alone = _row(tensor, apart, place)
                among = _row(tensor, self.answer, row)
                if self._agree(tensor, alone, among):
                    continue
                if not self._is_close(tensor, alone, among, rounding):
                    return tensor.name
                excused += 1
                if excused <= _SECOND_OPINIONS:
                    copies = self.run(self._picked([row] * self.rows))
                    if not self._agree(tensor, _row(tensor, copies, row), among):
                        return tensor.name
        return None

    def changed_with_the_same_draws(self) -> str | None:
        """With the same seed and shape, a row draws the same numbers whatever the other rows hold."""
        outputs = self.random_outputs() if self._noise else []

        def answer(order: Sequence[int], seed: int) -> Tensors:
            with _seeded(seed):
                return self.run(self._picked(order))

        def differs(tensor: TensorType, one: Tensors, other: Tensors, rows: Sequence[int]) -> bool:
            pairs = ((_row(tensor, one, row), _row(tensor, other, row)) for row in rows)
            return not all(same(tensor, a, b, one[tensor.name], self.tolerance) for a, b in pairs)

        rows = range(self.rows)
        for seed in range(_SEEDS if outputs else 0):
            kept = rows[seed % 2 :: 2]
            first = answer(rows, seed)
            changed = answer([row if row in kept else kept[0] for row in rows], seed)
            for tensor in [tensor for tensor in outputs if differs(tensor, first, changed, kept)]:
                # A generator of the model's own ignores the seed, but may repeat itself by chance.
                if not any(differs(tensor, first, answer(rows, seed), rows) for _ in range(_SEEDS)):
                    return tensor.name
                outputs.remove(tensor)
            if not outputs:
                break
        return None

    def changed_by_padding(self, longer: Mapping[str, int]) -> str | None:
        types = self.signature.inputs
        sizes = self.signature.check_inputs(self.inputs)
        padded = self.run(merge(types, [self.inputs, take(types, self.inputs, 0, 0)], longer))
        trimmed = trim(self.signature.outputs, padded, {dim: sizes[dim] for dim in longer})
        for row, tensor in itertools.product(range(self.rows), self.signature.outputs):
            short = _row(tensor, self.answer, row)
            long = _row(tensor, trimmed, row)
            if not self._agree(tensor, short, long) and not self._is_close(tensor, short, long, 0):
                return tensor.name
        return None

    def _picked(self, rows: Sequence[int]) -> Tensors:
        axes = {tensor.name: tensor.batch_axis for tensor in self.signature.inputs}
        return {
            name: array if axes[name] is None else array.take(rows, axes[name])
            for name, array in self.inputs.items()
        }

    def _agree(self, tensor: TensorType, ours: Array, theirs: Array) -> bool:
        if same(tensor, ours, theirs, self.answer[tensor.name], self.tolerance):
            return True
        if tensor not in self.random_outputs():
            return False
        assert self._noise is not None
        return distance(tensor, ours, theirs) <= _NOISE_MARGIN * self._noise[tensor.name]

    def _is_close(self, tensor: TensorType, ours: Array, theirs: Array, rounding: float) -> bool:
        if ours.shape != theirs.shape:
            return False
        if rounding == np.inf:
            return True
        if tensor.datatype in FLOATS or tensor.is_json:
            return same(tensor, ours, theirs, self.answer[tensor.name], rounding)
        return bool(np.mean(ours != theirs) <= _FLIPPED_SHARE)


def _groups(rows: int) -> list[list[int]]:
    """The last row, which a scan changes most, is among those that run alone."""
    order = [rows - 1, *np.random.default_rng(0).permutation(rows - 1).tolist()]
    rest = order[_SOLO_ROWS:]
    groups = [*([row] for row in order[:_SOLO_ROWS]), rest[: len(rest) // 3], rest[len(rest) // 3 :]]
    return [group for group in groups if group]


def _row(tensor: TensorType, tensors: Tensors, row: int) -> Array:
    return take([tensor], tensors, row, row + 1)[tensor.name]


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """The generators are put back afterwards, or every replica would draw the same numbers."""
    torch = sys.modules.get("torch")
    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        for generator in (torch.default_generator, *torch.cuda.default_generators) if torch else ():
            restore.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        yield
