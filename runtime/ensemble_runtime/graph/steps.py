"""What one step does with the results so far, for a group of requests. `run.py` decides when.

All tensors here are stacked: the first axis has a place for each request of the group.
"""

import asyncio
import time
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ensemble_runtime.errors import DeadlineError, ServingError, UnavailableError
from ensemble_runtime.graph import cascade
from ensemble_runtime.graph.axes import fit_empty
from ensemble_runtime.graph.broadcast import broadcast
from ensemble_runtime.graph.combine import disagreements
from ensemble_runtime.graph.defaults import with_defaults
from ensemble_runtime.graph.nodes import CombineNode, Condition, Joint, ModelNode, Node, Partial, Result
from ensemble_runtime.observability import metrics
from ensemble_runtime.protocol.numbers import converted
from ensemble_runtime.spec.service import REQUEST
from ensemble_runtime.tensors import DTYPES, FLOATS, Array, Tensors, to_bytes

# Members with more elements than this in all are combined on a thread. A median of them takes milliseconds.
_LONG_ELEMENTS = 2**19
_STRING_COST = 8  # in numbers, since Python compares each
# Comparing members with their ensemble costs about as much as combining them, and a sample tells the same.
_COMPARE_EVERY_SECONDS = 0.02
_next_comparison: dict[str, float] = {}  # by step


class MustSplit(Exception):
    """The step would not treat all the requests alike. Those with equal keys can stay together."""

    def __init__(self, keys: Sequence[Hashable]) -> None:
        self.keys = keys


class ModelInputs(NamedTuple):
    tensors: Tensors
    matched: Array | None  # the rows that `when` chose, unless it chose all


def model_inputs(
    node: ModelNode, results: Mapping[str, Result], given: Collection[str], count: int
) -> ModelInputs | Partial | ServingError | None:
    """None while the step must wait, and its result if that is known without the model.

    `given` names the tensors that the requests brought. For others, a model has a default or does without.
    """
    waiting = False
    for read in node.reads:
        source = results.get(read)
        if isinstance(source, ServingError):
            return source
        waiting = waiting or source is None
    if waiting:
        return None
    matched = _matching(node.when, results) if node.when else None
    if matched is not None and any(_is_skipped(results[read]) for read in node.reads):
        count_rows(node, matched, count)
        return Partial(matched, {})
    signature = node.model.signature
    inputs = {}
    is_empty = False
    for name, (step, tensor) in node.inputs.items():
        if step != REQUEST or tensor in given or name in signature.required_inputs:
            inputs[name] = _tensor(results[step], step, tensor)
            is_empty = is_empty or not inputs[name].size
    if is_empty:
        inputs = fit_empty(signature.inputs, inputs)
    if matched is not None:
        inputs = cascade.select_inputs(node, matched, results, inputs)
        chosen = np.count_nonzero(matched)
        count_rows(node, matched, count)
        if not chosen:
            return Partial(matched, {})
        matched = None if chosen == matched.size else matched
    if signature.broadcast_inputs:
        inputs = broadcast(signature, inputs)
    if node.defaults:
        inputs = with_defaults(signature.inputs, node.defaults, inputs, count)
    for name, datatype in node.conversions.items():
        if name in inputs and inputs[name].dtype is not DTYPES[datatype] and not inputs[name].dtype.hasobject:
            inputs[name] = converted(name, inputs[name], datatype)
    if signature.batched and count > 1:
        for shared in signature.inputs:
            if shared.batch_axis is None and shared.name in node.inputs:  # a batch has one value of it
                _require_equal(inputs[shared.name])
    return ModelInputs(inputs, matched)


def count_rows(node: Node, matched: Array, count: int) -> None:
    """For the share of all rows that reach this stage of a cascade."""
    metrics.TESTED.labels(node.name).inc(count * matched.size)
    if chosen := int(np.count_nonzero(matched)):
        metrics.MATCHED.labels(node.name).inc(count * chosen)


def combined(
    node: CombineNode, results: Mapping[str, Result], late: bool, count: int, missing: set[str]
) -> Result | asyncio.Future[Result] | None:
    """The step's result, its future if that takes long, or None while it must wait for members.

    Once the step is `late`, silence counts as failure. Members that it goes without are added to `missing`.
    """
    matched = None
    if node.when:
        step = node.when.wire.step
        source = results.get(step, _too_slow(node, step) if late else None)
        if source is None or isinstance(source, ServingError):
            return source
        matched = _matching(node.when, results)
        if not matched.any():
            return Partial(matched, {})

    answered: dict[int, Tensors | Partial] = {}
    failed: dict[int, ServingError] = {}
    waiting = False
    for index, member in enumerate(node.members):
        result = results.get(member, _too_slow(node, member) if late else None)
        if result is None:
            waiting = True
        elif isinstance(result, ServingError):
            failed[index] = result
        else:
            answered[index] = result
            # What a fallback's later members say cannot change an answer that is already whole.
            whole = node.method == "fallback" and not waiting and not isinstance(result, Partial)
            if whole and len(answered) >= node.quorum:
                break
    failure = next(iter(failed.values())) if failed else None
    if len(node.members) - len(failed) < node.quorum:
        return failure
    if waiting:
        return None

    outcome: Result | asyncio.Future[Result]
    if _is_long(node, answered):
        loop = asyncio.get_running_loop()
        outcome = loop.run_in_executor(None, _combine, node, answered, failure, matched, count)
    else:
        outcome = _combine(node, answered, failure, matched, count)
    for index in failed:
        metrics.ABSENT.labels(node.name, node.members[index]).inc(count)
        missing.add(node.members[index])
    return outcome


