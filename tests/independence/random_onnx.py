"""Random ONNX graphs. An operation adds nodes after the value `a`, and returns the name of its result."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.independence.corpus import plain_onnx
from tests.independence.random_graph import LENGTH, ROWS, MisfitError, RandomGraph

END = 2**63 - 1
OPERATIONS = []


def operation(function):
    OPERATIONS.append(function)
    return function


class OnnxGraph(RandomGraph):
    operations = OPERATIONS
    suffix = ".onnx"

    def node(self, kind, *inputs, outputs=1, **attributes):
        """Numbers and arrays among the inputs become constants."""
        names = [f"v{len(self.steps)}_{index}" for index in range(outputs)]
        self.steps.append(helper.make_node(kind, list(map(self._name, inputs)), names, **attributes))
        return names[0] if outputs == 1 else names

    def _name(self, operand):
        if not isinstance(operand, int | float | list | np.ndarray | np.generic):
            return str(operand)
        array = np.asarray(operand)
        name = f"c{len(self.constants)}"
        self.constants[name] = array.astype(np.float32) if array.dtype == np.float64 else array
        return name

    def size(self, value, axis):
        """As a vector of one number, in one of the ways that exporters write it."""
        if self.chance(0.3):
            return self.node("Shape", value, start=axis, **({} if axis == -1 else {"end": axis + 1}))
        return self.node("Unsqueeze", self.node("Gather", self.node("Shape", value), axis), [0])

    def vector(self, *parts):
        return self.node("Concat", *([p] if isinstance(p, int) else p for p in parts), axis=0)

    def positions(self, value, axis):
        return self.node("Range", 0, self.node("Squeeze", self.size(value, axis), [0]), 1)

    def as_float(self, value):
        return self.node("Cast", value, to=TensorProto.FLOAT)

    def summed(self, value, axis):
        return self.node("ReduceSum", value, [axis], keepdims=0)

    def swapped_to_front(self, value, axis):
        order = list(range(value.rank))
        order[0], order[axis] = axis, 0
        return self.node("Transpose", value, perm=order)

    def split_into_rows(self, value):
        return self.node("Reshape", value, self.vector(self.size(self.x, 0), -1))

    def cut_to_rows(self, value, axis):
        return self.node("Slice", value, [0], self.size(self.x, 0), [axis])

    def given_to_each_row(self, value):
        return self.node("Add", self.z, self.node("ReduceSum", value, keepdims=0))

    def _model(self, output):
        used = {name for node in self.steps for name in node.input}
        constants = [numpy_helper.from_array(a, name) for name, a in self.constants.items() if name in used]
        inputs = [_described(self.x), _described(self.z)]
        graph = helper.make_graph(self.steps, "random", inputs, [output], constants)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])

    def run(self, name, trials):
        model = self._model(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
        try:
            framework = plain_onnx(model.SerializeToString())
            return [framework(arrays)[0] for arrays in trials]
        except Exception as error:  # onnxruntime's errors have no narrower base
            raise MisfitError from error

    def save(self, path):
        onnx.save(self._model(_described(self.output)), path)

    def __str__(self):
        return onnx.printer.to_text(self._model(_described(self.output)))


def _described(value):
    names = {ROWS: "rows", LENGTH: "length"}
    shape = [size if isinstance(size, int) else names.get(size) for size in value.shape]
    return helper.make_tensor_value_info(value.name, TensorProto.FLOAT, shape)


# An element at a time, with broadcasting.


@operation
def unary(g, a):
    return g.node(g.pick("Tanh", "Relu", "Sigmoid", "Abs", "Neg", "Erf", "Softplus", "Gelu", "Identity"), a)


@operation
def binary(g, a):
    return g.node(g.pick("Add", "Sub", "Mul", "Max", "Min", "Sum", "Mean"), a, g.other())


@operation
def outer(g, a):
    return g.node(g.pick("Sub", "Mul"), g.node("Unsqueeze", a, [g.gap(a)]), g.other())


@operation
def with_constant(g, a):
    shape = [size if isinstance(size, int) and g.chance(0.7) else 1 for size in a.shape]
    shape = g.pick(shape, shape[1:], [2, *shape])
    return g.node(g.pick("Add", "Mul", "PRelu"), a, g.weights(*shape))


@operation
def where(g, a):
    return g.node("Where", g.node("Greater", g.other(), 0.1), a, g.pick(g.other(), -1.0))


@operation
def clip(g, a):
    return g.node("Clip", a, -1.0, g.pick(1.0, 2.0, g.node("ReduceMax", g.z, keepdims=0)))


@operation
def quantise(g, a):
    if g.chance(0.3):
        return g.node("DequantizeLinear", *g.node("DynamicQuantizeLinear", a, outputs=3))
    return g.node("DequantizeLinear", g.node("QuantizeLinear", a, 0.1, np.int8(0)), 0.1, np.int8(0))


@operation
def branch(g, a):
    """The branches read values of the graph around them, which are not among the node's inputs."""

    def body(node):
        result = helper.make_tensor_value_info(node.output[0], TensorProto.FLOAT, None)
        return helper.make_graph([node], "branch", [], [result])

    g.need(a.rank)
    name = f"b{len(g.steps)}"
    then = body(helper.make_node("Softmax", [a.name], [f"{name}_then"], axis=g.axis(a)))
    otherwise = body(helper.make_node("Neg", [a.name], [f"{name}_else"]))
    by_size = g.node("Greater", g.size(a, g.axis(a)), [g.pick(1, 2, 4)])
    by_value = g.node("Greater", g.node("ReduceMax", g.z, keepdims=0), 1.0)
    return g.node("If", g.pick(by_size, by_size, by_value), then_branch=then, else_branch=otherwise)


