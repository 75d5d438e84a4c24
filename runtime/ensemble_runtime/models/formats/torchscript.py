"""TorchScript. The file names its arguments but not their shapes, so the manifest gives the signature."""

import warnings
from typing import Any

import torch

from ensemble_runtime.errors import LoadError, listed
from ensemble_runtime.models.analysis import torchscript as analysis
from ensemble_runtime.models.calling import caller
from ensemble_runtime.models.compiling.unchanged import compiled_if_unchanged
from ensemble_runtime.models.interface import Forward, Loaded, Setup
from ensemble_runtime.models.signatures.declared import signature_of
from ensemble_runtime.models.signatures.independence import refuse_dropout
from ensemble_runtime.models.torch_hosts.hosted import device_of, hosted
from ensemble_runtime.models.torch_hosts.precision import weights_of, widen
from ensemble_runtime.models.warmup.state import checksum
from ensemble_runtime.spec.model import Convention


def load(setup: Setup) -> Loaded:
    if setup.model.precision == "int8":
        raise LoadError("TorchScript cannot run in int8; export it as .pt2 or ONNX, or remove `precision`")
    path = setup.file(".pt", ".pth", ".ts", ".torchscript")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        module: Any = torch.jit.load(path, map_location=device_of(setup)).eval()  # type: ignore[no-untyped-call]
        signature = signature_of(setup.model)
        graph = module.inlined_graph
        refuse_dropout(setup, analysis.live_dropout(graph), fix="Call `model.eval()` before you trace it")
        saved = widen(weights_of(module), setup)
        convention = setup.model.call or _convention(module, [tensor.name for tensor in signature.inputs])
    inline = setup.device == "cpu" and analysis.cost_follows_shapes(graph)
    # Attributes other than tensors cannot be listed, so a graph that sets any always counts as changed.
    state = object if analysis.sets_attributes(graph) else lambda: checksum(module.buffers())

    def served(scripted: Any) -> Loaded:
        function = caller(scripted.forward, convention, signature.inputs)
        return hosted(function, setup, signature, saved, inline=inline, measurable=True, state=state)

    def optimised() -> Forward:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return served(torch.jit.optimize_for_inference(module)).forward

    if setup.model.compile and setup.device == "cpu":  # torch.export cannot see into TorchScript
        return compiled_if_unchanged(setup, served(module), optimised)
    return served(module)


def _convention(module: Any, names: list[str]) -> Convention:
    arguments = module.forward.schema.arguments[1:]
    needed = [argument for argument in arguments if not argument.has_default_value()]
    if len(needed) == 1 and needed[0].type.kind() in ("DictType", "ListType", "TupleType"):
        return "dict" if needed[0].type.kind() == "DictType" else "list"
    if {a.name for a in needed} <= set(names) <= {a.name for a in arguments}:
        return "keywords"
    if len(needed) <= len(names) <= len(arguments):
        return "positional"
    raise LoadError(f"it takes {listed(a.name for a in arguments)}, but the manifest lists {listed(names)}")
