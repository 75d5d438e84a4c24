"""A program from `torch.export`, whose signature and limits are read from the file."""

import functools
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree

from ensemble_runtime.errors import InvalidError
from ensemble_runtime.models.declared import batch_dim, signature_of, unguessed
from ensemble_runtime.models.format import Loaded, Setup
from ensemble_runtime.models.formats.pt2_signature import Described
from ensemble_runtime.models.formats.torchscript import EXPORT, refuse_pickle
from ensemble_runtime.models.torch_host import Function, device_of, hosted
from ensemble_runtime.signature import Signature
from ensemble_runtime.tensors import Tensors

log = logging.getLogger(__name__)

_MOST_SHAPES = 10_000
_aten = torch.ops.aten

# The same operations through torch's own bindings, which parse their arguments several times faster.
_BINDINGS: dict[Any, Any] = {
    _aten.linear.default: torch.nn.functional.linear,
    _aten.gelu.default: torch.nn.functional.gelu,
    _aten.scaled_dot_product_attention.default: torch.nn.functional.scaled_dot_product_attention,
    _aten.sym_size.int: "size",
    _aten.view.default: "view",
    _aten.add_.Tensor: "add_",
    _aten.add.Tensor: torch.add,
    _aten.softmax.int: torch.softmax,
    _aten.transpose.int: torch.transpose,
    **{
        getattr(_aten, name).default: getattr(torch, name)
        for name in ("relu", "relu_", "tanh", "sigmoid", "conv2d", "layer_norm", "batch_norm", "reshape")
    },
}


def load(setup: Setup) -> Loaded:
    path = setup.file(".pt2")
    refuse_pickle(path)
    with path.open("rb") as file:  # given a path, torch insists on its suffix
        program = torch.export.load(file)
    described = Described(program)
    signature = signature_of(setup.model, described.signature)
    least, most = described.bounds(batch_dim(described.signature, signature))
    if (most and most < setup.model.batching.max_batch_size) or least > 1:
        sizes = f"exactly {most}" if least == most else f"{least} to {most or 'any number of'}"
        log.warning(
            "%s was exported for batches of %s rows, so its passes keep to that. To lift the limit:\n%s",
            *(setup.model.name, sizes, EXPORT),
        )
    program = _placed(program, setup)
    guard = _guard(program, signature)
    loaded = hosted(
        _function(program, signature),
        setup,
        signature,
        program.state_dict.values(),
        inline=setup.device == "cpu",
        min_rows=least,
        max_rows=most,
        sizes=described.sizes(signature),
        unguessed=unguessed(setup.model, described.signature),
    )

    def forward(inputs: Tensors) -> Any:
        guard(tuple([inputs[tensor.name].shape for tensor in signature.inputs]))
        return loaded.forward(inputs)

    return replace(loaded, forward=forward)


def _placed(program: ExportedProgram, setup: Setup) -> ExportedProgram:
    # These repeat the types and devices seen at export, which `precision` and `device` change.
    for node in program.graph.find_nodes(op="call_function", target=_aten._assert_tensor_metadata.default):
        program.graph.erase_node(node)
    if setup.model.precision == "fp32":
        for tensor in (*program.state_dict.values(), *program.constants.values()):
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                tensor.data = tensor.data.float()
    if setup.device == "cuda" or any(tensor.is_cuda for tensor in program.state_dict.values()):
        return move_to_device_pass(program, device_of(setup))
    return program


def _arranger(program: ExportedProgram, signature: Signature) -> Callable[[Mapping[str, Any]], list[Any]]:
    """From named tensors to the graph's arguments, among which are those that the export fixed."""
    names = [tensor.name for tensor in signature.inputs]
    specs = [spec.arg for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
    constants = [(index, arg.value) for index, arg in enumerate(specs) if isinstance(arg, ConstantArgument)]

    def arrange(values: Mapping[str, Any]) -> list[Any]:
        leaves = [values[name] for name in names]
        for index, value in constants:
            leaves.insert(index, value)
        return leaves

    return arrange


def _guard(program: ExportedProgram, signature: Signature) -> Callable[[tuple[Any, ...]], None]:
    """The export's checks of its inputs' shapes. They cost more than a small model, so each is run once."""
    arrange, module = _arranger(program, signature), program.module()
    for node in reversed(module.graph.nodes):
        if node.op == "output":
            node.args = ([None] * len(node.args[0]),)
        elif node.op in ("call_function", "get_attr"):
            module.graph.erase_node(node)
    module.recompile()

    @functools.lru_cache(_MOST_SHAPES)
    def guard(shapes: tuple[Any, ...]) -> None:
        empty = {t.name: torch.empty(s, device="meta") for t, s in zip(signature.inputs, shapes, strict=True)}
        args, keywords = pytree.tree_unflatten(arrange(empty), program.call_spec.in_spec)
        try:
            module(*args, **keywords)
        except (AssertionError, RuntimeError) as error:
            raise InvalidError(f"it was not exported for inputs of this shape: {error}") from None

    return guard


def _function(program: ExportedProgram, signature: Signature) -> Function:
    """The graph as a plain function, without the module that wraps it."""
    arrange, specs = _arranger(program, signature), program.graph_signature
    kept = [
        index
        for index, spec in enumerate(specs.output_specs)
        if spec.kind == OutputKind.USER_OUTPUT and not isinstance(spec.arg, ConstantArgument)
    ]
    places = [(tensor.name, index) for tensor, index in zip(signature.outputs, kept, strict=True)]
    state = {**program.state_dict, **program.constants}
    weights = [state[spec.target or ""] for spec in specs.input_specs if spec.kind != InputKind.USER_INPUT]
    # A decomposed graph returns the new values of its buffers, in place of writing them.
    updates = [
        (state[spec.target or ""], index)
        for index, spec in enumerate(specs.output_specs)
        if spec.kind == OutputKind.BUFFER_MUTATION
    ]
    for node in program.graph.nodes:
        if node.op == "call_function" and node.target in _BINDINGS:
            node.target = _BINDINGS[node.target]
            node.op = "call_method" if isinstance(node.target, str) else node.op
    program.graph_module.recompile()
    graph = program.graph_module.forward

    def function(values: Mapping[str, Any]) -> dict[str, Any]:
        result = graph(*weights, *arrange(values))
        for buffer, index in updates:
            buffer.copy_(result[index])
        return {name: result[index] for name, index in places}

    return function
