"""Random torch programs. An operation returns the source of an expression on the value `a`."""

import warnings

import torch
from torch.nn import functional as F

from tests.independence.corpus import net
from tests.independence.random_graph import MisfitError, RandomGraph

OPERATIONS = []


def operation(function):
    OPERATIONS.append(function)
    return function


class TorchGraph(RandomGraph):
    operations = OPERATIONS
    suffix = ".pt2"

    def __init__(self, seed):
        super().__init__(seed)
        self.decomposed = self.chance(0.1)

    def add(self, operation, *arguments):
        return super().add(lambda g, *rest: g.assign(operation(g, *rest)), *arguments)

    def assign(self, expression):
        name = f"v{len(self.steps)}"
        self.steps.append(f"{name} = {expression}")
        return name

    def constant(self, *shape):
        name = f"c{len(self.constants)}"
        self.constants[name] = torch.tensor(self.weights(*shape))
        return f"self.{name}"

    def at(self, value, axis, index):
        """The value with `index` on one axis."""
        return f"{value}[{':, ' * (axis % value.rank)}{index}]"

    def summed(self, value, axis):
        return f"{value}.sum({axis})"

    def swapped_to_front(self, value, axis):
        return f"{value}.transpose(0, {axis})"

    def split_into_rows(self, value):
        return f"{value}.reshape(rows, -1)"

    def cut_to_rows(self, value, axis):
        return self.at(value, axis, ":rows")

    def given_to_each_row(self, value):
        return f"z + {value}.sum()"

    def _source(self, result):
        # The copies keep writes in place away from the caller's tensors.
        start = ["rows = x.shape[0]", "torch._check(z.shape[0] == rows)", "x, z = x.clone(), z.clone()"]
        return "\n    ".join(["def forward(self, x, z):", *start, *self.steps, f"return {result}"])

    def _module(self, result):
        names = {"torch": torch, "F": F}
        exec(self._source(result), names)
        return net(names["forward"], **self.constants)

    def run(self, name, trials):
        module = self._module(name)
        try:
            with warnings.catch_warnings(action="ignore"):
                return [module(*map(torch.tensor, arrays)).numpy() for arrays in trials]
        except (RuntimeError, IndexError, ValueError, AssertionError) as error:
            raise MisfitError from error

    def save(self, path):
        example = tuple(map(torch.tensor, self._trials[0]))
        shapes = [
            {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(v.shape) if isinstance(size, tuple)}
            for v in (self.x, self.z)
        ]
        try:
            with warnings.catch_warnings(action="ignore"):
                program = torch.export.export(self._module(self.output), example, dynamic_shapes=shapes)
                # Unused operations change no answer, though they may refuse a lone row.
                program.graph.eliminate_dead_code()
                program.graph_module.recompile()
                torch.export.save(program.run_decompositions() if self.decomposed else program, path)
        except Exception as error:  # export cannot keep a size free through every operation
            raise MisfitError from error

    def __str__(self):
        constants = {name: tuple(tensor.shape) for name, tensor in self.constants.items()}
        facts = f"x: {self.x.shape}, z: {self.z.shape}, constants: {constants}, decomposed: {self.decomposed}"
        return f"# {facts}\n{self._source(self.output)}"


# An element at a time, with broadcasting.


@operation
def unary(g, a):
    return f"{g.pick('torch.tanh', 'F.relu', 'F.gelu', 'torch.abs', 'torch.sin', 'torch.clone')}({a})"


@operation
def binary(g, a):
    return f"torch.{g.pick('add', 'sub', 'mul', 'maximum', 'max', 'min')}({a}, {g.other()})"


@operation
def outer(g, a):
    return f"{a}.unsqueeze({g.gap(a)}) {g.pick('-', '*')} {g.other()}"


@operation
def with_constant(g, a):
    shape = [size if isinstance(size, int) and g.chance(0.7) else 1 for size in a.shape]
    return f"{a} {g.pick('+', '*')} {g.constant(*g.pick(shape, shape[1:], [2, *shape]))}"


@operation
def where(g, a):
    condition = f"{g.other()} > 0.1"
    return g.pick(f"torch.where({condition}, {a}, {g.other()})", f"{a}.masked_fill({condition}, -1)")


@operation
def clamp(g, a):
    return f"{a}.clamp(max={g.pick(1, g.other(), 'z.max()')})"


@operation
def branch(g, a):
    condition = g.pick("z.max() > 1", "rows > 3", f"{a}.shape[{g.axis(a)}] > 2")
    return f"torch.cond({condition}, lambda t: t.softmax({g.axis(a)}), lambda t: -t, ({a}.contiguous(),))"


