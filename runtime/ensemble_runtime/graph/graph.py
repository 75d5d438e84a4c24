"""A whole graph as one servable. `run.py` takes each call through it."""

from functools import lru_cache, partial

from ensemble_runtime.graph.admission import check_queues
from ensemble_runtime.graph.nodes import ModelNode
from ensemble_runtime.graph.plan import Plan
from ensemble_runtime.graph.route import route_of
from ensemble_runtime.graph.run import Run
from ensemble_runtime.servable import Answer, Call
from ensemble_runtime.signature import BATCH
from ensemble_runtime.spec.service import REQUEST
from ensemble_runtime.tensors import Tensors


class Graph:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.signature = plan, plan.signature
        self._models = [node.model for node in plan.nodes if isinstance(node, ModelNode)]
        self.max_rows = max((model.max_rows for model in self._models), default=1)
        depths = {REQUEST: 0}
        for node in plan.nodes:
            depths[node.name] = max(depths[read] for read in node.reads) + isinstance(node, ModelNode)
        self._depth = max(depths.values())
        self._route = lru_cache(256)(partial(route_of, plan))

    @property
    def max_in_flight(self) -> int:
        """Enough to keep every stage busy."""
        return max(self._depth * max([model.max_in_flight for model in self._models], default=0), 1)

    def infer(self, inputs: Tensors, call: Call) -> Answer:
        if not self.plan.whole:  # a tensor that is unknown now may be meant for a model that is absent
            inputs = {name: array for name, array in inputs.items() if name in self.plan.types[REQUEST]}
        sizes = self.signature.check_inputs(inputs)
        route = self._route(call.outputs)
        if route.queues:
            check_queues(route.queues, sizes.get(BATCH, 1), call)
        return Run(route, inputs, call).answer
