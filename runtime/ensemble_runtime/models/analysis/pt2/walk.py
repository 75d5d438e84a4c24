"""Follows the rows through a program from `torch.export`, whose nodes carry their symbolic shapes."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from ensemble_runtime.models.analysis.pt2 import operations
from ensemble_runtime.models.analysis.pt2.facts import (
    WRAPPERS,
    arguments_of,
    described,
    is_random,
    name_of,
    reads_values,
    state_writer,
    writes,
)
from ensemble_runtime.models.analysis.pt2.operations import Operation
from ensemble_runtime.models.analysis.sizes import ROW_COUNT, Shape, Size, depends_on_rows, symbol
from ensemble_runtime.models.analysis.values import (
    ROW_NUMBER,
    ROW_PLACE,
    SHARED_DRAW,
    UNKNOWN,
    Finding,
    Indices,
    MixedError,
    Rows,
    Value,
    checked,
    finding_for,
    input_value,
)
from ensemble_runtime.signature import Signature

# The arguments that may hold the number of rows, because they only give the output's shape.
_SHAPES = ("size", "sizes", "shape", "repeats", "N")
_RANGES = (("slice", "end"), ("slice_scatter", "end"), ("arange", "end"), ("tile", "dims"))
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def follow_rows(program: ExportedProgram, signature: Signature) -> Finding:
    if writer := state_writer(program):
        return Finding(f"{writer} changes the model's own state")
    specs = program.graph_signature
    nodes = list(program.graph.find_nodes(op="placeholder"))
    given = [
        node
        for node, spec in zip(nodes, specs.input_specs, strict=True)
        if spec.kind == InputKind.USER_INPUT and not isinstance(spec.arg, ConstantArgument)
    ]
    tensors = dict(zip(given, signature.inputs, strict=True))
    counts = [node.meta["val"].shape[t.batch_axis] for node, t in tensors.items() if t.batch_axis is not None]
    walk = _Walk(counts)
    if walk.count == 1:  # each pass then holds one row
        return Finding()
    inputs = []
    for node in nodes:
        example = node.meta.get("val")
        if node in tensors:
            inputs.append(input_value(tensors[node], walk.shape(example)))
        else:
            inputs.append(Value(walk.shape(example)) if isinstance(example, torch.Tensor) else example)
    if any(value.rows.count != walk.count for value in inputs if isinstance(value, Value) and value.rows):
        return Finding("it was exported for only some numbers of rows")
    try:
        results = walk.run(program.graph_module, inputs)
    except MixedError as error:
        return Finding(str(error))
    outputs = [
        value
        for value, spec in zip(results, specs.output_specs, strict=True)
        if spec.kind == OutputKind.USER_OUTPUT and not isinstance(spec.arg, ConstantArgument)
    ]
    return finding_for(signature.outputs, outputs)


class _Walk:
    """A node's result is a Value, a list of them, or a Size for a number."""

    def __init__(self, counts: Sequence[int | torch.SymInt]) -> None:
        expressions = [count.node.expr if isinstance(count, torch.SymInt) else count for count in counts]
        self._counts = {count for count in expressions if isinstance(count, sympy.Symbol)}
        self._size = functools.cache(self._size_of)
        fixed = sympy.sympify(expressions[0])
        self.count: Size = int(fixed) if fixed.is_number else ROW_COUNT

    def shape(self, example: Any) -> Shape:
        return tuple(self._number(size) for size in example.shape)

    def _number(self, number: Any) -> Any:
        return self._size(number.node.expr) if isinstance(number, _SYMBOLIC) else number

    def _size_of(self, expression: Any) -> Size:
        if expression.is_Integer:
            return int(expression)
        if expression in self._counts:
            return ROW_COUNT
        factored = sympy.factor_terms(expression) if expression.is_Add else expression
        if factored.is_Mul and all(term.is_integer for term in factored.args):
            return math.prod(map(self._size, factored.args))
        if factored.is_Pow and factored.exp.is_Integer and factored.exp > 0:
            return math.prod([self._size(factored.base)] * int(factored.exp))
        return symbol(str(expression), of_rows=bool(expression.free_symbols & self._counts))

    def run(self, module: GraphModule, inputs: Sequence[Any]) -> Any:
        known: dict[Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            args, keywords = torch.fx.map_arg((node.args, node.kwargs), known.__getitem__)
            if node.op == "get_attr":
                known[node] = getattr(module, node.target)
            elif node.op == "call_function":
                known[node] = self._result(node, args, keywords)
        return torch.fx.map_arg(module.graph.output_node().args[0], known.__getitem__)

    def _result(self, node: Node, args: Any, keywords: Any) -> Any:
        if node.target in WRAPPERS:
            place = WRAPPERS[node.target]
            return self.run(args[place], args[place + 1 :])
        if node.target is operator.getitem and not isinstance(args[0], Value):
            return args[0][args[1]]
        leaves = pytree.tree_leaves((args, keywords))
        mixed = next((leaf.mixed for leaf in leaves if isinstance(leaf, Value) and leaf.mixed), None)
        if mixed is None:
            try:
                return self._unmixed(node, args, keywords)
            except MixedError as error:
                mixed = f"{described(node)} {error}"
        # A mixed result matters only if an output is made from it, but a write also reaches other views.
        if writes(node):
            raise MixedError(mixed)
        return Value((), mixed=mixed)

    def _unmixed(self, node: Node, args: Any, keywords: Any) -> Any:
        if getattr(node.target, "namespace", "aten") not in ("aten", "quantized_decomposed"):
            raise MixedError(UNKNOWN)
        example = node.meta.get("val")
        several = isinstance(example, list | tuple)
        examples: list[Any] = list(example) if isinstance(example, list | tuple) else [example]
        if not isinstance(examples[0], torch.Tensor):
            return self._scalar(node, pytree.tree_leaves((args, keywords)))
        arguments = arguments_of(node, args, keywords)
        op = Operation(
            name=name_of(node),
            arguments=arguments,
            tensors=[
                leaf for leaf in pytree.tree_leaves(list(arguments.values())) if isinstance(leaf, Value)
            ],
            shape=self.shape(examples[0]),
            count=self.count,
        )
        found = _rows_of(node, op)
        each = found if isinstance(found, list) else [found] * len(examples)
        values = [self._output(node, op, *pair) for pair in zip(examples, each, strict=True)]
        if writes(node) and not _is_unchanged(op, values[0]):
            raise MixedError("writes across the rows")
        return values if several else values[0]

    def _scalar(self, node: Node, leaves: list[Any]) -> Any:
        tensors = [leaf for leaf in leaves if isinstance(leaf, Value)]
        is_size = name_of(node) in ("sym_size", "sym_numel")
        if any(tensor.squeezed or (tensor.rows and not is_size) for tensor in tensors):
            raise MixedError("makes one number of all rows")
        if isinstance(example := node.meta.get("val"), (int, *_SYMBOLIC)) and (is_size or not tensors):
            return self._number(example)
        return symbol(node.name, of_rows=any(map(depends_on_rows, leaves)))

    def _output(self, node: Node, op: Operation, example: Any, rows: Rows | None) -> Value:
        if rows is None and is_random(node):
            raise MixedError(SHARED_DRAW)
        value = Value(self.shape(example), rows, squeezed=operations.is_squeezed(op))
        if rows and op.name == "arange":  # torch does not simplify the size of one with a step
            value = Value((rows.size,), rows, indices=Indices(step=op.arguments.get("step", 1)))
        elif op.name in operations.MOVES:
            value = replace(value, indices=op.first.indices)
        if value.holds_places and example.dtype not in (torch.int32, torch.int64):
            raise MixedError(ROW_PLACE)
        try:
            return checked(value)
        except MixedError as error:  # it may be one output of several, which nothing reads
            return Value((), mixed=f"{described(node)} {error}")


def _rows_of(node: Node, op: Operation) -> Rows | list[Rows | None] | None:
    counted = [
        name for name, given in op.arguments.items() if any(map(depends_on_rows, pytree.tree_leaves(given)))
    ]
    if any(name not in _SHAPES and (op.name, name) not in _RANGES for name in counted):
        raise MixedError(ROW_NUMBER)
    if not (counted or any(tensor.rows for tensor in op.tensors) or op.name in operations.COPIES):
        return None
    pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    rule = operations.RULES.get(op.name)
    if pointwise and op.name not in operations.MOVES:
        rule = operations.elementwise
    if reads_values(node):
        raise MixedError("gives a size that depends on the values of all rows")
    if op.name == "index_put" and _has_mask(node):
        rule = operations.masked_put
    if rule is None:
        raise MixedError(UNKNOWN)
    operations.check_operands(op, rule)
    return rule(op)


def _has_mask(node: Node) -> bool:
    indices: Any = node.args[1]
    return any(index and index.meta["val"].dtype in (torch.bool, torch.uint8) for index in indices)


def _is_unchanged(op: Operation, result: Value) -> bool:
    """Whether what is known of the tensor that was written to, and so of its views, still holds."""
    target = op.arguments.get("self")
    if not isinstance(target, Value) or "out" in op.arguments or result.mixed or target.holds_places:
        return False
    return (result.shape, result.rows) == (target.shape, target.rows)