@operation
def without_gradients(g, a):
    """Export puts such a region into a graph of its own."""
    region = g.pick("torch.no_grad()", "torch.autocast('cpu', enabled=False)")
    return f"{region}(lambda t: t.cumsum({g.axis(a)}))({a})"


# Along an axis.


@operation
def reduce(g, a):
    kind = g.pick("sum", "mean", "amax", "amin", "logsumexp", "norm", "nansum")
    return f"{a}.{kind}(dim={g.axis(a)}, keepdim={g.chance(0.5)})"


@operation
def centre(g, a):
    axes = g.pick(sorted({g.axis(a) % a.rank for _ in range(2)}), [g.axis(a)], [g.axis(a)], [], None)
    return f"{a} - {a}.{g.pick('mean(', 'sum(', 'var(correction=0, ')}dim={axes}, keepdim=True)"


@operation
def extreme(g, a):
    kind = g.pick("max", "min", "median", "cummax", "sort")
    return f"{a}.{kind}(dim={g.axis(a)}).{g.pick('values', 'indices.float()')}"


@operation
def position_of_extreme(g, a):
    return f"{a}.{g.pick('argmax', 'argmin', 'argsort')}(dim={g.axis(a)}).float()"


@operation
def along(g, a):
    return f"{a}.{g.pick('cumsum', 'cumprod', 'logcumsumexp', 'softmax', 'log_softmax', 'flip')}({g.axis(a)})"


@operation
def with_default_axis(g, a):
    calls = ["sort().values", "topk(1).values", "diff()", "roll(1)", "tril()", "triu(1)", "t()", "mT"]
    return f"{a}.{g.pick(*calls, 'diagonal()', 'diag_embed()', 'fliplr()', 'flipud()', 'unbind()[0]')}"


@operation
def normalise(g, a):
    axis = g.axis(a)
    return g.pick(
        f"F.normalize({a}, dim={axis})",
        f"F.cosine_similarity({a}, {g.other()}, dim={axis})",
        f"F.glu({a}, {axis})",
        f"{a}.renorm(2, {axis}, 1)",
    )


@operation
def shift(g, a):
    axis = g.axis(a)
    return g.pick(f"{a}.roll(1, {axis})", f"{a}.diff(dim={axis}, prepend={g.at(a, axis, ':1')})")


@operation
def part(g, a):
    return g.at(a, g.axis(a), g.pick("1:", ":-1", ":1", ":4", "-2:", "::2", ":rows", ":8", ":20", "0", "-1"))


@operation
def windows(g, a):
    return f"{a}.unfold({g.axis(a)}, {g.pick(1, 2)}, 1)"


@operation
def pad(g, a):
    after = a.rank - 1 - g.axis(a) % a.rank
    widths = [0, 0] * after + g.pick([1, 0], [0, 1], [1, 1], [1, -1], [-1, 1], [0, 0])
    return f"F.pad({a}, {widths}, {g.pick('constant', 'constant', 'replicate', 'circular')!r})"


@operation
def join(g, a):
    return g.pick(
        f"torch.cat([{a}, {g.pick(g.like(a), g.other())}], {g.axis(a)})",
        f"torch.stack([{a}, {g.like(a)}], {g.gap(a)})",
        f"torch.{g.pick('hstack', 'vstack')}([{a}, {g.like(a)}])",
    )


@operation
def split(g, a):
    return f"{a}.{g.pick('chunk', 'split', 'tensor_split')}(2, {g.axis(a)})[{g.pick(0, -1)}]"


# New shapes.


@operation
def transpose(g, a):
    g.need(a.rank > 1)
    first, second = g.order(a)[:2]
    return f"{a}." + g.pick(
        f"permute({g.order(a)})", f"transpose({first}, {second})", f"movedim({first}, {second})"
    )


@operation
def unsqueeze(g, a):
    return f"{a}.unsqueeze({g.gap(a)})"


@operation
def squeeze(g, a):
    return f"{a}.squeeze({g.pick('', g.axis(a), 0)})"


@operation
def flatten(g, a):
    g.need(a.rank > 1)
    first, last = sorted(g.order(a)[:2])
    return f"{a}.flatten({first}, {last})"


@operation
def unflatten(g, a):
    return f"{a}.unflatten({g.axis(a)}, ({g.pick('2, -1', '-1, 2', 'rows, -1', '-1, rows')}))"


