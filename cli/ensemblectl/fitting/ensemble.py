"""The part of `fit` for an ensemble: its decision, and the check that the result serves as predicted."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ensemble_runtime.errors import InvalidError, ModelError, ServingError
from ensemble_runtime.graph.differences import kind_of
from ensemble_runtime.graph.nodes import ModelNode
from ensemble_runtime.graph.plan import Plan
from ensemble_runtime.local.service import Service
from ensemble_runtime.signature import Signature, TensorType
from ensemble_runtime.spec.service import Spec
from ensemble_runtime.tensors import Array, Tensors
from ensemblectl.evaluation.meaning import chosen_output
from ensemblectl.evaluation.record import Record
from ensemblectl.evaluation.recording import Recording, unbatched_costs
from ensemblectl.fitting.agreement import Answers
from ensemblectl.fitting.baseline import Baseline
from ensemblectl.fitting.cascade import Cascade, answers_of, exits_of
from ensemblectl.fitting.costs import Cost, Costs
from ensemblectl.fitting.decide import Decision, Limits, decide
from ensemblectl.fitting.figures import served_by
from ensemblectl.fitting.layout import Layout, layout_of, upstream
from ensemblectl.fitting.sample import Sample

_UNBATCHED_ROWS = 9
# Batching changes a model's last digits. This share of the outputs' spread allows for half precision.
_TOLERANCE = 0.02


class Found(NamedTuple):
    output: str
    layout: Layout


@dataclass(frozen=True)
class Fit:
    output: str
    layout: Layout
    recording: Recording
    costs: Costs
    decision: Decision

    def predicted(self, cascade: Cascade, baseline: Baseline) -> dict[int, Tensors]:
        """The baseline's answers, with the output that this cascade would give."""
        rows = list(baseline.answers)
        outputs, _ = next(served_by(self.recording.record.take(np.array(rows)), [cascade]))
        return {
            row: answer | {self.output: outputs[index, ...].reshape(answer[self.output].shape)}
            for index, (row, answer) in enumerate(baseline.answers.items())
        }

    def promised_outputs(self, signature: Signature) -> Iterable[TensorType]:
        """Nothing is promised of the other outputs that come from the ensemble, such as its other scores."""
        layout = self.layout
        for tensor in signature.outputs:
            step = layout.outputs[tensor.name].partition(".")[0]
            if tensor.name == self.output:
                yield replace(tensor, holds=self.recording.record.type.holds)
            elif layout.head.name not in upstream(layout.steps, [step]):
                yield tensor

    def check(self, baseline: Baseline, signature: Signature, answers: Answers) -> None:
        """Raises ModelError unless the new manifest, which gave these answers, is what was decided."""
        for role, old, new in (
            ("input", baseline.signature.inputs, signature.inputs),
            ("output", baseline.signature.outputs, signature.outputs),
        ):
            if changed := sorted(name for name, *_ in _interface(old) ^ _interface(new)):
                raise ModelError(
                    f"the fitted manifest would change the {role} {changed[0]!r}, so it is not written"
                )
        served = []
        for answer in answers.values():
            if isinstance(answer, ServingError):
                raise answer.within("the fitted manifest is not written, since it fails")
            served.append(answer[self.output].ravel())
        record = self.recording.record.take(np.array(list(answers)))
        if wrong := np.count_nonzero(~_is_as_predicted(np.stack(served), record, self.decision.cascade)):
            raise ModelError(
                f"the fitted manifest answered {wrong:,} of {len(record):,} held-out rows otherwise than its "
                "members' first answers predict, so it is not written. Each member must give the same answer "
                "for the same row: look for dropout, sampling, or a wrong promise of `batch`"
            )


def find(spec: Spec, plan: Plan, output: str | None, is_embedding: bool) -> Found | str | None:
    """The ensemble, or why it cannot be fitted. None if the service has nothing like one."""
    if not (spec.combine or any(step.combine for step in spec.steps)):
        return None
    try:
        tensor = chosen_output(plan.signature.outputs, output)
        if is_embedding or kind_of(tensor) == "vector":
            return "embeddings have no classes"
        return Found(tensor.name, layout_of(spec, plan, tensor.name))
    except InvalidError as error:
        return str(error)


def fit_of(
    service: Service, found: Found, recording: Recording, sample: Sample, max_disagreement: float
) -> Fit:
    output, layout = found
    alone = unbatched_costs(service, output, itertools.islice(sample.requests.values(), _UNBATCHED_ROWS))
    costs = _costs(recording.record, alone, service.pod.endpoint(service.name).plan, layout)
    limits = Limits(max_disagreement, fewest_members=layout.spare_members + 1, required=layout.required)
    return Fit(output, layout, recording, costs, decide(recording.record, sample.keys, costs, limits))


def _costs(record: Record, alone: Mapping[str, float], plan: Plan, layout: Layout) -> Costs:
    steps = {}
    for node in plan.nodes:
        if isinstance(node, ModelNode) and node.name in record.costs:
            most_rows = node.model.max_rows if node.model.signature.batched else 1
            steps[node.name] = Cost.measured(record.costs[node.name], alone[node.name], most_rows)
    preparing = {member.name: member.steps - {member.name} for member in record.members}
    # A member that another model reads cannot be spared any rows.
    always = layout.always.union(*(read.intersection(preparing) for read in preparing.values()))
    return Costs(steps, preparing, always=frozenset(always & steps.keys()), audit_share=layout.audit_share)


def _interface(tensors: Iterable[TensorType]) -> set[tuple[str, str, int, tuple[str, ...] | None]]:
    return {(tensor.name, tensor.datatype, len(tensor.shape), tensor.labels) for tensor in tensors}


def _is_as_predicted(served: Array, record: Record, cascade: Cascade) -> Array:
    each = np.stack([record.combined(stage.weights).reshape(len(record), -1) for stage in cascade.stages])
    served = served.reshape(len(record), -1)
    if record.task == "classification" and not record.has_scores:
        return np.asarray((served == each[-1]).all(1))
    each = each.astype(np.float64)
    finite = each[np.isfinite(each)]
    tolerance = _TOLERANCE * finite.std()
    is_close = np.isclose(served.astype(np.float64), each, rtol=1e-3, atol=tolerance).all(2)
    if not cascade.thresholds:
        return np.asarray(is_close[0])
    # A row that is very near a threshold may leave at the stage on either side of it.
    answers = [answers_of(record, stage) for stage in cascade.stages]
    first, last = (
        exits_of(answers, np.add(cascade.thresholds, by).tolist()) for by in (-tolerance, tolerance)
    )
    numbers = np.arange(len(cascade.stages))[:, None]
    return np.asarray((is_close & (first <= numbers) & (numbers <= last)).any(0))
