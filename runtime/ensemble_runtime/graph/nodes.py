"""A checked graph, as `plan.py` makes it and `run.py` walks it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ensemble_runtime.servable import Servable
from ensemble_runtime.signature import TensorType
from ensemble_runtime.tensors import Array, Tensors


class Wire(NamedTuple):
    """One tensor of one step, or of the request."""

    step: str
    tensor: str


class Condition(NamedTuple):
    wire: Wire
    axis: int | None  # of its rows; None for a scalar, which decides for all rows
    test: Callable[[Array], Array]  # from rows, on the first axis, to a boolean for each


class Partial(NamedTuple):
    """What a step with `when` gives: the rows that matched, and its outputs for them."""

    matched: Array  # a boolean for each row
    tensors: Tensors


@dataclass(frozen=True, slots=True)
class ModelNode:
    name: str
    reads: tuple[str, ...]
    model: Servable
    inputs: dict[str, Wire]
    defaults: Tensors
    when: Condition | None
    timeout: float | None


class Joint(NamedTuple):
    """One output of a combine step."""

    type: TensorType
    tensors: Sequence[str | None]  # its name in each member; None where that member has no part in it
    join: Callable[[dict[int, Array]], Array]  # from the arrays of the members that answered, by position
    align: Callable[[int, Array], Array]  # one member's array, with the labels and datatype of the result


@dataclass(frozen=True, slots=True)
class CombineNode:
    name: str
    reads: tuple[str, ...]  # each member's step, in order
    method: str
    joints: list[Joint]
    quorum: int


@dataclass(frozen=True, slots=True)
class AbsentNode:
    """A step whose model has not been seen yet. It fails at once, which a quorum may tolerate."""

    name: str
    reads: tuple[str, ...] = ()


Node: TypeAlias = ModelNode | CombineNode | AbsentNode
