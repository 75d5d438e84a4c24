"""Whether row i of every output of a graph depends on row i of its inputs alone."""

from collections.abc import Mapping

from ensemble_runtime.graph.nodes import CombineNode, ModelNode, Node
from ensemble_runtime.graph.plan import Plan
from ensemble_runtime.signature import TensorType


def keeps_rows(plan: Plan) -> bool:
    signature = plan.signature
    return (
        signature.batched
        and all(tensor.batch_axis is not None for tensor in signature.outputs)
        and all(_keeps_rows(node, plan.types) for node in plan.nodes)
    )


def _keeps_rows(node: Node, types: Mapping[str, Mapping[str, TensorType]]) -> bool:
    if isinstance(node, CombineNode):
        return all(
            joint.type.batch_axis is not None and types[step][name].batch_axis == joint.type.batch_axis
            for joint in node.joints
            for step, name in zip(node.members, joint.tensors, strict=True)
            if name is not None
        )
    if not isinstance(node, ModelNode) or not node.model.signature.batched:
        return False
    axes = {tensor.name: tensor.batch_axis for tensor in node.model.signature.inputs}
    return all(types[step][tensor].batch_axis == axes[name] for name, (step, tensor) in node.inputs.items())
