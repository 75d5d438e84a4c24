"""A use of each operation that `compile` allows. A case takes two vectors, and gives a row for each pair."""

import math

import torch
from torch.nn import functional as F

TYPES = (torch.float32, torch.int64, torch.int32, torch.bool)
GENERATOR = torch.Generator().manual_seed(0)


def noise(*shape):
    return torch.randn(shape, generator=GENERATOR)


FIRST, SECOND = noise(2, 16, 5, 6)
MATRIX, KERNEL, TABLE, SCALES = noise(6, 6), noise(16, 16, 3, 3) / 12, noise(5, 3), noise(16).abs() + 0.5
LSTM, GRU = (layer(6, 4, batch_first=True).requires_grad_(False) for layer in (torch.nn.LSTM, torch.nn.GRU))
for weight in (*LSTM.parameters(), *GRU.parameters()):
    weight.copy_(noise(*weight.shape) / 2)
ONE_PLACE = torch.arange(40) == 20


def row(a, b):
    """Long enough for vector instructions, with ties, and with `b` in the middle."""
    return torch.cat([a[:, None].expand(-1, 20), b[:, None], a[:, None].expand(-1, 19)], 1)


def image(a, b):
    return a.view(-1, 1, 1, 1) * FIRST + b.view(-1, 1, 1, 1) * SECOND


def layouts(a, b):
    x = torch.stack([a, b, a, a], 1)
    written = x.clone()
    written[:, 1] = a
    written[:, 2:] = x[:, :2]
    cube = x.view(-1, 2, 2)
    return [
        *(x.split(3, 1)[1], x.split([1, 3], 1)[1], x.unbind(1)[1], x[:, -3::2], x[:, -1], x[...], written),
        *(x.t().permute(1, 0), cube.transpose(1, 2).reshape(-1, 4), x.repeat(1, 2), x[:, None].squeeze(1)),
        x[:, None, None].squeeze((1, 2)).detach(),
        row(a, b),
    ]


def pixels(a, b):
    x = torch.stack([a, b], 1)[:, None]
    return [x.permute(0, 2, 1).transpose(1, 2).clone().view(-1, 2), a / 255]


def constants(a, b):
    rows, kind = a.shape[0], {"dtype": a.dtype}
    value = {torch.int64: 2**62 + 1, torch.int32: -(2**31) + 1, torch.bool: True}.get(a.dtype, 1e-30)
    made = [
        *(torch.full([rows], value, **kind), torch.ones(rows, **kind), torch.zeros(rows, **kind)),
        *(torch.full_like(a, value), torch.ones_like(a), torch.zeros_like(a), a.clone().fill_(value)),
        *(make(a, dtype=torch.float32) for make in (torch.ones_like, torch.zeros_like)),
        torch.scalar_tensor(value, **kind).expand(rows),
        a.clone().fill_(torch.tensor(value, **kind)),
    ]
    if a.dtype != torch.bool:
        ranges = torch.arange(3, **kind), torch.arange(-2, 1, **kind), torch.arange(7, -2, -3, **kind)
        made.append(torch.cat(ranges).expand(rows, -1))
    if a.dtype in (torch.float32, torch.int64):
        made += [make(rows, dtype=dtype) for make in (a.new_ones, a.new_zeros) for dtype in TYPES]
    return made


def casts(a, b):
    copies = [a.to(dtype, copy=True) for dtype in TYPES]
    if a.dtype not in TYPES:
        return copies
    there_and_back = [copy.to(a.dtype, copy=True) for copy in copies]  # which is not the same as no cast
    return [*copies, *there_and_back, *(a.type_as(copy) for copy in copies)]


def comparisons(a, b):
    return [getattr(a, name)(other) for name in ("eq", "ge", "gt", "le", "lt", "ne") for other in (b, 1)] + [
        *(
            a > 1.5,
            a == 2**24 + 1,
            torch.where(a > b, a, b),
            torch.where(a > b, a, 3),
            torch.where(a > b, 3, b),
        ),
        a.masked_fill(b > 0, -7),
    ]


def arithmetic(a, b):
    extremes = [a.maximum(b), a.minimum(b), a.max(b), a.min(b)]
    return [a.abs(), -a, a + b, a - b, a * b, 2 - a, a * (b > 0), *extremes]


def clamps(a, b):
    return [
        a.clamp(-1, 6),
        a.clamp(min=1),
        a.clamp(max=5),
        a.clamp_min(-3),
        a.clamp_max(3),
        a.clamp(5, 1),
        a.clamp(0, 9).clamp(-3, -1),
    ]


def extremes(a, b):
    x = row(a, b)
    return [x.amax(1), x.amin(1), x.argmax(1), x.argmin(1)]