# Along an axis.


@operation
def reduce(g, a):
    kind = g.pick("Sum", "Mean", "Max", "Min", "L1", "L2", "LogSumExp", "SumSquare")
    axes = sorted({g.axis(a) % a.rank - g.pick(0, a.rank)})
    return g.node(f"Reduce{kind}", a, axes, keepdims=g.pick(0, 1))


@operation
def centre(g, a):
    axes = sorted({g.axis(a) % a.rank for _ in range(2)})
    return g.node("Sub", a, g.node("ReduceMean", a, axes))


@operation
def reduce_without_axes(g, a):
    return g.node("Add", a, g.node("ReduceSum", a, noop_with_empty_axes=g.pick(0, 1)))


@operation
def position_of_extreme(g, a):
    axis = {"axis": g.axis(a)} if g.chance(0.8) else {}
    return g.as_float(g.node(g.pick("ArgMax", "ArgMin"), a, keepdims=g.pick(0, 1), **axis))


@operation
def scan(g, a):
    return g.node("CumSum", a, g.axis(a), reverse=g.pick(0, 1), exclusive=g.pick(0, 1))


@operation
def softmax(g, a):
    axis = {"axis": g.axis(a)} if g.chance(0.7) else {}
    return g.node(g.pick("Softmax", "LogSoftmax", "Hardmax", "LpNormalization"), a, **axis)


@operation
def sort(g, a):
    axis = g.axis(a)
    count = g.pick([1], g.size(a, axis), g.size(a, axis))
    values, indices = g.node("TopK", a, count, axis=axis, largest=g.pick(0, 1), outputs=2)
    return values if g.chance(0.7) else g.as_float(indices)


@operation
def part(g, a):
    bounds = [(0, END, 1), (1, END, 1), (0, -1, 1), (0, 1, 1), (0, 4, 1), (-2, END, 1), (0, END, 2)]
    start, end, step = g.pick(*bounds, (0, 8, 1), (0, 20, 1), (-1, -END, -1))
    return g.node("Slice", a, [start], [end], [g.axis(a)], [step])


@operation
def part_up_to_a_size(g, a):
    other = g.other()
    return g.node("Slice", a, [0], g.size(other, g.axis(other)), [g.axis(a)])


