"""Takes some rows through every model step of a loaded service, one step at a time and past any `when`.

The steps' inputs are prepared, and their rows batched, by the server's own code. This runs on its event loop.
"""

import asyncio
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ensemble_runtime.batching.rows import of_request, stack
from ensemble_runtime.errors import ModelError, ServingError
from ensemble_runtime.graph import steps
from ensemble_runtime.graph.broadcast import broadcast
from ensemble_runtime.graph.defaults import defaults_of, with_defaults
from ensemble_runtime.graph.nodes import CombineNode, ModelNode, Partial, Result, Wire
from ensemble_runtime.servable import Call
from ensemble_runtime.signature import TensorType
from ensemble_runtime.spec.service import REQUEST
from ensemble_runtime.tensors import Array, Tensors
from ensemblectl.evaluation.costs import Meter
from ensemblectl.evaluation.members import Ensemble
from ensemblectl.evaluation.replay import combined, model_inputs, replay, with_condition

_MOST_IN_FLIGHT = 64


class Request(NamedTuple):
    inputs: Tensors
    rows: int


class Answers(NamedTuple):
    """Each array has an entry for each row. The others are by step."""

    outputs: Array  # of the ensemble
    members: dict[str, Array]
    without: dict[str, Array]  # the ensemble's outputs without that member, where it has any
    reached: dict[str, Array]  # whether each row reaches a step that has a `when`


class StepRunner:
    """`timeout` is the seconds that one pass may take."""

    def __init__(self, ensemble: Ensemble, meter: Meter, timeout: float) -> None:
        self.ensemble = ensemble
        self.meter = meter
        self._timeout = timeout

    async def answers(self, requests: Sequence[Request]) -> list[Answers | ServingError]:
        """The requests reach each step together, so that they share its batches as callers would."""
        recorded = [self._started(request) for request in requests]
        for place, node in enumerate(self.ensemble.nodes):
            if isinstance(node, ModelNode):
                await self._run_model(node, requests, recorded)
                continue
            assert isinstance(node, CombineNode)
            for request, own in zip(requests, recorded, strict=True):
                results = own
                if node.method == "fallback":  # a model after it must get what it gets when served
                    results = await replay(self.ensemble.nodes[:place], own, request.inputs)
                own[node.name] = await combined(with_condition(node, None), results)
        answers: list[Answers | ServingError] = []
        for request, own in zip(requests, recorded, strict=True):
            try:
                answers.append(await self._answers(request, own))
            except ServingError as error:
                answers.append(error)
        return answers

    def _started(self, request: Request) -> dict[str, Result]:
        signature = self.ensemble.plan.signature
        stacked = broadcast(signature, stack((), request.inputs, 1))
        return {REQUEST: with_defaults(signature.inputs, defaults_of(signature.inputs), stacked, 1)}

    async def _run_model(
        self, node: ModelNode, requests: Sequence[Request], recorded: Sequence[dict[str, Result]]
    ) -> None:
        rows = sum(request.rows for request in requests)
        passes = math.ceil(rows / node.model.max_rows)
        deadline = asyncio.get_running_loop().time() + self._timeout * passes
        fitting = node.model.policy.max_queued_rows // max(request.rows for request in requests)
        turns = asyncio.Semaphore(min(max(fitting, 1), _MOST_IN_FLIGHT))

        async def call(inputs: Tensors, own: dict[str, Result]) -> None:
            try:
                async with turns:
                    own[node.name] = stack((), await node.model.infer(inputs, Call(deadline)), 1)
            except ServingError as error:
                own[node.name] = error.within(f"step {node.name!r}")

        calls = []
        for request, own in zip(requests, recorded, strict=True):
            inputs = model_inputs(with_condition(node, None), own, request.inputs)
            if isinstance(inputs, steps.ModelInputs):
                calls.append(call(of_request(inputs.tensors, 0), own))
            else:
                own[node.name] = inputs
        self.meter.start(node.name)
        await asyncio.gather(*calls)
        pairs = zip(requests, recorded, strict=True)
        self.meter.stop(sum(request.rows for request, own in pairs if isinstance(own[node.name], dict)))

    async def _answers(self, request: Request, recorded: Mapping[str, Result]) -> Answers:
        ensemble = self.ensemble

        def rows(results: Mapping[str, Result], wire: Wire) -> Array:
            result = results[wire.step]
            if isinstance(result, ServingError):
                raise result
            assert isinstance(result, dict)
            tensor = ensemble.plan.types[wire.step][wire.tensor]
            return by_row(tensor, result[wire.tensor][0, ...], request.rows)

        members = {member.step: rows(recorded, member) for member in ensemble.members}
        results = await replay(ensemble.nodes, recorded, request.inputs)
        without = {}
        for step in members:
            left = await replay(ensemble.nodes, recorded, request.inputs, without=step)
            if isinstance(left[ensemble.wire.step], dict):
                without[step] = rows(left, ensemble.wire)
        reached = {
            node.name: _reached(results[node.name], request.rows)
            for node in ensemble.nodes
            if isinstance(node, ModelNode) and node.when
        }
        return Answers(rows(results, ensemble.wire), members, without, reached)


def by_row(tensor: TensorType, array: Array, count: int) -> Array:
    """A copy with the shape [count] or [count, n]. A model without `batch` was given just one row."""
    axis = tensor.row_axis
    rows = array[None] if axis is None else np.moveaxis(array, axis, 0)
    if len(rows) != count or not rows.size or sum(size > 1 for size in rows.shape[1:]) > 1:
        raise ModelError(
            f"output {tensor.name!r} has the shape {list(array.shape)} for {count} row{'s' * (count > 1)}, "
            "but each row must give one class, one number, or one list of scores or numbers"
        )
    return np.array(rows if rows.ndim == 1 else rows.reshape(count, -1))


def _reached(result: Result, count: int) -> Array:
    if not isinstance(result, Partial):
        return np.ones(count, bool)
    # A `when` may also decide for a whole request, or for parts of a row such as its crops.
    return result.matched if result.matched.shape == (count,) else np.full(count, result.matched.any())
