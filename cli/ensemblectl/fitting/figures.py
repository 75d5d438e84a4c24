"""What `fit` reports, all of it from the held-out rows. All pure; `--json` prints these records."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ensemble_runtime.tensors import Array
from ensemblectl.evaluation.intervals import Estimate
from ensemblectl.evaluation.measures import measure_for
from ensemblectl.evaluation.record import Record
from ensemblectl.fitting.cascade import Cascade, answers_of, exits_of, stages_of
from ensemblectl.fitting.costs import REQUEST_SECONDS, Costs
from ensemblectl.fitting.decide import CascadeVerdict, Decision, WeightsVerdict


@dataclass(frozen=True)
class MemberFigures:
    name: str
    seconds_per_row: float
    weight_before: float  # as a share of all
    weight_after: float
    is_kept: bool  # the ensemble calls it
    is_loaded: bool  # its model is still in the manifest


@dataclass(frozen=True)
class StageFigures:
    runs: Sequence[str]
    joins: Sequence[str]
    margin: float | None  # at which a row leaves; None for the last stage
    share_of_rows: float  # that it answers


@dataclass(frozen=True)
class Point:
    """One way to serve."""

    seconds_per_row: float  # as predicted, with the server's own work and the audit's
    disagreement: float | None  # with the full ensemble after fitting; None in a regression
    quality: float | None  # None without labels


@dataclass(frozen=True)
class Figures:
    service: str
    rows: int
    held_out_rows: int
    distinct_rows: int
    rows_needed: int | None  # if there were too few
    weights: WeightsVerdict
    cascade: CascadeVerdict
    replaces_cascade: bool  # the old manifest had one
    max_disagreement: float
    audit_share: float
    members: list[MemberFigures]
    stages: list[StageFigures]
    before: Point
    after: Point
    changed_answers: float | None  # the share of rows whose top class is not what it was before
    measure: str | None  # of quality
    quality_change: Estimate | None

    @property
    def is_changed(self) -> bool:
        return "fitted" in (self.weights, self.cascade)


def figures_of(
    name: str, record: Record, decision: Decision, costs: Costs, bound: float, loaded: Collection[str]
) -> Figures:
    """`loaded` are the steps whose models the new manifest has."""
    held_out = record.take(decision.split.held_out)
    cascade = decision.cascade
    judge = _Judge(held_out, decision.weights)
    served = sum(float(cost.at(held_out.share_reaching(step))) for step, cost in costs.steps.items())
    outputs, shares = next(served_by(held_out, [cascade]))
    if not decision.changes_anything:
        outputs = held_out.outputs
    seconds = costs.total(cascade.stages, shares) if decision.changes_anything else served + REQUEST_SECONDS
    measure = None if held_out.labels is None else measure_for(held_out)
    change = None
    if measure and held_out.labels is not None:
        scores = (measure.score(held_out, each, held_out.labels) for each in (outputs, held_out.outputs))
        change = measure.difference(*scores)
    is_short = "too few rows" in (decision.weights_verdict, decision.cascade_verdict)
    return Figures(
        service=name,
        rows=len(record),
        held_out_rows=len(held_out),
        distinct_rows=int(decision.split.is_first.sum()),
        rows_needed=decision.rows_needed if is_short else None,
        weights=decision.weights_verdict,
        cascade=decision.cascade_verdict,
        replaces_cascade=bool(record.reached),
        max_disagreement=bound,
        audit_share=costs.audit_share,
        members=[
            MemberFigures(
                name=member,
                seconds_per_row=float(costs.steps[member].at(1.0)),
                weight_before=weight / sum(record.weights.values()),
                weight_after=decision.weights[member] / sum(decision.weights.values()),
                is_kept=any(member in stage.runs for stage in cascade.stages),
                is_loaded=member in loaded,
            )
            for member, weight in record.weights.items()
        ],
        stages=[
            StageFigures(stage.runs, list(stage.weights), margin, share)
            for stage, margin, share in zip(cascade.stages, [*cascade.thresholds, None], shares, strict=True)
        ],
        before=judge.point(held_out.outputs, served + REQUEST_SECONDS),
        after=judge.point(outputs, seconds),
        changed_answers=_disagreement(held_out, outputs, held_out.outputs),
        measure=measure.name if measure else None,
        quality_change=change,
    )


def alternatives_of(record: Record, decision: Decision, costs: Costs) -> tuple[dict[str, Point], list[Point]]:
    """For the report: each member alone, and each candidate cascade."""
    held_out = record.take(decision.split.held_out)
    judge = _Judge(held_out, decision.weights)
    alone = {
        member.name: judge.point(member.outputs, costs.total(stages_of((), {member.name: 1.0})))
        for member in held_out.members
    }
    if not decision.candidates:
        return alone, []
    served = zip(decision.candidates, served_by(held_out, decision.candidates), strict=True)
    return alone, [
        judge.point(outputs, costs.total(each.stages, shares)) for each, (outputs, shares) in served
    ]


def served_by(record: Record, cascades: Sequence[Cascade]) -> Iterator[tuple[Array, list[float]]]:
    """For cascades with the same stages: each one's outputs, and the share of rows at each stage."""
    stages = cascades[0].stages
    outputs = np.stack([record.combined(stage.weights) for stage in stages])
    answers = [answers_of(record, stage) for stage in stages] if len(stages) > 1 else None
    for cascade in cascades:
        exits = exits_of(answers, cascade.thresholds) if answers else np.zeros(len(record), np.int64)
        shares = np.bincount(exits, minlength=len(stages)) / len(record)
        yield outputs[exits, np.arange(len(record))], shares.tolist()


def _disagreement(record: Record, outputs: Array, others: Array) -> float | None:
    if record.task == "regression":
        return None
    return float(np.mean(record.predictions(outputs) != record.predictions(others)))


class _Judge:
    def __init__(self, record: Record, weights: Mapping[str, float]) -> None:
        self._record = record
        self._full = record.combined(stages_of((), weights)[0].weights)

    def point(self, outputs: Array, seconds: float) -> Point:
        record = self._record
        labels = record.labels
        quality = None if labels is None else measure_for(record).score(record, outputs, labels).value
        return Point(seconds, _disagreement(record, outputs, self._full), quality)
