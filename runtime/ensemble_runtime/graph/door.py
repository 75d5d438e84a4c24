"""Batch at the door: where rows keep their place through the whole graph, requests travel it as one.

The cost of running a graph in Python is then paid once a batch, and not once a request.
"""

from collections.abc import Mapping
from dataclasses import replace

from ensemble_runtime.batching.batcher import Batcher
from ensemble_runtime.batching.policy import Policy
from ensemble_runtime.graph.graph import Graph
from ensemble_runtime.graph.nodes import CombineNode, ModelNode, Node
from ensemble_runtime.graph.plan import Plan
from ensemble_runtime.servable import Servable
from ensemble_runtime.signature import TensorType
from ensemble_runtime.spec.service import REQUEST, ROUTER

_GROWTH = 8  # how many times more replicas there may be later


def with_door(graph: Graph) -> Servable:
    plan = graph.plan
    if not keeps_rows(plan) or not all(map(_gains, plan.nodes)):
        return graph
    models = [node.model for node in plan.nodes if isinstance(node, ModelNode)]
    queues = [model for model in models if isinstance(model, Batcher)]
    limit = min(queue.policy.max_queued_rows for queue in queues)
    # The door's own batches must never fill a model's queue, or a lone request would be refused.
    if limit < _GROWTH * graph.max_in_flight * graph.max_rows:
        return graph
    if any(model.signature.padded_dims for model in models):
        if not _pad_alike(plan):
            return graph  # then each makes better batches when it sees the whole queue
        graph = Graph(plan._replace(signature=replace(plan.signature, inputs=models[0].signature.inputs)))
    return Batcher(ROUTER, graph, Policy(max_queued_rows=limit), ahead=True, behind=queues)


def queues_of_bundles(graph: Graph, front: Servable) -> list[Batcher]:
    """Where a bundle of requests would wait; none if its callers could lose by travelling as one.

    With `when`, rows would wait for steps that they skip. A padded row has better company than its equals.
    """
    nodes = [node for node in graph.plan.nodes if isinstance(node, ModelNode | CombineNode)]
    models = [node.model for node in nodes if isinstance(node, ModelNode)]
    if (
        not keeps_rows(graph.plan)
        or any(tensor.batch_axis for tensor in graph.signature.outputs)
        or any(node.when for node in nodes)
        or any(model.signature.padded_dims for model in models)
    ):
        return []
    return [queue for queue in (models if front is graph else [front]) if isinstance(queue, Batcher)]


def keeps_rows(plan: Plan) -> bool:
    """Whether row i of every output depends on row i of the inputs alone."""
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


def _gains(node: Node) -> bool:
    """Whether a shared trip through this step is as good for each request as a trip of its own."""
    if isinstance(node, CombineNode):
        return node.quorum == len(node.members) and not node.when and not node.timeout
    if not isinstance(node, ModelNode) or node.when or node.timeout or not isinstance(node.model, Batcher):
        return False
    return not node.model.policy.delay  # one that waits for company must see the whole queue


def _pad_alike(plan: Plan) -> bool:
    """Whether every model would pad the request just as the door does, and no step can tell the padding."""
    models = [node for node in plan.nodes if isinstance(node, ModelNode)]
    first = models[0].model.signature
    wires = {tensor.name: (REQUEST, tensor.name) for tensor in plan.signature.inputs}
    shapes = [tensor.shape for tensor in first.outputs]
    combines = [node for node in plan.nodes if isinstance(node, CombineNode)]
    if any(REQUEST in node.members for node in combines):
        return False
    across = any(node.method in ("vote", "concat") for node in combines)
    return not (across and any(shape[-1] in first.padded_dims for shape in shapes)) and all(
        node.inputs == wires
        and node.inputs.keys() >= node.defaults.keys()
        and node.model.signature.inputs == first.inputs
        and [tensor.shape for tensor in node.model.signature.outputs] == shapes
        for node in models
    )
