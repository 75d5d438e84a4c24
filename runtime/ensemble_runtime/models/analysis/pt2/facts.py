"""What torch's graphs say apart from rows: randomness, writes to the model's state, and cost."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ensemble_runtime.models.analysis.pt2.operations import RULES

# `no_grad` and `autocast` blocks, with the place of the subgraph among their arguments. Its inputs follow it.
WRAPPERS: dict[Any, int] = {
    torch.ops.higher_order.wrap_with_set_grad_enabled: 1,
    torch.ops.higher_order.wrap_with_autocast: 4,
}

_DROPOUT_RATES = ("p", "dropout", "dropout_p")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def schema_of(node: Node) -> Any:
    """None for what is not one of torch's operations, such as Python's arithmetic on sizes."""
    return getattr(node.target, "_schema", None)


def name_of(node: Node) -> str:
    if (schema := schema_of(node)) is None:
        return str(getattr(node.target, "__name__", node.target))
    name: str = schema.name.partition("::")[2]
    return name if name.endswith("__") else name.removesuffix("_")


def described(node: Node) -> str:
    layers = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    return f"`{name_of(node)}` (in {layers[-1]})" if layers else f"`{name_of(node)}`"


def arguments_of(node: Node, args: Any, keywords: Any) -> dict[str, Any]:
    return {
        argument.name: args[place]
        if place < len(args)
        else keywords.get(argument.name, argument.default_value)
        for place, argument in enumerate(schema_of(node).arguments)
    }


def writes(node: Node) -> bool:
    return bool((schema := schema_of(node)) and schema.is_mutable)


def reads_values(node: Node) -> bool:
    """Whether its result has a size, or is a number, that comes from the values in a tensor."""
    example = node.meta.get("val")
    examples = example if isinstance(example, list | tuple) else [example]
    kinds = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
    return name_of(node) == "item" or any(free_unbacked_symbols(e) for e in examples if isinstance(e, kinds))


def is_live_dropout(name: str, arguments: dict[str, Any]) -> bool:
    if "dropout" not in name and name not in (*_RECURRENT, "scaled_dot_product_attention"):
        return False
    rate = next((arguments[key] for key in _DROPOUT_RATES if key in arguments), 0)
    between_layers = arguments.get("num_layers") != 1
    return bool(rate) and arguments.get("train") is not False and between_layers


def is_random(node: Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    arguments = arguments_of(node, node.args, node.kwargs)
    if "train" in arguments or "dropout_p" in arguments:
        return is_live_dropout(name_of(node), arguments)
    return arguments.get("training") is not False


def live_dropout(program: ExportedProgram) -> str | None:
    for node in _calls(program):
        if schema_of(node) and is_live_dropout(name_of(node), arguments_of(node, node.args, node.kwargs)):
            return described(node)
        layers = node.meta.get("nn_module_stack", {}).values()
        if is_random(node) and any("Dropout" in kind for _, kind in layers):  # in a decomposed graph
            return described(node)
    return None


def has_fixed_cost(name: str, tags: Iterable[Any]) -> bool:
    """Whether an operation is known to take a time that follows from its shapes. A degree is a value."""
    return name in RULES or (torch.Tag.pointwise in tags and "polynomial" not in name)


def cost_follows_shapes(program: ExportedProgram) -> bool:
    for node in _calls(program):
        name = name_of(node)
        namespace = getattr(node.target, "namespace", None)
        if namespace == "aten":
            is_check = name.startswith(("sym_", "_assert"))
            known = is_check or has_fixed_cost(name, getattr(node.target, "tags", ()))
        else:  # Python's arithmetic on sizes has no namespace
            known = namespace is None or node.target in WRAPPERS
        if not known or reads_values(node):
            return False
    return True


def state_writer(program: ExportedProgram) -> str | None:
    """An operation that writes to a weight or a buffer, so that one pass can change the next."""
    specs = program.graph_signature
    for spec in specs.output_specs:
        if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION):
            return f"the update of {spec.target}"
    stored = [spec.kind != InputKind.USER_INPUT for spec in specs.input_specs]
    return _writer(program.graph_module, stored)


def _writer(module: GraphModule, stored_inputs: list[bool]) -> str | None:
    inputs = zip(module.graph.find_nodes(op="placeholder"), stored_inputs, strict=True)
    stored = {node for node, is_stored in inputs if is_stored}  # and the views of those
    for node in module.graph.nodes:
        sources = node.all_input_nodes
        if node.target in WRAPPERS:
            subgraph, *given = node.args[WRAPPERS[node.target] :]
            if writer := _writer(getattr(module, subgraph.target), [source in stored for source in given]):
                return writer
        elif sources and sources[0] in stored:
            if writes(node):
                return described(node)
            if (schema := schema_of(node)) is None or any(result.alias_info for result in schema.returns):
                stored.add(node)
    return None


def _calls(program: ExportedProgram) -> Iterator[Node]:
    for module in program.graph_module.modules():
        if isinstance(module, GraphModule):
            yield from (node for node in module.graph.nodes if node.op == "call_function")