def _matching(when: Condition, results: Mapping[str, Result]) -> Array:
    """Which rows match. It must be the same ones in each request."""
    step, tensor = when.wire
    source = results[step]
    if isinstance(source, Partial) and not source.tensors:
        return source.matched
    matched = cascade.matching(when, _tensor(source, step, tensor))
    _require_equal(matched)
    own = matched[0, ...]
    return cascade.within(source.matched, own, step) if isinstance(source, Partial) else own


def _is_skipped(result: Result) -> bool:
    return isinstance(result, Partial) and not result.tensors


def _require_equal(stacked: Array) -> None:
    if len(stacked) == 1:
        return
    if stacked.dtype.hasobject:
        keys = [bytes(to_bytes(stacked[index, ...])) for index in range(len(stacked))]
    else:
        data = stacked.tobytes()
        size = len(data) // len(stacked)
        keys = [data[index * size : (index + 1) * size] for index in range(len(stacked))]
    if keys.count(keys[0]) < len(keys):
        raise MustSplit(keys)


def _tensor(result: Result, step: str, name: str) -> Array:
    tensors = result.tensors if isinstance(result, Partial) else result
    assert isinstance(tensors, dict)
    if name not in tensors:  # only an `all` with a quorum can lack one
        raise UnavailableError(f"{step}.{name} is missing")
    return tensors[name]


def _too_slow(node: CombineNode, member: str) -> ServingError:
    return DeadlineError(f"step {node.name!r}: no answer from {member!r} within its {node.timeout:g}s")


def _is_long(node: CombineNode, answered: dict[int, Tensors | Partial]) -> bool:
    cost = 0
    for joint in node.joints:
        for index, result in answered.items():
            tensors = result.tensors if isinstance(result, Partial) else result
            if (array := tensors.get(joint.tensors[index] or "")) is not None:
                cost += array.size * _STRING_COST if array.dtype.hasobject else array.size
    return cost > _LONG_ELEMENTS and node.method != "all"


def _combine(
    node: CombineNode,
    answered: dict[int, Tensors | Partial],
    failure: ServingError | None,
    matched: Array | None,
    count: int,
) -> Result:
    outputs = {}
    for joint in node.joints:
        if node.method == "fallback":
            outputs[joint.type.name] = cascade.fall_back(joint, answered, failure, count)
        elif arrays := _arrays_of(node, joint, answered, matched):
            outputs[joint.type.name] = joint.join(arrays)
            _compare(node, joint, arrays, outputs[joint.type.name])
    return outputs if matched is None or matched.all() else Partial(matched, outputs)


def _arrays_of(
    node: CombineNode, joint: Joint, answered: dict[int, Tensors | Partial], matched: Array | None
) -> dict[int, Array]:
    arrays = {}
    for index, result in answered.items():
        tensors = result.tensors if isinstance(result, Partial) else result
        name = joint.tensors[index]
        if name is None or (node.method == "all" and name not in tensors):
            continue
        arrays[index] = _tensor(tensors, node.members[index], name)
        if matched is not None:
            member = repr(node.members[index])
            arrays[index] = cascade.select(matched, result, arrays[index], joint.axis, member)
    return arrays


def _compare(node: CombineNode, joint: Joint, arrays: dict[int, Array], result: Array) -> None:
    """Count how often each member disagrees with its ensemble, which tells whether it earns its GPU."""
    now = time.monotonic()
    if not joint.has_classes or not result.size or now < _next_comparison.get(node.name, 0):
        return
    _next_comparison[node.name] = now + _COMPARE_EVERY_SECONDS
    if joint.type.datatype in FLOATS and result.shape[-1] < 2:
        return  # a regression has no top class
    for index, array in arrays.items():
        differing = disagreements(joint.align(index, array), result)
        metrics.COMPARED.labels(node.name, node.members[index]).inc(differing.size)
        metrics.DISAGREED.labels(node.name, node.members[index]).inc(int(np.count_nonzero(differing)))