@operation
def pad(g, a):
    widths = g.pick([1, 0], [0, 1], [1, 1], [1, -1], [-1, 1], [0, 0])
    axis = g.axis(a)
    mode = g.pick("constant", "edge") if min(widths) >= 0 else "constant"
    if g.chance(0.5):
        return g.node("Pad", a, widths, "", [axis], mode=mode)
    pads = np.zeros((2, a.rank), np.int64)
    pads[:, axis] = widths
    return g.node("Pad", a, pads.flatten(), mode=mode)


@operation
def roll(g, a):
    axis = g.axis(a)
    last = g.node("Slice", a, [-1], [END], [axis])
    return g.node("Concat", last, g.node("Slice", a, [0], [-1], [axis]), axis=axis)


@operation
def concat(g, a):
    return g.node("Concat", a, g.pick(g.like(a), g.other()), axis=g.axis(a))


@operation
def stack(g, a):
    gap = g.gap(a)
    return g.node("Concat", g.node("Unsqueeze", a, [gap]), g.node("Unsqueeze", g.like(a), [gap]), axis=gap)


@operation
def split(g, a):
    return g.pick(*g.node("Split", a, axis=g.axis(a), num_outputs=2, outputs=2))


@operation
def triangle(g, a):
    return g.node("Trilu", a, upper=g.pick(0, 1))


# New shapes.


@operation
def transpose(g, a):
    g.need(a.rank > 1)
    return g.node("Transpose", a, **({"perm": g.order(a)} if g.chance(0.8) else {}))


@operation
def unsqueeze(g, a):
    return g.node("Unsqueeze", a, [g.gap(a)])


@operation
def squeeze(g, a):
    g.need(1 in a.shape)
    return g.node("Squeeze", a, *g.pick([], [[a.shape.index(1)]], [[a.shape.index(1) - a.rank]]))


@operation
def flatten(g, a):
    return g.node("Flatten", a, axis=g.random.randint(-a.rank, a.rank))


@operation
def reshape(g, a):
    size = g.pick(1, 2, 3, 4)
    return g.node("Reshape", a, g.pick([-1], [-1, size], [size, -1], [0, -1], [0, size, -1], [-1, 0]))


@operation
def reshape_by_sizes(g, a):
    g.need(a.rank > 1)
    sizes = [g.size(a, axis) for axis in g.pick(g.order(a), range(a.rank))]
    if g.chance(0.6):
        at = g.random.randrange(a.rank - 1)
        sizes[at : at + 2] = [g.node("Mul", *sizes[at : at + 2])]
    if g.chance(0.5):
        sizes[g.random.randrange(len(sizes))] = -1
    return g.node("Reshape", a, g.vector(*sizes))


@operation
def reshape_around_the_rows(g, a):
    return g.node("Reshape", a, g.vector(*g.random.sample([g.size(g.z, 0), -1, g.pick(1, 2, 3)], 3)))


@operation
def reshape_like(g, a):
    return g.node("Reshape", a, g.node("Shape", g.other()))


@operation
def tile(g, a):
    axis = g.axis(a) % a.rank
    times = g.pick(2, 2, 3, g.size(g.x, 0))
    return g.node("Tile", a, g.vector(*(times if i == axis else 1 for i in range(a.rank))))


@operation
def expand(g, a):
    if g.chance(0.5):
        return g.node("Expand", a, g.node("Shape", g.other()))
    return g.node("Expand", a, g.vector(g.pick(2, g.size(g.x, 0)), *[1] * g.pick(a.rank, max(a.rank - 1, 0))))


@operation
def depth_and_space(g, a):
    g.need(a.rank == 4)
    kind, times = g.pick(("DepthToSpace", [1, 4, 1, 1]), ("SpaceToDepth", [1, 1, 2, 2]))
    return g.node(kind, g.node("Tile", a, times), blocksize=2)


# Indexing.