@operation
def reshape(g, a):
    sizes = g.random.sample(["rows", "-1", g.pick("1", "2", "3")], 3)
    return f"{a}.reshape({', '.join(size for size in sizes if size == '-1' or g.chance(0.7))})"


@operation
def reshape_by_sizes(g, a):
    g.need(a.rank > 1)
    return f"{a}.reshape({', '.join(f'{a}.shape[{axis}]' for axis in g.order(a))})"


@operation
def reshape_like(g, a):
    return f"{a}.{g.pick('reshape_as', 'expand_as')}({g.other()})"


@operation
def repeat(g, a):
    axis = g.axis(a) % a.rank
    times = g.pick("2", "2", "rows")
    counts = ", ".join(times if i == axis else "1" for i in range(a.rank))
    return f"{a}." + g.pick(f"repeat({counts})", f"tile(({counts},))", f"repeat_interleave({times}, {axis})")


@operation
def expand(g, a):
    return f"{a}.expand({g.pick(2, 'rows')}, *{a}.shape[{g.pick(0, 1)}:])"


@operation
def strided(g, a):
    return f"{a}.contiguous().as_strided((rows, 1), ({g.pick(0, 1, 2)}, 1))"


# Indexing.


@operation
def index_fixed(g, a):
    return g.at(a, g.axis(a), g.pick("[0]", "[1, 0]", "torch.tensor([[0, 0], [0, -1]])"))


@operation
def index_by_position(g, a):
    axis = g.axis(a)
    positions = f"torch.arange({a}.shape[{axis}]){g.pick('', '', ' // 2', ' * 0', '.flip(0)', ' % 4')}"
    return g.pick(g.at(a, axis, positions), f"{a}.index_select({axis}, {positions})")


@operation
def index_by_value(g, a):
    return g.at(a, g.axis(a), f"({g.other()} > 0.1).long()")


@operation
def index_in_each_row(g, a):
    positions = f"torch.arange(rows){g.pick('', '', ' - 1', '[:, None]')}"
    chosen = "(z.reshape(rows, -1)[:, 0] > 0.1).long()"
    indices = g.pick([positions, chosen], [positions, chosen], [chosen, positions], [positions, ":", chosen])
    return f"{a}[{', '.join(indices)}]"


@operation
def embed(g, a):
    indices = f"({a} > 0.1).long()"
    table = g.pick(g.constant(2, 3), g.constant(2, 3), g.other())
    return g.pick(
        f"F.embedding({indices}, {table})",
        f"F.embedding_bag({indices}, {table})",
        f"F.one_hot({indices}, 2).float()",
        f"{table}.take({indices})",
    )


@operation
def gather(g, a):
    indices = f"({g.pick(g.like(a), g.other())} > 0.1).long()"
    axis = g.axis(a)
    return g.pick(f"{a}.gather({axis}, {indices})", f"{a}.take_along_dim({indices}, {axis})")


@operation
def scatter(g, a):
    axis = g.axis(a)
    return f"{a}." + g.pick(
        f"scatter_add({axis}, ({g.like(a)} > 0.1).long(), {g.like(a)})",
        f"scatter({axis}, {g.like(a)}.argmax({axis}, keepdim=True), 5.0)",
        f"index_fill({axis}, torch.tensor([0]), 5.0)",
        f"index_add({axis}, torch.arange({a}.shape[{axis}]) // 2, {g.like(a)})",
        f"masked_scatter({a} > 0.1, {g.like(a)})",
    )


# Products and layers.


@operation
def linear(g, a):
    if g.chance(0.3):
        return f"{g.constant(*g.pick([], [3], [2, 3]), g.fixed(a, -2))} @ {a}"
    width = g.fixed(a, -1)
    return g.pick(f"F.linear({a}, {g.constant(3, width)}, {g.constant(3)})", f"{a} @ {g.constant(width)}")


@operation
def matmul(g, a):
    other = g.other()
    turned = f"{other}.permute({g.order(other)})"
    return g.pick(
        f"{a} @ {turned}", f"{turned} @ {a}", f"F.linear({a}, {other})", f"torch.cdist({a}, {other})"
    )


@operation
def einsum(g, a):
    other = g.other()
    return f"torch.einsum({g.equation(a, other)!r}, {a}, {other})"


@operation
def attention(g, a):
    extra = g.pick("", "is_causal=True", f"attn_mask={a} @ {g.like(a)}.mT")
    return f"F.scaled_dot_product_attention({a}, {g.like(a)}, {g.like(a)}, {extra})"