def sums(a, b):
    return [(x := torch.stack([a, b], 1)).sum(1), x.cumsum(1)]


def integer_division(a, b):
    return [a // 1000, a // 1, a % 1000, a % 7, a.sign()]


def mixed_arithmetic(a, b):
    fraction = b.float() / 3
    return [
        a + fraction,
        a - fraction,
        a * fraction,
        a + 0.5,
        a - 0.5,
        a * 0.5,
        a / 1000,
        a / b,
        fraction / a,
    ]


def lookups(a, b):
    places, x = (a % 2)[:, None], torch.stack([a, b], 1)
    rows = torch.arange(a.shape[0])[:, None]
    return [
        *(F.embedding(places, TABLE), F.embedding(places.int(), TABLE)),
        *(each.gather(1, places) for each in (x, x.float())),
        *(each.index_select(1, torch.tensor([1, 0, 1])) for each in (x, x.float())),
        *(each[rows, places - 1] for each in (x, x.float(), x > 0)),
    ]


def sizes(a, b):
    n = torch.stack([a, b], 1).shape[0]
    results = (n + 3, n - 5000, n * 7, n // 4, (3 - n) % 4, torch.sym_max(n, 9), torch.sym_min(n, 9))
    return [torch.zeros_like(a) + result for result in results]


def logic(a, b):
    x = row(a, b)
    return [
        *(a & b, a | b, ~a, a.bitwise_and(b), a.bitwise_or(b), a == 0, x.all(1), x.any(1)),
        *(a.logical_and(b), a.logical_or(b), a.logical_not()),
    ]


def triangles(a, b):
    x = row(a, b).view(-1, 5, 8)
    return [x.tril(), x.triu(1)]


def of_one_value(a, b):
    functions = "ceil cos erf exp expm1 floor isfinite isinf isnan log log10 log1p log2 round sin sqrt square"
    activations = "elu hardsigmoid hardtanh leaky_relu mish relu relu6 selu sigmoid silu softplus tanh"
    return [
        *(getattr(torch, name)(a) for name in functions.split()),
        *(getattr(F, name)(a) for name in activations.split()),
        *(F.prelu(a, SCALES[:1]), a.half().float(), a.double().float()),
    ]


def settings(a, b):
    return [
        *(F.softplus(a, beta=2, threshold=1), F.hardtanh(a, -9, -2), F.leaky_relu(a, 3), F.elu(a, 0.3)),
        *(torch.add(a, b, alpha=2), torch.sub(a, b, alpha=2), a.masked_fill(b > 0, -math.inf)),
    ]


def mixed_floats(a, b):
    return [a + (b > 0), torch.where(a > b, a, (b > 0).int())]


def other_names(a, b):
    return [
        a.subtract(b),
        a.multiply(b),
        a.divide(3),
        a.negative(),
        a.greater(b),
        F.glu(torch.stack([a, b], 1)),
    ]


def amplified(a, b):
    """A rounding that is harmless by itself may show in the next operation."""
    return [
        *(
            a.sigmoid().log().clamp(-80.0, -0.1),
            (-F.silu(a.clamp(-80, -1))).log(),
            F.softplus(a.clamp(-80, -1)).log(),
        ),
        *(a + 1e-9, a - 1e-9, (a * 1.000001 - a) * 1e6, a.log1p() * 1e30),
    ]


def probabilities(a, b):
    x = row(a, b)
    return [x.softmax(1), torch._softmax(x, 1, False)]


def maximum_and_place(a, b):
    x = row(a, b)
    return [*x.max(1), *x.min(1)]


def max_pools(a, b):
    x = row(a, b)
    planes = x.view(-1, 1, 5, 8).expand(-1, 16, -1, -1)
    return [
        F.max_pool1d(x[:, None], 3),
        F.max_pool2d(F.pad(planes, (1, 1, 1, 1)), 3),  # zeros, unlike the pool's own padding
        F.max_pool2d(planes, 3, 2, 1),
        F.max_pool2d(planes, 2, ceil_mode=True),
    ]


def pads(a, b):
    x = row(a, b).view(-1, 1, 5, 8)
    modes = [F.pad(x, (1, 2, 0, 1), mode) for mode in ("constant", "reflect", "replicate")]
    moves = [x.flip(3), x.roll((-2, 3), (2, 3)), F.pixel_shuffle(x.view(-1, 4, 5, 2), 2)]
    return [*modes, *moves, torch.constant_pad_nd(x, (1, -2), -math.inf), F.interpolate(x, scale_factor=2)]


def products(a, b):
    x = image(a, b)[:, 0]
    matrices, first = MATRIX.expand(x.shape[0], -1, -1), x[:, 0]
    return [
        *(
            F.linear(x, MATRIX, MATRIX[0]),
            x @ MATRIX,
            first.mm(MATRIX),
            torch.addmm(MATRIX[0], first, MATRIX),
        ),
        *(x.bmm(matrices), torch.baddbmm(x, x, matrices, alpha=0.5), torch.einsum("bij,jk->bki", x, MATRIX)),
    ]


def convolutions(a, b):
    x = image(a, b)
    normalised = F.batch_norm(F.conv2d(x, KERNEL, padding=1), -SCALES, SCALES, SCALES, SCALES)
    return [
        *(F.conv1d(x[:, :, 0], KERNEL[:, :, 0], padding=padding) for padding in (1, "same")),
        *(F.conv2d(x, KERNEL, SCALES, stride=2), F.conv2d(x, KERNEL[:, :1], padding="same", groups=16)),
        *(
            F.conv3d(x[:, None], KERNEL[:1, None, :3], SCALES[:1]),
            F.conv_transpose2d(x, KERNEL, stride=2),
            normalised,
        ),
        torch.convolution(x, KERNEL, None, [1, 1], [2, 2], [2, 2], False, [0, 0], 1),
    ]


def averages(a, b):
    x = image(a, b)
    return [
        *(x.mean((2, 3)), x.sum(1), F.adaptive_avg_pool1d(x[:, 0], 1), F.adaptive_avg_pool2d(x, 1)),
        *(F.avg_pool1d(x[:, 0], 2), F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)),
        F.avg_pool2d(F.pad(x, (1, 1, 1, 1)), 3),
        F.interpolate(x, scale_factor=2, mode="bilinear"),
        *(F.interpolate(x, size, mode="bicubic") for size in ((1, 1), (3, 2), (7, 13))),
        *(torch.linalg.vector_norm(x, order, dim=1) for order in (1, 2)),
    ]


def log_probabilities(a, b):
    x = image(a, b)[:, 0, 0]
    return [x.log_softmax(1), torch._log_softmax(x, 1, False)]


def normalisations(a, b):
    x, scales = image(a, b), SCALES[:6]
    return [
        *(F.layer_norm(x, [6], scales, scales), torch.native_layer_norm(x, [6], scales, scales, 1e-5)[0]),
        *(F.group_norm(x, 4), F.rms_norm(x, [6], scales, 1e-6), F.normalize(x)),
        *(F.instance_norm(x), x.std(1), x.var(1, unbiased=False)),
        F.layer_norm(x.tanh() + SECOND + 100, [5, 6]),
    ]


def attention(a, b):
    queries, values = FIRST[:2].expand(a.shape[0], -1, -1, -1), image(a, b)[:, :2]
    mask = row(a, b)[:, None, None, 18:23] > 0  # in some rows, all is masked
    bias = torch.zeros_like(mask, dtype=torch.float32).masked_fill(~mask, -math.inf)
    ways = ({}, {"is_causal": True}, {"attn_mask": mask}, {"attn_mask": bias, "scale": 0.3})
    return [F.scaled_dot_product_attention(queries, queries, values, **way) for way in ways]


def recurrent(a, b):
    x = image(a.clamp(-9, 9), b.clamp(-9, 9))[:, 0] + 0 * a.view(-1, 1, 1)
    return [LSTM(x)[0], GRU(x)[0]]


def gelus(a, b):
    """Their tails cancel in torch too, so each stands beside a value of the usual size."""
    x = torch.stack([a, torch.ones_like(a)], 1)
    return [F.gelu(x), F.gelu(x, approximate="tanh")]


NUMBERS = [layouts, constants, casts, comparisons, arithmetic, clamps, extremes, sums]

# Each value is compared by its own size.
EXACT = {
    "float32": [
        *(*NUMBERS, triangles, of_one_value, settings, mixed_floats, other_names, amplified),
        *(probabilities, maximum_and_place, max_pools, pads),
        lambda a, b: [a / 3, a / b, a / F.relu(b), a / b.maximum(a)],
        lambda a, b: [a**2, a**3, a**0.5, a**-1, a**1.7],
        lambda a, b: [a.reciprocal(), a.rsqrt()],
        lambda a, b: [F.hardswish(a)],
        lambda a, b: [a.to(torch.uint8)],
    ],
    "int64": [*NUMBERS, integer_division, mixed_arithmetic, lookups, sizes],
    "int32": [*NUMBERS, integer_division],
    "bool": [layouts, constants, casts, sums, logic, triangles],
    "uint8": [pixels, casts],
}
# These add up floats in another order, so a value is compared by the size of the largest in its row.
SUMMED = [products, convolutions, averages, log_probabilities, normalisations, attention, recurrent, gelus]