@operation
def gather_fixed(g, a):
    return g.node("Gather", a, g.pick(0, -1, [0], [1, 0], [[0, 0], [0, -1]]), axis=g.axis(a))


@operation
def gather_by_position(g, a):
    axis = g.axis(a)
    positions = g.positions(a, axis)
    moved = g.node(g.pick("Sub", "Mul", "Div", "Min"), positions, g.pick(1, 1, 2))
    return g.node("Gather", a, g.pick(positions, moved), axis=axis)


def _zeros_and_ones(g, value):
    return g.node("Cast", g.node("Greater", value, 0.1), to=TensorProto.INT64)


@operation
def gather_by_value(g, a):
    return g.node("Gather", a, _zeros_and_ones(g, g.other()), axis=g.axis(a))


@operation
def embed(g, a):
    return g.node("Gather", g.weights(2, 3), _zeros_and_ones(g, a), axis=g.pick(0, 1))


@operation
def one_hot(g, a):
    return g.node("OneHot", _zeros_and_ones(g, a), 2, [0.0, 1.0], axis=g.gap(a))


@operation
def gather_elements(g, a):
    return g.node("GatherElements", a, _zeros_and_ones(g, g.pick(g.like(a), g.other())), axis=g.axis(a))


@operation
def gather_flat(g, a):
    """One element of each row by its offset in the flattened tensor, as the older exporter indexes."""
    g.need(a.rank == 2)
    stride = g.pick(g.size(a, 1), g.size(a, 1), 1)
    offsets = g.node("Add", g.node("Mul", g.positions(a, 0), stride), g.pick(0, 1, -1))
    return g.node("Gather", g.node("Reshape", a, [-1]), offsets)


@operation
def gather_nd(g, a):
    g.need(a.rank > 1)
    chosen = g.node("ArgMax", g.node("Flatten", g.like(a)), axis=1)
    chosen = g.node("Min", chosen, 1)
    if g.chance(0.5):
        return g.node("GatherND", a, chosen, batch_dims=g.pick(0, 1, 1))
    pair = [g.node("Unsqueeze", g.positions(a, 0), [1]), chosen]
    return g.node("GatherND", a, g.node("Concat", *g.pick(pair, pair, pair[::-1]), axis=1))


@operation
def scatter_elements(g, a):
    indices = _zeros_and_ones(g, g.like(a))
    return g.node("ScatterElements", a, indices, g.like(a), axis=g.axis(a), reduction=g.pick("add", "max"))


@operation
def scatter_nd(g, a):
    g.need(a.rank)
    if g.chance(0.4):
        return g.node("ScatterND", a, [[0]], g.node("Gather", g.like(a), [-1]))
    positions = g.node("Sub", g.positions(a, 0), g.pick(0, 0, 1))
    return g.node("ScatterND", a, g.node("Unsqueeze", positions, [1]), g.like(a))


# Products and layers.


@operation
def linear(g, a):
    if g.chance(0.7):
        return g.node("MatMul", a, g.weights(g.fixed(a, -1), *g.pick([], [2], [3])))
    return g.node("MatMul", g.weights(*g.pick([], [3], [2, 3]), g.fixed(a, -2)), a)


@operation
def matmul(g, a):
    other = g.other()
    g.need(other.rank)
    turned = g.node("Transpose", other, perm=g.order(other))
    return g.node("MatMul", *g.random.sample([a, turned], 2))


@operation
def gemm(g, a):
    g.need(a.rank == 2)
    turn = g.pick(0, 1)
    if g.chance(0.5):
        return g.node("Gemm", a, g.other(), transA=turn, transB=g.pick(0, 1))
    bias = g.pick(g.weights(3), g.node("Flatten", g.z))
    return g.node("Gemm", a, g.weights(g.fixed(a, 1 - turn), 3), bias, transA=turn)


@operation
def einsum(g, a):
    other = g.other()
    g.need(a.rank and other.rank)
    return g.node("Einsum", a, other, equation=g.equation(a, other))


