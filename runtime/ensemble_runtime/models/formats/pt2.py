"""A program from `torch.export`, whose signature and limits are read from the file."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.export.passes import move_to_device_pass

from ensemble_runtime.models.analysis.pt2 import facts
from ensemble_runtime.models.analysis.pt2.walk import follow_rows
from ensemble_runtime.models.compiling.shape_guard import guard_of
from ensemble_runtime.models.formats.pt2_bindings import bind
from ensemble_runtime.models.formats.pt2_containers import register_containers
from ensemble_runtime.models.formats.pt2_signature import Described, drop_unlisted_outputs
from ensemble_runtime.models.formats.unservable import EXPORT
from ensemble_runtime.models.interface import Loaded, Setup
from ensemble_runtime.models.signatures.independence import batch_dim, decide, refuse_dropout
from ensemble_runtime.models.torch_hosts.hosted import device_of, hosted
from ensemble_runtime.models.torch_hosts.precision import Function, becomes_fp32, widen
from ensemble_runtime.models.warmup.state import checksum
from ensemble_runtime.signature import Signature
from ensemble_runtime.tensors import Tensors

log = logging.getLogger(__name__)

_aten = torch.ops.aten
# The first reads bits as another type; the second is the model's own choice of a type to compute in.
_KEEP_TYPES = (_aten.view.dtype, torch.ops.higher_order.wrap_with_autocast)


def load(setup: Setup) -> Loaded:
    path = setup.file(".pt2")
    register_containers(path)
    with path.open("rb") as file:  # given a path, torch insists on its suffix
        program = torch.export.load(file)
    drop_unlisted_outputs(program, setup.model)
    described = Described(program)
    refuse_dropout(setup, facts.live_dropout(program), fix="Call `model.eval()` before you export it")
    decision = decide(setup.model, described.signature, partial(follow_rows, program))
    signature = decision.signature
    inline = setup.device == "cpu" and facts.cost_follows_shapes(program)
    has_state = facts.state_writer(program) is not None
    least, most = described.bounds(batch_dim(described.signature, signature))
    if (most and most < setup.model.batching.full_batch) or least > 1:
        sizes = f"exactly {most}" if least == most else f"{least} to {most or 'any number of'}"
        log.warning(
            "%s was exported for batches of %s rows, so its passes keep to that. To lift the limit:\n%s",
            *(setup.model.name, sizes, EXPORT),
        )
    saved = widen(_weights(program), setup)
    _retype(program, widened={dtype for dtype in saved if becomes_fp32(dtype, setup)})
    program = _placed(program, setup)
    guard = guard_of(program, _arranger(program))
    loaded = hosted(
        _function(program, signature),
        setup,
        signature,
        saved,
        inline=inline,
        min_rows=max(least, decision.least_rows),
        max_rows=most,
        sizes=described.sizes(signature),
        independent=decision.shown,
        measurable=True,
        pure=True,
        note=decision.note,
        state=partial(checksum, [program.state_dict, program.constants]) if has_state else None,
    )

    def forward(inputs: Tensors) -> Any:
        guard(tuple([inputs[tensor.name].shape for tensor in signature.inputs]))
        return loaded.forward(inputs)

    return replace(loaded, forward=forward)


def _weights(program: ExportedProgram) -> list[torch.Tensor]:
    """Buffers are read as views, which would keep their base in its old type, and could not be compiled."""
    weights = []
    for state in (program.state_dict, program.constants):
        for name, value in state.items():
            if isinstance(value, torch.Tensor):
                if value._is_view():
                    state[name] = value = value.data
                weights.append(value)
    return weights


def _retype(program: ExportedProgram, widened: set[torch.dtype]) -> None:
    """An export records the types that it saw, also in the nested graphs of blocks such as `no_grad`."""

    def wider(argument: Any) -> Any:
        return torch.float32 if isinstance(argument, torch.dtype) and argument in widened else argument

    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in list(module.graph.nodes):
                if node.target == _aten._assert_tensor_metadata.default:  # `precision` and `device` change it
                    module.graph.erase_node(node)
                elif node.target not in _KEEP_TYPES:
                    node.args = tuple(map(wider, node.args))
                    node.kwargs = {name: wider(value) for name, value in node.kwargs.items()}
            module.recompile()


def _placed(program: ExportedProgram, setup: Setup) -> ExportedProgram:
    if setup.device == "cuda" or any(tensor.is_cuda for tensor in program.state_dict.values()):
        return move_to_device_pass(program, device_of(setup))
    return program


def _arranger(program: ExportedProgram) -> Callable[[list[Any]], list[Any]]:
    """From the signature's tensors to the graph's arguments, among which are those that the export fixed."""
    specs = [spec.arg for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
    constants = [(index, arg.value) for index, arg in enumerate(specs) if isinstance(arg, ConstantArgument)]

    def arrange(leaves: list[Any]) -> list[Any]:
        for index, value in constants:
            leaves.insert(index, value)
        return leaves

    return arrange


def _function(program: ExportedProgram, signature: Signature) -> Function:
    """The graph as a plain function, without the module that wraps it."""
    arrange = _arranger(program)
    specs = program.graph_signature
    names = [tensor.name for tensor in signature.inputs]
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
    bind(program.graph)
    program.graph_module.recompile()
    graph = program.graph_module.forward

    def function(values: Mapping[str, Any]) -> dict[str, Any]:
        result = graph(*weights, *arrange([values[name] for name in names]))
        for buffer, index in updates:
            buffer.copy_(result[index])
        return {name: result[index] for name, index in places}

    return function
