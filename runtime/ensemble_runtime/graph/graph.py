"""A whole graph as one servable. `run.py` takes each call through it."""

from collections import defaultdict

from ensemble_runtime import metrics
from ensemble_runtime.graph.nodes import ModelNode
from ensemble_runtime.graph.plan import Plan
from ensemble_runtime.graph.run import Route, Run
from ensemble_runtime.graph.watch import Watch
from ensemble_runtime.servable import Answer, Call
from ensemble_runtime.spec.service import REQUEST
from ensemble_runtime.tensors import Tensors

_KNOWN_ROUTES = 256


class Graph:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.signature = plan, plan.signature
        self._models = [node.model for node in plan.nodes if isinstance(node, ModelNode)]
        self.max_rows = max((model.max_rows for model in self._models), default=1)
        depths = {REQUEST: 0}
        for node in plan.nodes:
            depths[node.name] = max((depths[r] for r in node.reads), default=0) + isinstance(node, ModelNode)
        self._depth = max(depths.values())
        self._routes: dict[tuple[str, ...] | None, Route] = {}

    @property
    def passes(self) -> int:
        """Enough to keep every stage busy, and one more, so that each has its next batch at hand."""
        return self._depth * max([model.passes for model in self._models], default=0) + 1

    def infer(self, inputs: Tensors, call: Call) -> Answer:
        self.signature.check_inputs(inputs)
        route = self._routes.get(call.outputs)
        if route is None:
            if len(self._routes) >= _KNOWN_ROUTES:
                self._routes.clear()
            route = self._routes[call.outputs] = self._route(call.outputs)
        return Run(route, inputs, call).answer

    def _route(self, names: tuple[str, ...] | None) -> Route:
        """Only the steps that these outputs need."""
        outputs = self.plan.outputs if names is None else {name: self.plan.outputs[name] for name in names}
        ends = {wire.step for wire in outputs.values()}
        needed = set(ends)
        for node in reversed(self.plan.nodes):
            if node.name in needed:
                needed.update(node.reads)
        nodes = [node for node in self.plan.nodes if node.name in needed]
        readers = defaultdict(list)
        for node in nodes:
            for read in dict.fromkeys(node.reads or [REQUEST]):
                readers[read].append(node)
        timers = {node.name: metrics.STEP_SECONDS.labels(node.name) for node in nodes}
        return Route(nodes, readers, outputs, ends, timers, Watch())
