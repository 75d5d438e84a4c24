"""What it takes to get the answer of a cascade's fullest stage for a row that left early. All pure."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ensemble_runtime.errors import LoadError, listed
from ensemble_runtime.graph.differences import Rule, is_one_number
from ensemble_runtime.graph.nodes import AbsentNode, CombineNode, Joint, ModelNode, Node, Wire
from ensemble_runtime.spec.service import REQUEST
from ensemble_runtime.tensors import Array


class AuditPlan(NamedTuple):
    nodes: list[ModelNode | CombineNode]  # those that a row may lack, in order and without their `when`
    kept: dict[str, dict[str, int | None]]  # by step, the tensors that these read, with their axes of rows
    output: str  # the cascade's output that is compared
    axis: int  # of its rows
    fullest: Wire  # what it is compared with
    align: Callable[[Array], Array]  # gives that the output's labels and datatype
    rule: Rule

    @property
    def models(self) -> list[ModelNode]:
        return [node for node in self.nodes if isinstance(node, ModelNode)]


def plan_audit(fallback: CombineNode, nodes: Sequence[Node]) -> AuditPlan:
    """`nodes` are in order, and none is absent."""
    by_name = {node.name: node for node in nodes if not isinstance(node, AbsentNode)}
    joint = _compared(fallback, by_name)
    assert joint.axis is not None and joint.tensors[0] is not None
    fullest = Wire(fallback.members[0], joint.tensors[0])
    finished = _always_finished(fullest.step, by_name)
    kept: defaultdict[str, dict[str, int | None]] = defaultdict(dict)
    kept[fullest.step][fullest.tensor] = joint.axis
    lacking: list[ModelNode | CombineNode] = []
    for node in reversed(by_name.values()):
        if node.name in kept and node.name not in finished:
            lacking.insert(0, _unconditional(node))
            for wire, axis in _wires_into(node):
                kept[wire.step][wire.tensor] = axis
    return AuditPlan(
        nodes=lacking,
        kept=dict(kept),
        output=joint.type.name,
        axis=joint.axis,
        fullest=fullest,
        align=partial(joint.align, 0),
        rule=Rule(joint.type, "class"),
    )


def _compared(fallback: CombineNode, nodes: Mapping[str, ModelNode | CombineNode]) -> Joint:
    """The output that holds the classes: the one that `when` tests, the one with labels, or the only one."""
    when = nodes[fallback.members[0]].when
    assert when
    joints = [
        joint
        for joint in fallback.joints
        if joint.axis is not None and (when.tests_margin or not is_one_number(joint.type))
    ]
    if not joints:
        raise LoadError("`audit` compares classes, but no output has labels, or scores for several classes")
    tested = [joint for joint in joints if when.wire in zip(fallback.members, joint.tensors, strict=True)]
    chosen = tested or [joint for joint in joints if joint.type.labels] or joints
    if len(chosen) > 1 and not chosen[0].type.labels:
        names = listed(joint.type.name for joint in joints)
        raise LoadError(f"`audit` cannot tell which of {names} holds the classes; give that output `labels`")
    return chosen[0]


def _always_finished(fullest: str, nodes: dict[str, ModelNode | CombineNode]) -> set[str]:
    """The first stage, and all before it. Any other step may be skipped or cancelled by an early exit."""
    first = fullest
    while first in nodes and (when := nodes[first].when):
        first = when.wire.step
    finished = {first, REQUEST}
    for node in reversed(nodes.values()):
        if node.name in finished:
            finished.update(node.reads)
    return finished


def _unconditional(node: ModelNode | CombineNode) -> ModelNode | CombineNode:
    if isinstance(node, CombineNode):
        if node.method == "fallback":
            raise LoadError(f"`audit` cannot run the `fallback` {node.name!r} inside a later stage")
        return replace(node, when=None)
    # A call to such a model may be paid for or have side effects, and its rows may depend on each other.
    if not node.model.signature.batched:
        raise LoadError(
            f"`audit` would make extra calls to step {node.name!r}, whose model has no `batch`. "
            "Remove `audit`, or write `batch` in the model's shapes if its rows are independent"
        )
    reads = tuple(dict.fromkeys(wire.step for wire in node.inputs.values()))
    return replace(node, when=None, reads=reads)


def _wires_into(node: ModelNode | CombineNode) -> Iterator[tuple[Wire, int | None]]:
    """Each with the axis on which this step takes its rows."""
    if isinstance(node, ModelNode):
        axes = {tensor.name: tensor.batch_axis for tensor in node.model.signature.inputs}
        yield from ((wire, axes[name]) for name, wire in node.inputs.items())
        return
    for joint in node.joints:
        for step, tensor in zip(node.members, joint.tensors, strict=True):
            if tensor is not None:
                yield Wire(step, tensor), joint.axis
