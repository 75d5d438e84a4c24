"""What an exported program says of its inputs and outputs: names, shapes and the sizes that it takes."""

import dataclasses
from collections import Counter
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.signatures.declared import served_outputs
from ensemble_runtime.models.torch_arrays import DATATYPES
from ensemble_runtime.signature import Dim, Signature, TensorType
from ensemble_runtime.spec.model import Model


class Described:
    def __init__(self, program: ExportedProgram) -> None:
        self._program = program
        self._values = {node.name: node.meta.get("val") for node in program.graph.nodes}
        self._symbols: dict[str, torch.SymInt] = {}  # by the name that the signature gives each
        self._names: dict[str, str] = {}
        specs = program.graph_signature
        inputs = [spec.arg for spec in specs.input_specs if spec.kind == InputKind.USER_INPUT]
        outputs = [spec.arg for spec in specs.output_specs if spec.kind == OutputKind.USER_OUTPUT]
        self.signature = Signature(
            self._types(_input_names(program, inputs), inputs), self._types(_output_names(program), outputs)
        )

    def bounds(self, dim: Dim | None) -> tuple[int, int | None]:
        if not isinstance(dim, str):
            return dim or 1, dim
        allowed = self._program.range_constraints.get(self._symbols[dim].node.expr)
        if allowed is None:
            return 1, None
        # Export reports a range from 2 for sizes that may well be 1.
        least = int(allowed.lower) if allowed.lower > 2 else 1
        return least, int(allowed.upper) if allowed.upper < 2**31 else None

    def sizes(self, amended: Signature) -> dict[str, int]:
        """Those of the example that it was exported with, under their final names."""
        return {
            ours: hint
            for before, after in zip(self.signature.inputs, amended.inputs, strict=True)
            for theirs, ours in zip(before.shape, after.shape, strict=True)
            if isinstance(theirs, str) and isinstance(ours, str) and (hint := self._symbols[theirs].node.hint)
        }

    def _types(self, names: list[str], arguments: list[Any]) -> tuple[TensorType, ...]:
        types = []
        for name, argument in zip(names, arguments, strict=True):
            if isinstance(argument, ConstantArgument):  # fixed at export
                continue
            value = self._values[argument.name]
            if not isinstance(value, torch.Tensor) or value.dtype not in DATATYPES:
                raise LoadError(f"{name!r} is not a tensor of a datatype that the protocol has; make it one")
            types.append(TensorType(name, DATATYPES[value.dtype], tuple(map(self._dim, value.shape))))
        return tuple(types)

    def _dim(self, size: int | torch.SymInt) -> Dim:
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size)
        name = self._names.setdefault(str(size), f"size{len(self._names)}")
        self._symbols[name] = size
        return name


def drop_unlisted_outputs(program: ExportedProgram, model: Model) -> None:
    """Have the program return None in place of each output that the manifest leaves out."""
    specs = program.graph_signature.output_specs
    places = [place for place, spec in enumerate(specs) if spec.kind == OutputKind.USER_OUTPUT]
    by_name = {
        name: place
        for name, place in zip(_output_names(program), places, strict=True)
        if not isinstance(specs[place].arg, ConstantArgument)
    }
    output = program.graph.output_node()
    results: Any = output.args[0]
    dropped = {by_name[name] for name in by_name.keys() - served_outputs(list(by_name), model)}
    for place in dropped:
        specs[place].arg = ConstantArgument(name="", value=None)
    output.args = (tuple(None if place in dropped else result for place, result in enumerate(results)),)


def _paths(spec: pytree.TreeSpec) -> list[list[Any]]:
    """For each leaf, the keys, attributes and indices that lead to it."""
    leaves: Any = pytree.tree_flatten_with_path(pytree.tree_unflatten(range(spec.num_leaves), spec))[0]
    return [[dataclasses.astuple(step)[0] for step in path] for path, _ in leaves]


def _input_names(program: ExportedProgram, inputs: list[Any]) -> list[str]:
    """An argument's name; inside a dict the key, with the argument's name before it only if keys clash."""
    call = program.module_call_graph[0].signature
    arguments = call and call.forward_arg_names
    short = []
    full = []
    for (_, argument, *inner), leaf in zip(_paths(program.call_spec.in_spec), inputs, strict=True):
        if isinstance(argument, int):
            argument = arguments[argument] if arguments and argument < len(arguments) else leaf.name
        full.append(".".join(map(str, [argument, *inner])))
        short.append(".".join(map(str, inner)) if inner and isinstance(inner[0], str) else full[-1])
    uses = Counter(short)
    return [name if uses[name] == 1 else whole for name, whole in zip(short, full, strict=True)]


def _output_names(program: ExportedProgram) -> list[str]:
    names = []
    for path in _paths(program.call_spec.out_spec):
        first = "output" if not path else path[0] if isinstance(path[0], str) else f"output_{path[0]}"
        names.append(".".join(map(str, [first, *path[1:]])))
    return names
