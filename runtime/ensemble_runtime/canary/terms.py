"""What a candidate says of each name that it serves, and whether a serving router can use it. All pure."""

from collections.abc import Mapping

import msgspec

from ensemble_runtime.errors import listed
from ensemble_runtime.graph.nodes import ModelNode
from ensemble_runtime.requests.endpoint import Endpoint
from ensemble_runtime.signature import TensorType
from ensemble_runtime.spec.service import Spec


class Tensor(msgspec.Struct, frozen=True):
    """What a caller can tell of an input or output. The serving router encodes both revisions' answers."""

    datatype: str
    shape: list[int]
    row_axis: int | None
    labels: tuple[str, ...] | None
    is_required: bool


class Terms(msgspec.Struct, frozen=True):
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    side_effects: list[str]  # the steps that may have them
    ends_together: bool  # the requests of a group do, so none would wait for the others in one reply
    delay: float  # the longest that its queues may wait for more rows


def terms_of(endpoint: Endpoint, spec: Spec) -> Terms:
    nodes = [node for node in endpoint.plan.nodes if isinstance(node, ModelNode)]
    side_effects = [node.name for node in nodes if _has_side_effects(node, spec)]
    has_conditions = any(step.when for step in spec.steps)
    is_batched = all(node.model.signature.batched for node in nodes)
    signature = endpoint.record_signature
    return Terms(
        inputs={tensor.name: _described(tensor) for tensor in signature.inputs},
        outputs={tensor.name: _described(tensor) for tensor in signature.outputs},
        side_effects=side_effects,
        ends_together=is_batched and not (has_conditions or side_effects),
        delay=sum(node.model.policy.delay for node in nodes),
    )


def difference(serving: Mapping[str, Endpoint], candidate: Mapping[str, Terms]) -> str:
    """The first way in which the candidate's signature is not the serving revision's, if there is one."""
    for name, endpoint in serving.items():
        if name not in candidate:
            return f"the candidate does not serve {name!r}"
        signature, terms = endpoint.record_signature, candidate[name]
        sides = [("output", signature.outputs, terms.outputs)]
        if endpoint.plan.whole:  # or it does not know all of its own inputs
            sides.append(("input", signature.inputs, terms.inputs))
        for role, tensors, theirs in sides:
            ours = {tensor.name: _described(tensor) for tensor in tensors}
            if ours.keys() != theirs.keys():
                return f"the {role}s of {name!r} are {listed(ours)}, and the candidate's are {listed(theirs)}"
            for tensor, described in ours.items():
                if described != theirs[tensor]:
                    return f"{role} {tensor!r} of {name!r} {_change(described, theirs[tensor])}"
            # A row of KServe's `instances` has no names, so the order is all that says which value is which.
            if role == "input" and list(ours) != list(theirs):
                return f"the inputs of {name!r} are in another order in the candidate: {listed(theirs)}"
    return ""


def _change(old: Tensor, new: Tensor) -> str:
    if (old.datatype, old.shape) != (new.datatype, new.shape):
        return f"is {old.datatype} {old.shape}, and {new.datatype} {new.shape} in the candidate"
    if old.labels != new.labels:
        return "has other labels in the candidate, or has them in another order"
    if old.is_required != new.is_required:
        return "is optional in only one of the revisions"
    return "has the request's rows in only one of the revisions"


def _described(tensor: TensorType) -> Tensor:
    return Tensor(
        tensor.manifest_datatype, tensor.wire_shape, tensor.row_axis, tensor.labels, tensor.is_required
    )


def _has_side_effects(node: ModelNode, spec: Spec) -> bool:
    for model in spec.models:
        if model.name == node.model.name:
            return not node.model.signature.batched if model.side_effects is None else model.side_effects
    return any(step.remote and step.remote.side_effects for step in spec.steps if step.name == node.name)
