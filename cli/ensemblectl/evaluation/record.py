"""What each member of an ensemble answered on some data, and what it costs. Plain values, with no I/O.

`recording.record_of` fills it. Every array has one entry on its first axis for each row that was answered.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np

from ensemble_runtime.graph.combine import joint_of
from ensemble_runtime.graph.margins import holds_logits, is_second_class
from ensemble_runtime.signature import TensorType
from ensemble_runtime.tensors import DATATYPES, FLOATS, Array

Task = Literal["classification", "regression"]


@dataclass(frozen=True)
class Member:
    name: str  # of its step
    type: TensorType  # of the output that the ensemble joins; its labels are in the ensemble's order
    outputs: Array  # for every row, with the classes in the ensemble's order
    steps: frozenset[str]  # the model steps that must run for it: its own, and those that it reads
    weight: float = 1.0  # as written, not normalised; 0 if a cascade's last stage leaves the member out
    others: Array | None = None  # the ensemble's outputs without it; None if there would be none

    def take(self, rows: Array) -> Self:
        others = None if self.others is None else self.others[rows]
        return replace(self, outputs=self.outputs[rows], others=others)


@dataclass(frozen=True)
class Record:
    task: Task
    members: tuple[Member, ...]
    type: TensorType  # of the ensemble's output
    outputs: Array  # the ensemble's, as the manifest serves them
    costs: Mapping[str, float]  # seconds a row, for each model step: the members and the steps they share
    method: str = "mean"  # that joins the members; in a cascade, that of the last stage
    classes: tuple[str, ...] = ()  # their names, by class number; empty for a regression
    labels: Array | None = None  # the right answers: class numbers, or floats shaped like `predictions`
    # Only in a cascade: for each model step that a `when` spares some rows, whether each row reaches it.
    reached: Mapping[str, Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.outputs)

    @property
    def weights(self) -> dict[str, float]:
        return {member.name: member.weight for member in self.members}

    @property
    def has_scores(self) -> bool:
        """False where the ensemble gives only a class, as a name or a number."""
        return self.type.datatype in FLOATS or self.outputs.shape[1:] not in ((), (1,))

    @property
    def has_logits(self) -> bool:
        return holds_logits(self.type)

    def combined(self, weights: Mapping[str, float], method: str | None = None) -> Array:
        """What a `combine` of the members named in `weights` would give, by the server's own arithmetic."""
        members = [member for member in self.members if member.name in weights]
        joint = joint_of(
            method or self.method,
            [member.name for member in members],
            {index: member.type for index, member in enumerate(members)},
            [weights[member.name] for member in members],
        )
        # The server's arrays have a first axis for the requests of a group.
        return np.asarray(joint.join({index: m.outputs[None] for index, m in enumerate(members)})[0])

    def served_cost(self) -> float:
        """Seconds for the average row, with each step counted for the share of rows that reach it."""
        return sum(seconds * self.share_reaching(step) for step, seconds in self.costs.items())

    def share_reaching(self, step: str) -> float:
        return float(self.reached[step].mean()) if step in self.reached else 1.0

    def predictions(self, outputs: Array) -> Array:
        """From a member's or a combination's outputs, each row's class number or predicted value."""
        if outputs.shape[1:] == (1,):
            outputs = outputs[:, 0]
        if self.task == "regression":
            return outputs.astype(np.float64)
        if outputs.ndim > 1:
            return np.asarray(outputs.argmax(-1))
        if DATATYPES[outputs.dtype] in FLOATS:  # one score: the probability or the logit of the second class
            return is_second_class(outputs, self.type).astype(np.int64)
        if self.type.labels and not outputs.dtype.hasobject:
            return outputs.astype(np.int64)
        numbers = {name: number for number, name in enumerate(self.classes)}
        values, places = np.unique(outputs, return_inverse=True)
        return np.array([numbers[class_name(value)] for value in values], np.int64)[places]

    def take(self, rows: Array) -> Self:
        """The same record on some of the rows, given as indices or as a boolean for each row."""
        return replace(
            self,
            members=tuple(member.take(rows) for member in self.members),
            outputs=self.outputs[rows],
            labels=None if self.labels is None else self.labels[rows],
            reached={step: reached[rows] for step, reached in self.reached.items()},
        )


def probabilities_of(outputs: Array, are_logits: bool) -> Array:
    """A column for each class, also where the model gives one score for two."""
    scores = outputs.astype(np.float64).reshape(len(outputs), -1)
    if scores.shape[1] == 1:
        scores = np.hstack([np.zeros_like(scores) if are_logits else 1 - scores, scores])
    if are_logits:
        return np.asarray(np.exp(scores - np.logaddexp.reduce(scores, 1, keepdims=True)))
    return scores


def class_name(value: object) -> str:
    """A class is the same whether it comes as text or as bytes, and as 1 or as 1.0."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
