"""What a TorchScript graph says of randomness and cost. It has no shapes, so its rows cannot be followed."""

from collections.abc import Iterator
from typing import Any

import torch

from ensemble_runtime.models.analysis.pt2.facts import has_fixed_cost, is_live_dropout

_STRUCTURE = (
    *("prim::Constant", "prim::GetAttr", "prim::If", "prim::RaiseException", "prim::NumToTensor"),
    *("prim::ListConstruct", "prim::ListUnpack", "prim::TupleConstruct", "prim::TupleUnpack"),
    *("prim::DictConstruct", "prim::dtype", "prim::device", "aten::size", "aten::dim", "aten::len"),
    *("aten::__getitem__", "aten::format", "aten::__is__", "aten::__isnot__", "prim::unchecked_cast"),
)
# Given a tensor, these take a size from its values.
_SIZED_BY_VALUES = ("index", "index_put", "one_hot", "repeat_interleave", "where")


def live_dropout(graph: Any) -> str | None:
    """Tracing records the mode as a constant, which `eval()` can no longer change."""
    for node in _nodes(graph):
        if node.kind().startswith("aten::") and node.schema() != "(no schema)":
            schema = torch._C.parse_schema(node.schema())
            names = [argument.name for argument in schema.arguments]
            values = {name: value.toIValue() for name, value in zip(names, node.inputs(), strict=False)}
            if values.get("train", True) is not None and is_live_dropout(_name(node), values):
                return f"`{_name(node)}`"
    return None


def cost_follows_shapes(graph: Any) -> bool:
    """There is no loop, and no number or size is taken from the values in a tensor."""
    if any(kind in str(given.type()) for given in list(graph.inputs())[1:] for kind in ("int", "float")):
        return False
    for node in _nodes(graph):
        name = _name(node)
        if name == "Int" and next(node.inputs()).node().kind() == "prim::NumToTensor":  # a traced size
            continue
        overloads = getattr(torch.ops.aten, name, None) if node.kind().startswith("aten::") else None
        tags = [tag for overload in overloads or () for tag in getattr(overloads, overload).tags]
        known = overloads and has_fixed_cost(name, tags) and name not in _SIZED_BY_VALUES
        if not known and node.kind() not in _STRUCTURE:
            return False
    return True


def sets_attributes(graph: Any) -> bool:
    return any(node.kind() == "prim::SetAttr" for node in _nodes(graph))


def _name(node: Any) -> str:
    name: str = node.kind().partition("::")[2]
    return name if name.endswith("__") else name.removesuffix("_")


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)
