"""Check the steps against the models' signatures, and work out the signature of the whole graph."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from ensemble_runtime.errors import InvalidError, LoadError, listed
from ensemble_runtime.graph import cascade
from ensemble_runtime.graph.combine import common_shape, joint_of
from ensemble_runtime.graph.nodes import AbsentNode, CombineNode, ModelNode, Node, Wire
from ensemble_runtime.graph.request import request_types
from ensemble_runtime.servable import Servable
from ensemble_runtime.signature import ANY, Signature, TensorType
from ensemble_runtime.spec.fields import seconds
from ensemble_runtime.spec.problems import choices
from ensemble_runtime.spec.service import REQUEST
from ensemble_runtime.spec.step import Combine, Step
from ensemble_runtime.spec.wiring import in_order, source_of, unread, weights_of
from ensemble_runtime.tensors import scalar


class Plan(NamedTuple):
    nodes: list[Node]  # each after all that it reads
    outputs: dict[str, Wire]
    signature: Signature
    types: dict[str, dict[str, TensorType]]  # of every step's outputs, and of the request


def plan_graph(steps: list[Step], outputs: Mapping[str, str], models: Mapping[str, Servable]) -> Plan | None:
    """`models` is by step. None means that the graph cannot answer without one that is not there yet."""
    planner = _Planner(request_types(steps, models))
    ordered, timeouts = in_order(steps), _timeouts(steps)
    nodes: list[Node] = []
    for step in ordered:
        try:
            if step.combine:
                nodes.append(planner.combine(step.name, step.combine))
            else:
                nodes.append(planner.model(step, models.get(step.name), timeouts.get(step.name)))
        except (LoadError, InvalidError) as error:
            raise LoadError(f"step {step.name!r}: {error}") from None
    types = planner.types
    ends = [source_of(reference).step for reference in outputs.values()] or unread(steps)
    if not all(end in types for end in ends):
        return None
    wires = {name: planner.wire(reference, f"outputs.{name}") for name, reference in outputs.items()}
    wires = wires or {name: Wire(ends[0], name) for name in types[ends[0]]}
    given = [replace(types[step][tensor], name=name, default=None) for name, (step, tensor) in wires.items()]
    return Plan(nodes, wires, Signature(tuple(types[REQUEST].values()), tuple(given)), types)


def _timeouts(steps: list[Step]) -> dict[str, float]:
    """Each step's timeout. That of a combine step is handed down to its members."""
    timeouts = {step.name: seconds(step.timeout) for step in steps if step.timeout}
    for step in reversed(in_order(steps)):
        if step.combine and step.name in timeouts:
            for member, _ in map(source_of, step.combine.of):
                timeouts[member] = min(timeouts[step.name], timeouts.get(member, timeouts[step.name]))
    return timeouts


