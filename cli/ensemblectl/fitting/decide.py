"""From a record of the members' answers to new weights and a cascade, or neither. All pure.

Everything is fitted on one part of the rows. The other part only accepts or rejects what was fitted.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self, TypeAlias

import numpy as np

from ensemble_runtime.tensors import FLOATS, Array
from ensemblectl.evaluation.record import Record
from ensemblectl.fitting import bound, search
from ensemblectl.fitting.cascade import Cascade, answers_of, exits_of, predictions_of, stages_of, used
from ensemblectl.fitting.costs import Costs
from ensemblectl.fitting.split import HELD_OUT_SHARE, Split, rows_to_hold_out, split_rows
from ensemblectl.fitting.weights import fit_weights, is_improvement

LEAST_SAVING = 1.1  # a cascade that saves less is not worth its steps
ROWS_FOR_WEIGHTS = 100
_LEAST_WEIGHT = 0.01

WeightsVerdict: TypeAlias = Literal["fitted", "no labels", "too few rows", "no better"]
CascadeVerdict: TypeAlias = Literal["fitted", "regression", "no scores", "too few rows", "no saving"]


@dataclass(frozen=True)
class Limits:
    max_disagreement: float
    fewest_members: int = 1  # in any stage, so that as many may fail as before
    required: frozenset[str] = frozenset()  # members without which the service's outputs would change


@dataclass(frozen=True)
class Decision:
    cascade: Cascade
    weights: Mapping[str, float]  # of every member in the full ensemble
    weights_verdict: WeightsVerdict
    cascade_verdict: CascadeVerdict
    split: Split
    rows_needed: int  # distinct ones, for whatever there were too few for
    candidates: Sequence[Cascade]  # all that the search offered, from careful to bold
    passed: int  # how many of them passed the test
    risk: float  # with which they were tested
    # A cascade that leaves half of the bound to a lower precision. That is then tested as the next candidate
    # after it, in place of the bolder ones. None if the test did not get that far.
    careful: Cascade | None

    @property
    def changes_anything(self) -> bool:
        return "fitted" in (self.weights_verdict, self.cascade_verdict)

    def without_cascade(self) -> Self:
        plain = Cascade(stages_of((), self.weights))
        return replace(self, cascade=plain, cascade_verdict="no saving", careful=self.careful and plain)

    def with_careful_cascade(self) -> Self:
        assert self.careful
        if self.cascade.thresholds and not self.careful.thresholds:
            return self.without_cascade()
        return replace(self, cascade=self.careful)


def decide(record: Record, keys: Array, costs: Costs, limits: Limits, seed: int = 0) -> Decision:
    """Rows with equal `keys` are copies of each other."""
    # Enough rows for the search to see some tens of disagreements. More would only slow it down.
    split = split_rows(keys, max(10_000, math.ceil(50 / limits.max_disagreement)), seed)
    searched = record.take(split.search)
    held_out = record.take(split.held_out[split.is_first[split.held_out]])
    weights, weights_verdict, was_tested = _weights(searched, held_out, costs, limits)

    # If the held-out rows chose between two full ensembles, the bound must hold for either.
    risk = bound.RISK / 2 if was_tested else bound.RISK
    allowed = bound.allowed_disagreements(len(held_out), limits.max_disagreement, risk)
    cascade = Cascade(stages_of((), weights))
    careful: Cascade | None = cascade
    candidates: list[Cascade] = []
    passed = 0
    rows_needed = ROWS_FOR_WEIGHTS
    verdict: CascadeVerdict = "no saving"
    if record.task == "regression":
        verdict = "regression"
    elif record.type.datatype not in FLOATS:
        verdict = "no scores"
    elif allowed < 0 or not len(searched):
        verdict = "too few rows"
        least_risk = bound.RISK if record.labels is None else bound.RISK / 2
        rows_needed = max(rows_to_hold_out(bound.rows_needed(limits.max_disagreement, least_risk)), 3)
    else:
        target = (allowed + 1) / len(held_out)
        candidates = search.candidates(searched, weights, costs, target, fewest=limits.fewest_members)
        passed = bound.count_passing(_disagreements(candidates, record, split), allowed) if candidates else 0
        cascade = _simplest(candidates[passed - 1], searched, costs) if passed else cascade
        verdict = "fitted" if cascade.thresholds else "no saving"
        shares = (differing.mean() for differing in _differing(candidates, searched)) if candidates else ()
        if (count := bound.count_passing(shares, target / 2)) > passed:
            careful = None
        elif count and cascade.thresholds:
            careful = _simplest(candidates[count - 1], searched, costs)
    return Decision(
        cascade=cascade,
        weights=weights,
        weights_verdict=weights_verdict,
        cascade_verdict=verdict,
        split=split,
        rows_needed=rows_needed,
        candidates=candidates,
        passed=passed,
        risk=risk,
        careful=careful,
    )


def _weights(
    searched: Record, held_out: Record, costs: Costs, limits: Limits
) -> tuple[dict[str, float], WeightsVerdict, bool]:
    """The weights to use, why, and whether the held-out rows had a say in that."""
    written = searched.weights
    if searched.labels is None:
        return written, "no labels", False
    if len(held_out) < ROWS_FOR_WEIGHTS * HELD_OUT_SHARE:
        return written, "too few rows", False
    member_costs = {name: float(costs.steps[name].at(1.0)) for name in written}
    fitted = fit_weights(searched, member_costs)
    if fitted == written:
        return written, "no better", False
    # A member that must stay gets the least weight. If others fail, the weights are normalised again.
    least = 1.0 if searched.method == "median" else _LEAST_WEIGHT
    for name in sorted(used(written), key=lambda name: (name not in limits.required, member_costs[name])):
        if name in limits.required or len(used(fitted)) < limits.fewest_members:
            fitted[name] = fitted[name] or least
    if is_improvement(held_out, fitted, member_costs, limits.max_disagreement):
        return fitted, "fitted", True
    return written, "no better", True


def _disagreements(candidates: Sequence[Cascade], record: Record, split: Split) -> Iterator[float]:
    """For each candidate, how many distinct held-out rows differ.

    Copies of a row are no further evidence, but they may be what the traffic is like. So if rows that differ
    are repeated more than others, on either side of the split, the count is raised to match.
    """
    sides = [split.held_out, split.search]
    firsts = [split.is_first[rows] for rows in sides]
    for differing in zip(*(_differing(candidates, record.take(rows)) for rows in sides), strict=True):
        excess = max(each.mean() - each[first].mean() for each, first in zip(differing, firsts, strict=True))
        yield differing[0][firsts[0]].sum() + max(excess, 0) * firsts[0].sum()


def _differing(candidates: Sequence[Cascade], record: Record) -> Iterator[Array]:
    """For each candidate, whether each row's answer is not the full ensemble's."""
    answers = [answers_of(record, stage) for stage in candidates[0].stages]
    for candidate in candidates:
        yield predictions_of(answers, exits_of(answers, candidate.thresholds)) != answers[-1].predictions


def _simplest(cascade: Cascade, record: Record, costs: Costs) -> Cascade:
    """Without the early stages at its end that save little, and without any if all of it does.

    Their rows then go on to the full ensemble, so no more of them can differ than were tested.
    """
    answers = [answers_of(record, stage) for stage in cascade.stages]
    *early, last = cascade.stages
    scored = []
    for count in range(len(early) + 1):
        rest = tuple(name for stage in cascade.stages[count:] for name in stage.runs if name in last.weights)
        shorter = Cascade((*early[:count], last._replace(runs=rest)), cascade.thresholds[:count])
        shares = np.bincount(exits_of(answers, shorter.thresholds), minlength=count + 1) / len(record)
        penalty = LEAST_SAVING * search.PENALTY_FOR_A_STAGE ** (count - 1) if count else 1
        scored.append((costs.total(shorter.stages, shares.tolist()) * penalty, shorter))
    return min(scored, key=lambda pair: pair[0])[1]
