"""From a function of torch tensors to an onnxruntime session, or the reason why there can be none."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import onnx
import onnxruntime
import onnxscript.optimizer
import torch
from torch.export import Dim, ExportedProgram

from ensemble_runtime.models.calling import named
from ensemble_runtime.models.compiling.attention import fuse_attention
from ensemble_runtime.models.compiling.operations import first_unknown
from ensemble_runtime.models.compiling.rewrites import rewrite
from ensemble_runtime.models.compiling.session_options import SLOW_FUSIONS, options_for
from ensemble_runtime.models.compiling.unchanged import UnfitError
from ensemble_runtime.signature import ANY, Signature
from ensemble_runtime.tensors import Tensors

_MOST_WEIGHT_BYTES = 2**31  # what one protobuf message holds
# Other names for allowed operations, and short formulas of them, which torch itself can spell out.
_COMPOSITES = (
    *(
        "absolute",
        "clip",
        "concat",
        "concatenate",
        "divide",
        "multiply",
        "negative",
        "subtract",
        "true_divide",
    ),
    *("greater", "greater_equal", "less", "less_equal", "not_equal", "glu"),
)


def exported(
    function: Callable[[Mapping[str, Any]], Any], signature: Signature, example: Tensors
) -> ExportedProgram:
    """Its outputs are those of the signature, and a constant for `rewrite` to turn into its checks."""
    names = [tensor.name for tensor in signature.inputs]

    class Whole(torch.nn.Module):
        def forward(self, *values: torch.Tensor) -> tuple[torch.Tensor, ...]:
            result = named(function(dict(zip(names, values, strict=True))), signature.outputs)
            return *(result[tensor.name] for tensor in signature.outputs), torch.ones((), dtype=torch.bool)

    free = tuple(
        {axis: Dim.AUTO for axis, dim in enumerate(tensor.shape) if isinstance(dim, str) or dim == ANY}
        for tensor in signature.inputs
    )
    with torch.no_grad(), _stateless():
        values = tuple(torch.tensor(example[name]) for name in names)
        return torch.export.export(Whole().eval(), values, dynamic_shapes=(free,))


@contextlib.contextmanager
def _stateless() -> Iterator[None]:
    """What a module stores while it is traced is a stand-in, which would break its next pass in torch."""
    before: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}

    def remember(module: torch.nn.Module, _: object) -> None:
        if not type(module).__module__.startswith(("torch.", __name__)):  # the export's own wrappers
            for state in (vars(module), module._buffers):
                before.setdefault(id(state), (state, dict(state)))

    changed: list[str] = []
    try:
        with torch.nn.modules.module.register_module_forward_pre_hook(remember):
            yield
    finally:
        for state, saved in before.values():
            changed += [name for name, value in state.items() if saved.get(name) is not value]
            state.clear()
            state.update(saved)
    if changed:
        raise UnfitError(f"each pass changes its attribute {changed[0]!r}")


def flattened(program: ExportedProgram) -> ExportedProgram:
    """As one graph, with no operation that works in place. Layers stay whole."""
    table = torch.export.default_decompositions()
    composites = {
        node.target: table[node.target]
        for node in program.graph.nodes
        if getattr(node.target, "__name__", "").partition(".")[0] in _COMPOSITES and node.target in table
    }
    flat: ExportedProgram = program.run_decompositions(composites)
    return flat


def onnx_of(program: ExportedProgram, exact: bool = True) -> onnx.ModelProto:
    """Takes a flattened program, and changes it. The last output says whether the others can be trusted."""
    # Serialising would fail too, but only after copying them, which could exhaust the pod's memory.
    weights = {*program.state_dict.values(), *program.constants.values()}
    if sum(getattr(weight, "nbytes", 0) for weight in weights) >= _MOST_WEIGHT_BYTES:
        raise UnfitError("it has 2 GiB of weights or more")
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        raise UnfitError("on a CPU, onnxruntime-gpu miscompares large integers; plain onnxruntime does not")
    if unknown := first_unknown(program.graph):
        raise UnfitError(f"it uses {unknown}, which is not known to give the same answers in onnxruntime")
    rewrite(program.graph, exact)
    if not exact:
        fuse_attention(program.graph)
    program.graph_module.recompile()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    # The exporter's full optimiser takes 1e-8 for 0, and would drop it from `x + 1e-8`.
    converted: Any = torch.onnx.export(program, optimize=False, verbose=False)
    onnxscript.optimizer.fold_constants(converted.model)  # without which batch norms are not fused
    onnxscript.optimizer.remove_unused_nodes(converted.model)
    model: onnx.ModelProto = converted.model_proto
    return model


def session_of(model: onnx.ModelProto, threads: int, spins: bool = False) -> Any:
    """Threads that spin between operators are a third faster, but only if no other model needs the cores."""
    options = options_for(threads)
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spins)))
    options.enable_mem_pattern = False  # or it keeps a plan for every shape that it has seen
    return onnxruntime.InferenceSession(
        model.SerializeToString(),
        options,
        ["CPUExecutionProvider"],
        enable_fallback=False,
        disabled_optimizers=SLOW_FUSIONS,
    )