@operation
def convolution(g, a):
    """With one axis fewer than it expects, a layer takes the first for channels."""
    axes = g.pick(1, 2)
    channels = g.fixed(a, -axes - 1)
    weights = g.constant(channels, channels, *[3] * axes) if g.chance(0.85) else g.like(a)
    return f"F.{g.pick('conv', 'conv_transpose')}{axes}d({a}, {weights}, padding=1)"


@operation
def pool(g, a):
    kind = f"{g.pick('max', 'avg')}_pool{g.pick(1, 2, 3)}d"
    return g.pick(f"F.{kind}({a}, 3, 1, 1)", f"F.adaptive_{kind}({a}, 1)")


@operation
def resize(g, a):
    g.need(a.rank in (3, 4))
    mode = g.pick("nearest", "linear" if a.rank == 3 else "bilinear")
    return f"F.interpolate({a}, {g.pick('size=3', 'scale_factor=2', 'size=rows')}, mode={mode!r})"


@operation
def shuffle_pixels(g, a):
    return f"F.{g.pick('pixel_shuffle', 'pixel_unshuffle', 'channel_shuffle')}({a}, 2)"


@operation
def layer_norm(g, a):
    return f"F.{g.pick('layer_norm', 'rms_norm')}({a}, {a}.shape[{g.axis(a)}:], eps=0.1)"


@operation
def channel_norm(g, a):
    ones = f"torch.ones({g.fixed(a, 1)})"
    return g.pick(
        f"F.batch_norm({a}, {ones}, {ones})",
        f"F.batch_norm({a}, None, None, training=True, eps=0.1)",
        f"F.instance_norm({a}, eps=0.1)",
        f"F.group_norm({a}, 1, eps=0.1)",
    )


# Sizes and positions that become values.


@operation
def scale_by_size(g, a):
    other = g.other()
    size = g.pick(f"{other}.shape[{g.axis(other)}]", f"{other}.numel()", f"({other}.numel() // rows)")
    return g.pick(f"{a} / {size}", f"{a} + torch.full_like({a}, {size})", f"{a}.add({a}, alpha={size})")


@operation
def add_positions(g, a):
    axis = g.axis(a) % a.rank
    size = f"{a}.shape[{axis}]"
    positions = g.pick(f"torch.arange({size})", f"torch.linspace(0, 1, {size})", f"{g.constant(64)}[:{size}]")
    return f"{a} + {positions}.view({[-1 if i == axis else 1 for i in range(a.rank)]})"


@operation
def count_ones(g, a):
    """The ones do not depend on the input's values, but a sum of them depends on its size."""
    ones = g.pick(f"torch.ones_like({a})", f"{a}.new_ones({a}.shape)", f"torch.ones(()).expand_as({a})")
    axis = g.axis(a)
    return f"{a} * {ones}" + g.pick(
        f".cumsum({axis})", f".sum({axis}, keepdim=True)", f".softmax({axis})", ""
    )


# Writes in place. They also change every earlier value that shares the memory.


def _after_writing(g, a):
    return f"{g.pick(a, a, g.other())} * 1"


@operation
def write_part(g, a):
    axis = g.axis(a)
    target, source = g.pick(("0", "-1"), ("1:", ":-1"), (":1", ":1"), (":", ":"), ("[0]", "[-1]"))
    written = g.pick("5.0", f"{g.at(g.like(a), axis, source)}.clone()")
    g.steps.append(f"{g.at(a, axis, target)} {g.pick('=', '+=')} {written}")
    return _after_writing(g, a)


@operation
def write_through_a_view(g, a):
    views = ["", ".detach()", ".contiguous()", ".float()", ".flatten()", ".transpose(0, -1)", "[..., :1]"]
    view = g.assign(f"{a}{g.pick(*views, '.chunk(1, -1)[0]', '[None]')}")
    axis = g.pick(0, -1, -1)
    change = g.pick(
        "relu_()", f"cumsum_({axis})", f"sub_({view}.mean({axis}, keepdim=True))", "add_(z.max())"
    )
    g.steps.append(f"{view}.{change}")
    return _after_writing(g, a)


@operation
def write_where(g, a):
    g.steps.append(f"{a}[{g.like(a)} > 0.1] = {g.pick('5.0', '5.0', 'z.max()')}")
    return _after_writing(g, a)


@operation
def write_into_zeros(g, a):
    """The view is taken before the write, and read after it."""
    zeros = g.assign(f"torch.zeros({a}.shape)")
    view = g.assign(f"{zeros}.unsqueeze({g.gap(a)})")
    g.steps.append(f"{zeros}.{g.pick('copy_', 'add_')}({a}.cumsum({g.axis(a)}))")
    return view