class _Planner:
    def __init__(self, request: dict[str, TensorType]) -> None:
        self.types = {REQUEST: request}  # an absent step has no entry

    def wire(self, reference: str, field: str) -> Wire:
        step, tensor = source_of(reference)
        names = list(self.types[step])
        if tensor is None and len(names) != 1:
            raise LoadError(f"{field}: {step!r} has the outputs {listed(names)}; name one of them")
        if tensor is not None and tensor not in names:
            if step == REQUEST:
                raise LoadError(f"{field}: no model reads {reference}, so its datatype and shape are unknown")
            raise LoadError(f"{field}: {step!r} has no output {tensor!r}; {choices(tensor, names)}")
        return Wire(step, names[0] if tensor is None else tensor)

    def model(self, step: Step, model: Servable | None, timeout: float | None) -> Node:
        references = [*(step.inputs or {}).values(), *([step.when.tensor] if step.when else [])]
        reads = tuple(dict.fromkeys([REQUEST, *(source_of(reference).step for reference in references)]))
        if model is None or not all(read in self.types for read in reads):
            return AbsentNode(step.name)
        wanted = {tensor.name: tensor for tensor in model.signature.inputs}
        mapping = step.inputs if step.inputs is not None else {name: f"{REQUEST}.{name}" for name in wanted}
        for name in mapping.keys() - wanted.keys():
            raise LoadError(f"inputs.{name}: the model has no such input; {choices(name, wanted)}")
        if left := [name for name, t in wanted.items() if name not in mapping and t.default is None]:
            raise LoadError(f"`inputs` must also map {listed(left)}")
        inputs = {name: self.wire(reference, f"inputs.{name}") for name, reference in mapping.items()}
        for name, wire in inputs.items():
            given, taken = self.types[wire.step][wire.tensor], wanted[name]
            if given.datatype != taken.datatype or common_shape([given.shape, taken.shape]) is None:
                raise LoadError(f"input {name!r} takes {taken}, but {'.'.join(wire)} is {given}")
        when = None
        if step.when:
            wire = self.wire(step.when.tensor, "when.tensor")
            when = cascade.condition_of(step.when, wire, self.types[wire.step][wire.tensor])
        defaults = {n: scalar(n, t.datatype, t.default) for n, t in wanted.items() if t.default is not None}
        self.types[step.name] = {tensor.name: tensor for tensor in model.signature.outputs}
        return ModelNode(step.name, reads, model, inputs, defaults, when, timeout)

    def combine(self, name: str, combine: Combine) -> Node:
        sources = [source_of(reference) for reference in combine.of]
        present = [index for index, source in enumerate(sources) if source.step in self.types]
        quorum = combine.min_members or len(sources)
        if len(present) < quorum:
            return AbsentNode(name)
        self._type_request_members(combine)
        members: dict[int, dict[str, TensorType]] = {}
        for index in present:
            step, tensor = sources[index]
            if tensor is not None:
                self.wire(combine.of[index], f"combine.of[{index}]")
            members[index] = self.types[step] if tensor is None else {tensor: self.types[step][tensor]}
        weights = [weight or 0.0 for weight in weights_of(combine)]
        if combine.method == "all":
            joints = [
                joint_of("all", combine.of, {index: tensor}, weights, f"{sources[index].step}.{tensor.name}")
                for index, tensors in members.items()
                for tensor in tensors.values()
            ]
        else:
            joints = [
                joint_of(combine.method, combine.of, group, weights) for group in _groups(combine, members)
            ]
        self.types[name] = {joint.type.name: joint.type for joint in joints}
        return CombineNode(name, tuple(source.step for source in sources), combine.method, joints, quorum)

    def _type_request_members(self, combine: Combine) -> None:
        """A request tensor that no model reads must be like the member that it is joined with."""
        others = [ref for ref in combine.of if source_of(ref).step in self.types.keys() - {REQUEST}]
        for step, tensor in map(source_of, combine.of):
            if step == REQUEST and tensor and tensor not in self.types[REQUEST] and others:
                wire = self.wire(others[0], "combine.of")
                like = self.types[wire.step][wire.tensor]
                shape = (*like.wire_shape[:-1], ANY) if combine.method == "concat" else tuple(like.wire_shape)
                self.types[REQUEST][tensor] = TensorType(tensor, like.datatype, shape)


def _groups(combine: Combine, members: dict[int, dict[str, TensorType]]) -> list[dict[int, TensorType]]:
    """Members with one tensor each join whatever its name; members with several join name by name."""
    if all(len(tensors) == 1 for tensors in members.values()):
        return [{index: next(iter(tensors.values())) for index, tensors in members.items()}]
    first = next(iter(members.values()))
    if any(tensors.keys() != first.keys() for tensors in members.values()):
        described = "; ".join(f"{combine.of[i]!r} has {listed(tensors)}" for i, tensors in members.items())
        raise LoadError(f"the members have different outputs ({described}); write <step>.<tensor> in `of`")
    return [{index: tensors[name] for index, tensors in members.items()} for name in first]
