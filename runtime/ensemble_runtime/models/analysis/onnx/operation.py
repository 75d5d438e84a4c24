"""One node of an ONNX graph, with what is known of its inputs."""

from dataclasses import dataclass
from typing import Any

from ensemble_runtime.models.analysis.sizes import Size
from ensemble_runtime.models.analysis.values import MixedError, Value


@dataclass(frozen=True)
class Operation:
    name: str  # with its domain, unless that is ONNX's own
    version: int  # of its operator set
    attributes: dict[str, Any]
    inputs: list[Value | None]  # None for an optional one that is left out
    outputs: int
    count: Size  # of the rows

    @property
    def first(self) -> Value:
        assert self.inputs[0] is not None
        return self.inputs[0]

    @property
    def tensors(self) -> list[Value]:
        return [value for value in self.inputs if value is not None]

    def input(self, place: int) -> Value | None:
        return self.inputs[place] if place < len(self.inputs) else None

    def setting(self, place: int, attribute: str = "") -> list[Any] | None:
        """Such as axes or a shape, which older operator sets give as an attribute and newer as an input."""
        if attribute in self.attributes:
            return list(self.attributes[attribute])
        if (value := self.input(place)) is None:
            return None
        if value.elements is None:
            raise MixedError("takes its axes or sizes from the values of a tensor")
        found: list[Any] = value.elements.ravel().tolist()
        return found

    def axes(self, place: int, attribute: str = "axes") -> list[int] | None:
        axes = self.setting(place, attribute)
        if not all(isinstance(axis, int) for axis in axes or ()):
            raise MixedError("takes its axes from the size of a tensor")
        return axes