@operation
def convolution(g, a):
    g.need(a.rank in (3, 4))
    channels = g.fixed(a, 1)
    width = g.pick(1, 3)
    weights = g.weights(channels, channels, *[width] * (a.rank - 2))
    return g.node(g.pick("Conv", "ConvTranspose"), a, weights, pads=[width // 2] * 2 * (a.rank - 2))


@operation
def convolution_with_computed_weights(g, a):
    g.need(a.rank in (3, 4))
    return g.node("Conv", a, g.like(a))


@operation
def pool(g, a):
    g.need(a.rank in (3, 4))
    if g.chance(0.3):
        return g.node(g.pick("GlobalAveragePool", "GlobalMaxPool"), a)
    axes = a.rank - 2
    return g.node(g.pick("MaxPool", "AveragePool"), a, kernel_shape=[3] * axes, pads=[1] * 2 * axes)


@operation
def pool_positions(g, a):
    """These count from the start of the whole tensor, and so depend on the row's place."""
    g.need(a.rank == 3)
    return g.as_float(g.node("MaxPool", a, kernel_shape=[1], outputs=2)[1])


@operation
def resize(g, a):
    axis = g.axis(a) % a.rank
    mode = g.pick("nearest", "linear")
    if g.chance(0.5):
        return g.node("Resize", a, "", [2.0 if i == axis else 1.0 for i in range(a.rank)], mode=mode)
    sizes = g.vector(*(4 if i == axis else g.size(a, i) for i in range(a.rank)))
    return g.node("Resize", a, "", "", sizes, mode=mode)


@operation
def layer_norm(g, a):
    axis = g.axis(a)
    return g.node(
        "LayerNormalization",
        a,
        g.node("ConstantOfShape", g.node("Shape", a, start=axis), value=_ONE),
        axis=axis,
    )


@operation
def channel_norm(g, a):
    ones = np.ones(g.fixed(a, 1), np.float32)
    if g.chance(0.4):
        return g.node("InstanceNormalization", a, ones, ones)
    if g.chance(0.3):
        return g.node("BatchNormalization", a, ones, ones, ones, ones, training_mode=1, outputs=3)[0]
    return g.node("BatchNormalization", a, ones, ones, ones, ones)


@operation
def recurrent(g, a):
    g.need(a.rank == 3)
    kind, gates = g.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4))
    steps = g.node("Transpose", a, perm=g.pick([1, 0, 2], [1, 0, 2], [0, 1, 2]))
    weights = g.weights(1, 2 * gates, g.fixed(a, 2)), g.weights(1, 2 * gates, 2)
    return g.pick(*g.node(kind, steps, *weights, hidden_size=2, outputs=2))


# Sizes and positions that become values.

_ONE = numpy_helper.from_array(np.ones(1, np.float32))


@operation
def scale_by_size(g, a):
    other = g.other()
    size = g.node("Size", other) if g.chance(0.2) else g.size(other, g.axis(other))
    return g.node("Div", a, g.node("Sqrt", g.as_float(size)))


@operation
def add_positions(g, a):
    axis = g.axis(a) % a.rank
    shape = [-1 if i == axis else 1 for i in range(a.rank)]
    return g.node("Add", a, g.node("Reshape", g.as_float(g.positions(a, axis)), shape))


@operation
def add_table_of_positions(g, a):
    g.need(a.rank)
    axis = g.axis(a) % a.rank
    table = g.weights(64, *[1] * (a.rank - axis - 1))
    return g.node("Add", a, g.node("Slice", table, [0], g.size(a, axis), [0]))


@operation
def count_ones(g, a):
    """The ones do not depend on the input's values, but a sum of them depends on its size."""
    ones = g.node("ConstantOfShape", g.node("Shape", a), value=_ONE)
    axis = g.axis(a)
    counted = g.pick(g.node("CumSum", ones, axis), g.node("ReduceSum", ones, [axis]), ones)
    return g.node("Mul", a, counted)
