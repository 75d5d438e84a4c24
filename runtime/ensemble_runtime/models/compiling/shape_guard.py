"""Whether an exported program takes inputs of a shape. The `pt2` format asks this too."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ensemble_runtime.errors import InvalidError

MOST_SHAPES = 10_000


def guard_of(
    program: ExportedProgram, arrange: Callable[[list[Any]], list[Any]]
) -> Callable[[tuple[Any, ...]], None]:
    """The export's checks of its inputs' shapes. They cost more than a small model, so each is run once."""
    module = program.module()
    layout = program.call_spec.in_spec
    for node in reversed(module.graph.nodes):
        if node.op == "output":
            node.args = ([None] * len(node.args[0]),)
        elif node.op in ("call_function", "get_attr"):
            module.graph.erase_node(node)
    module.recompile()

    @functools.lru_cache(MOST_SHAPES)
    def guard(shapes: tuple[Any, ...]) -> None:
        args, keywords = pytree.tree_unflatten(
            arrange([torch.empty(s, device="meta") for s in shapes]), layout
        )
        try:
            module(*args, **keywords)
        except (AssertionError, RuntimeError) as error:
            raise InvalidError(f"it was not exported for inputs of this shape: {error}") from None

    return guard
