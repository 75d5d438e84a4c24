"""An inference request and its response, whichever transport carries them."""

from dataclasses import dataclass
from typing import TypeAlias

from ensemble_runtime.protocol.json_data import LONG_ELEMENTS
from ensemble_runtime.scalars import Scalar
from ensemble_runtime.tensors import Tensors

Parameters: TypeAlias = dict[str, Scalar]

_STRING_COST = 64  # a string is written by Python code, and so takes as long as many numbers


@dataclass(slots=True)
class Request:
    inputs: Tensors
    parameters: Parameters
    outputs: dict[str, Parameters] | None = None  # each with its own parameters; None asks for all
    id: str | None = None


@dataclass(slots=True)
class Response:
    model: str
    outputs: Tensors
    parameters: Parameters
    id: str | None = None

    def is_long(self) -> bool:
        """Whether writing it on the event loop would hold up other callers, probes and heartbeats."""
        cost = 0
        for array in self.outputs.values():
            cost += array.size * _STRING_COST if array.dtype.hasobject else array.size
        return cost > LONG_ELEMENTS
