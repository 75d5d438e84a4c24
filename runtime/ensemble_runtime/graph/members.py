"""A combine step at run time: whether enough members have answered, and what they make together."""

import asyncio
from collections.abc import Mapping

from ensemble_runtime.errors import DeadlineError, ServingError, UnavailableError
from ensemble_runtime.graph import cascade
from ensemble_runtime.graph.nodes import CombineNode, Partial, Result
from ensemble_runtime.graph.watch import Watch
from ensemble_runtime.observability import metrics
from ensemble_runtime.servable import Call
from ensemble_runtime.tensors import Array, Tensors

# Members with more elements than this in all are combined on a thread. A median of them takes milliseconds.
_LONG_ELEMENTS = 2**19
_STRING_COST = 8  # in numbers, since Python compares each


def gather(
    node: CombineNode, results: Mapping[str, Result], late: bool, call: Call, watch: Watch
) -> Result | asyncio.Future[Result] | None:
    """The step's result, its future if that takes long, or None while it must wait for members.

    Once the step is `late`, silence counts as failure.
    """
    matched = None
    if node.when:
        step, tensor = node.when.wire
        source = results.get(step, _too_slow(node, step) if late else None)
        if not isinstance(source, dict):
            return source
        matched = cascade.matching(node.when, required(source, step, tensor))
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
    if failed and call.callers > 1:  # one of them may be to blame, and each has its retry left
        for error in failed.values():
            if not isinstance(error, DeadlineError):
                return error
    if len(node.members) - len(failed) < node.quorum:
        return failure
    if waiting:
        return None

    for index in failed:
        metrics.ABSENT.labels(node.name, node.members[index]).inc(call.callers)
        call.missing = {*call.missing, node.members[index]}
    if _is_long(node, answered):
        return asyncio.get_running_loop().run_in_executor(
            None, _combine, node, answered, failure, matched, watch
        )
    return _combine(node, answered, failure, matched, watch)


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
    watch: Watch,
) -> Result:
    combined: Tensors
    if node.method == "fallback":
        combined = {joint.type.name: cascade.fall_back(joint, answered, failure) for joint in node.joints}
    else:
        combined = _join(node, answered, matched, watch)
    return combined if matched is None or matched.all() else Partial(matched, combined)


def _join(
    node: CombineNode, answered: dict[int, Tensors | Partial], matched: Array | None, watch: Watch
) -> Tensors:
    combined = {}
    for joint in node.joints:
        arrays = {}
        for index, result in answered.items():
            tensors = result.tensors if isinstance(result, Partial) else result
            name = joint.tensors[index]
            if name is None or (node.method == "all" and name not in tensors):
                continue
            arrays[index] = required(tensors, node.members[index], name)
            # A member that was handed the condition has only the matching rows already.
            if matched is not None and tensors is result:
                arrays[index] = cascade.select(matched, arrays[index], joint.axis, repr(node.members[index]))
        if arrays:
            combined[joint.type.name] = array = joint.join(arrays)
            watch.compare(node, joint, arrays, array)
    return combined


def required(tensors: Tensors, step: str, name: str) -> Array:
    """Only an `all` with a quorum can lack a tensor."""
    if name not in tensors:
        raise UnavailableError(f"{step}.{name} is missing")
    return tensors[name]


def _too_slow(node: CombineNode, member: str) -> ServingError:
    return DeadlineError(f"step {node.name!r}: no answer from {member!r} within its {node.timeout:g}s")
