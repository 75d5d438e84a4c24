"""The rule for each of torch's operations that is known to be able to keep rows apart."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from ensemble_runtime.models.analysis import rules
from ensemble_runtime.models.analysis.rules import for_each
from ensemble_runtime.models.analysis.sizes import Shape, Size, depends_on_rows, quotient
from ensemble_runtime.models.analysis.values import (
    ALONG_ROWS,
    ROW_NUMBER,
    ROW_PLACE,
    SQUEEZED,
    TRAINING,
    UNKNOWN,
    Indices,
    MixedError,
    Rows,
    Value,
)

_NO_END = 2**62  # a slice with no end is written with the largest 64-bit number


@dataclass(frozen=True)
class Operation:
    name: str  # without its overload, and without the underscore of an in-place form
    arguments: dict[str, Any]  # by the schema's names, with Values for tensors
    tensors: list[Value]  # in the order of the arguments
    shape: Shape  # of the first output
    count: Size  # of the rows

    @property
    def first(self) -> Value:
        return self.tensors[0]


# One result holds for every output. A list has one for each.
Rule: TypeAlias = Callable[[Operation], Rows | list[Rows | None] | None]


def elementwise(op: Operation) -> Rows | None:
    return rules.elementwise(op.tensors)


def _like_first(op: Operation) -> Rows | None:
    return op.first.rows


def _reshape(op: Operation) -> Rows | None:
    if "dtype" in op.arguments:
        raise MixedError(UNKNOWN)
    return rules.reshaped(op.first, op.shape)


def _expand(op: Operation) -> Rows | None:
    return rules.expanded(op.first, op.shape, op.count)


def _fill(op: Operation) -> Rows | None:
    return rules.expanded(Value(()), op.shape, op.count)


def _along_dims(op: Operation) -> Rows | None:
    """Reductions, scans, sorts and their like, which work on everything where no `dim` is given."""
    # `cat` skips an empty vector, whatever the rank of the others.
    values = [value for value in op.tensors if value.shape != (0,)] or op.tensors
    rank = max(value.rank for value in values)
    dims = op.arguments.get("dim", op.arguments.get("dims", op.arguments.get("dimension")))
    axes = [dims] if isinstance(dims, int) else dims or range(rank)
    return rules.along(values, axes, drops=len(op.shape) < rank, broadcasts=op.name == "cosine_similarity")


def _slice(op: Operation) -> Rows | None:
    axis, start, end, step = (op.arguments[name] for name in ("dim", "start", "end", "step"))
    to_the_end = end in (None, op.first.shape[axis]) or (isinstance(end, int) and end >= _NO_END)
    if not start and to_the_end and step == 1:
        return rules.along(op.tensors, [])
    if depends_on_rows(end):
        raise MixedError(ROW_NUMBER)
    return _along_dims(op)


def _select_scatter(op: Operation) -> Rows | None:
    axis = op.arguments["dim"] % op.first.rank
    others = [other for other in range(op.first.rank) if other != axis]
    target = rules.aligned(op.first, op.first.rank, [axis])
    return rules.followed([target, (op.arguments["src"], others)], broadcasts=False)


def _diagonal(op: Operation) -> Rows | None:
    return rules.along(op.tensors, [op.arguments["dim1"], op.arguments["dim2"]], drops=True)


def _stack(op: Operation) -> Rows | None:
    rows = rules.along(op.tensors, [])
    return rows and rows.on(rows.axis + (rows.axis >= op.arguments["dim"] % len(op.shape)))


def _permute(op: Operation) -> Rows | None:
    order = list(range(op.first.rank))
    axes = [argument for argument in op.arguments.values() if not isinstance(argument, Value)]
    if op.name == "permute":
        order = axes[0]
    elif op.name in ("t", "numpy_T"):
        order.reverse()
    elif op.name not in ("movedim", "moveaxis"):
        one, other = axes or (-2, -1)
        order[one], order[other] = order[other], order[one]
    elif isinstance(axes[0], int):
        order.insert(axes[1] % op.first.rank, order.pop(axes[0]))
    else:
        raise MixedError(UNKNOWN)
    return rules.permuted(op.first, order)


def _on_last(axes: int, inputs: int = 1) -> Rule:
    return lambda op: rules.layer(op.tensors, op.first.rank - axes, inputs)


def _per_sample(op: Operation) -> Rows | None:
    return rules.layer(op.tensors, 1)


def _layer_norm(op: Operation) -> Rows | None:
    return rules.layer(op.tensors, op.first.rank - len(op.arguments["normalized_shape"]))


def _batch_norm(op: Operation) -> Rows | None:
    if op.arguments.get("training"):
        raise MixedError(TRAINING)
    return _per_channel(op)


def _per_channel(op: Operation) -> Rows | None:
    channels = op.arguments.get("axis", 1)
    if channels < 0:
        channels += op.first.rank
    return rules.followed(
        [rules.aligned(op.first, op.first.rank, [channels]), *map(rules.whole, op.tensors[1:])]
    )


def _pad(op: Operation) -> Rows | None:
    amounts = op.arguments["pad" if "pad" in op.arguments else "padding"]
    return rules.along(op.tensors, [-1 - place // 2 for place, amount in enumerate(amounts) if amount])


def _product(op: Operation) -> Rows | None:
    *added, left, right = op.tensors
    summands = [rules.aligned(value, len(op.shape)) for value in added]
    return rules.followed([*rules.product_operands(left, right), *summands])


def _einsum(op: Operation) -> Rows | None:
    return rules.einsum(op.arguments.get("equation", "i,j->ij"), op.tensors)


def _distances(op: Operation) -> Rows | None:
    return rules.einsum("...ik,...jk->...ij", op.tensors)


def _attention(op: Operation) -> Rows | None:
    rank = len(op.shape)
    worked = {rank - 1, *([rank - 3] if op.arguments.get("enable_gqa") else [])}
    query, key, value, *mask = op.tensors
    by_query = worked | {rank - 2} if op.arguments["is_causal"] else worked
    return rules.followed(
        [
            *(rules.aligned(tensor, rank, by_query) for tensor in (query, *mask)),
            *(rules.aligned(tensor, rank, worked | {rank - 2}) for tensor in (key, value)),
        ]
    )


def _recurrent(op: Operation) -> list[Rows | None]:
    if "batch_first" not in op.arguments:  # a packed sequence
        raise MixedError(UNKNOWN)
    axis = 0 if op.arguments["batch_first"] else 1
    states = op.arguments["hx"] if op.name == "lstm" else [op.arguments["hx"]]
    operands: list[rules.Operand] = [(op.first, [1 if place == axis else None for place in range(3)])]
    operands += [(state, [None, 1, None]) for state in states]
    rows = rules.followed([*operands, *map(rules.whole, op.arguments["params"])], broadcasts=False)
    return [rows and rows.on(axis), *[rows] * len(states)]


def _embedding(op: Operation) -> Rows | None:
    return rules.looked_up(op.first, 0, op.arguments["indices"])


def _index_select(op: Operation) -> Rows | None:
    index = op.arguments["index"]
    if not index.rank:
        return _along_dims(op)
    return rules.looked_up(op.first, op.arguments["dim"], index)


def _gather(op: Operation) -> Rows | None:
    table, index = op.tensors
    if op.arguments["dim"] is None:
        raise MixedError(ALONG_ROWS)
    source = rules.aligned(table, table.rank, [op.arguments["dim"] % table.rank])
    return rules.followed([source, rules.aligned(index, table.rank)], broadcasts=op.name != "gather")


def _embedding_bag(op: Operation) -> Rows | None:
    """torch flattens `[batch, length]`, and gives each row's offset."""
    table, tokens, offsets, *weights = op.tensors
    rows = rules.along([tokens, *weights], [])
    if table.rows or not rows or not offsets.rows or op.arguments["include_last_offset"]:
        raise MixedError(ALONG_ROWS)
    if rows.repeats != 1 or offsets.rows.size != rows.count or offsets.indices != Indices(step=rows.stride):
        raise MixedError("takes bags that may span several rows")
    return offsets.rows


def _indexed(op: Operation) -> tuple[list[rules.Operand], int]:
    """The operands of NumPy's advanced indexing, and the rank of what is selected."""
    table = op.first
    given = {axis: index for axis, index in enumerate(op.arguments["indices"]) if index is not None}
    rank = max(index.rank for index in given.values())
    adjacent = max(given) - min(given) < len(given)
    start = min(given) if adjacent else 0
    total = table.rank - len(given) + rank
    free = iter([*range(start), *range(start + rank, total)])
    operands = [rules.aligned(index, start + rank) for index in given.values()]
    own_axes = [axis for axis, index in given.items() if rules.picks_own_row(table, axis, index)]
    if not own_axes:
        operands.append((table, [None if axis in given else next(free) for axis in range(table.rank)]))
    return operands, total


def _index(op: Operation) -> Rows | None:
    return rules.followed(_indexed(op)[0])


def _index_put(op: Operation) -> Rows | None:
    target = op.first
    written = op.arguments["values"]
    operands, rank = _indexed(op)
    if written.rank > rank or not target.rows:
        raise MixedError(ALONG_ROWS)
    rules.followed([*operands, rules.aligned(written, rank)])
    return target.rows


def masked_put(op: Operation) -> Rows | None:
    """`x[mask] = value`, where the mask stands for the first axes."""
    mask, *others = op.arguments["indices"]
    written = op.arguments["values"]
    if op.name != "index_put" or others or written.rank:
        raise MixedError("selects by a mask, across the rows")
    masked = [rules.leading(op.first, op.first.rank), rules.leading(mask, mask.rank)]
    return rules.followed(masked, broadcasts=False)


def _arange(op: Operation) -> Rows | None:
    """Of the ranges that depend on the number of rows, only one with a number for each row has rows."""
    end = op.arguments["end"]
    step = op.arguments.get("step", 1)
    if not depends_on_rows(end) and (end, step, op.arguments.get("start", 0)) != (op.count, 1, 0):
        return None
    if op.arguments.get("start", 0) != 0 or isinstance(step, float) or quotient(end, op.count) != step:
        raise MixedError(ROW_NUMBER)
    return Rows(0, op.count)


def check_operands(op: Operation, rule: Rule) -> None:
    """Refuses the two kinds of tensor that have rows, but that only a few operations may take."""
    indices = [
        *(op.arguments["indices"] if rule in (_index, _index_put) else ()),
        op.arguments.get("offsets"),
    ]
    for tensor in op.tensors:
        if tensor.holds_places and op.name not in MOVES and tensor not in indices:
            raise MixedError(ROW_PLACE)
        if tensor.squeezed and not _ignores_rank(op, rule, tensor):
            raise MixedError(SQUEEZED)


def _ignores_rank(op: Operation, rule: Rule, tensor: Value) -> bool:
    if rule is elementwise:
        return all(other is tensor or not other.rank for other in op.tensors)
    by_last_axis = op.name == "linear" or (op.name == "softmax" and op.arguments["dim"] == -1)
    return by_last_axis or rule is _like_first or op.name in ("view", "reshape")


def is_squeezed(op: Operation) -> bool:
    """`squeeze` drops each axis whose size turns out to be 1, which the exported shapes do not show."""
    if op.name != "squeeze":
        return op.name not in ("view", "reshape") and any(tensor.squeezed for tensor in op.tensors)
    rows = op.first.rows
    dims = op.arguments.get("dim", range(op.first.rank))
    axes = {axis % op.first.rank for axis in ([dims] if isinstance(dims, int) else dims) if op.first.rank}
    free = {axis for axis in axes if not isinstance(op.first.shape[axis], int)}
    if free - {rows and rows.axis}:
        raise MixedError("may drop an axis of free size")
    return bool(free)


def _for_dimensions(names: str, channels: int = 0) -> dict[str, Rule]:
    """Layers that come in forms for one, two and three dimensions."""
    return {name.format(d): _on_last(d + channels) for name in names.split() for d in (1, 2, 3)}


# These only move or copy elements, so indices stay indices.
MOVES = {
    **for_each(_like_first, "alias clone contiguous detach lift_fresh_copy to _to_copy"),
    **for_each(
        _reshape, "view _unsafe_view view_as reshape reshape_as flatten unflatten squeeze unsqueeze ravel"
    ),
    **for_each(_expand, "expand expand_as broadcast_to repeat tile"),
    **for_each(_permute, "permute transpose swapaxes swapdims t numpy_T mT movedim moveaxis"),
    "slice": _slice,
}

# These can make rows out of what is shared, such as by making one copy for each.
COPIES = {
    **for_each(_expand, "expand expand_as broadcast_to repeat tile"),
    **for_each(_fill, "empty full ones zeros new_empty new_full new_ones new_zeros rand randn randint"),
    "arange": _arange,
}

# Operations that torch tags as pointwise need no entry.
RULES: dict[str, Rule] = {
    **MOVES,
    **COPIES,
    **for_each(
        elementwise,
        """__and__ __or__ __xor__ __iand__ __ior__ __ixor__ absolute alpha_dropout bernoulli
        broadcast_tensors celu clip copy divide dropout elu exponential fake_quantize_per_tensor_affine
        fill floor_divide gelu greater greater_equal hardshrink hardsigmoid hardswish hardtanh isclose
        isfinite leaky_relu less less_equal log_sigmoid masked_fill mish multiply native_dropout negative
        normal not_equal poisson relu6 rrelu rsub selu silu softplus softshrink special_expit square
        subtract threshold true_divide uniform where zero quantize_per_tensor dequantize_per_tensor""",
    ),
    **for_each(
        _like_first, "type_as empty_like full_like ones_like zeros_like rand_like randn_like randint_like"
    ),
    **for_each(_like_first, "real imag view_as_real view_as_complex"),
    **for_each(
        _along_dims,
        """all amax amin aminmax any argmax argmin count_nonzero kthvalue linalg_norm linalg_vector_norm
        logsumexp max mean median min mode nanmean nanmedian nansum norm prod std std_mean sum var
        var_mean cummax cummin cumprod cumsum logcumsumexp diff softmax _softmax _safe_softmax log_softmax
        _log_softmax argsort sort topk flip roll cat concat concatenate chunk narrow select split
        split_with_sizes tensor_split unsafe_split unsafe_chunk unbind unfold glu cosine_similarity
        scatter scatter_add scatter_reduce repeat_interleave fft_fft fft_ifft fft_rfft fft_irfft fft_fft2
        fft_ifft2 fft_rfft2 fft_irfft2""",
    ),
    **for_each(_on_last(0), "one_hot bucketize"),
    **for_each(_on_last(1), "linear multinomial stft"),
    **for_each(_on_last(1, inputs=2), "bilinear pairwise_distance gru_cell"),
    **for_each(_on_last(1, inputs=3), "lstm_cell"),
    **for_each(_on_last(2), "col2im tril triu"),
    **for_each(_on_last(2, inputs=2), "max_unpool2d"),
    **for_each(_on_last(3), "pixel_shuffle pixel_unshuffle im2col"),
    **for_each(_on_last(3, inputs=2), "grid_sampler_2d"),
    **_for_dimensions("conv{}d conv_transpose{}d", channels=1),
    **_for_dimensions(
        """avg_pool{}d max_pool{}d max_pool{}d_with_indices adaptive_avg_pool{}d _adaptive_avg_pool{}d
        adaptive_max_pool{}d upsample_nearest{}d _upsample_nearest_exact{}d"""
    ),
    **for_each(
        _per_sample,
        """affine_grid_generator convolution _convolution group_norm native_group_norm instance_norm
        channel_shuffle feature_dropout upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa
        upsample_bicubic2d _upsample_bicubic2d_aa upsample_trilinear3d""",
    ),
    **for_each(_layer_norm, "layer_norm native_layer_norm rms_norm"),
    **for_each(_batch_norm, "batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training"),
    **for_each(_per_channel, "prelu fake_quantize_per_channel_affine"),
    **for_each(
        _pad, "pad constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d"
    ),
    **for_each(_product, "matmul mm bmm mv addmm addmv baddbmm"),
    **for_each(_einsum, "einsum outer"),
    **for_each(_distances, "cdist _cdist_forward"),
    **for_each(_recurrent, "lstm gru rnn_tanh rnn_relu"),
    **for_each(_gather, "gather take_along_dim"),
    "grid_sampler": lambda op: rules.layer(op.tensors, 1, inputs=2),
    "scaled_dot_product_attention": _attention,
    **for_each(_embedding_bag, "embedding_bag _embedding_bag _embedding_bag_forward_only"),
    "embedding": _embedding,
    "index": _index,
    "index_put": _index_put,
    "index_select": _index_select,
    "slice_scatter": _slice,
    "select_scatter": _select_scatter,
    "stack": _stack,
    "hstack": lambda op: rules.along(op.tensors, [min(1, op.first.rank - 1)]),
    "diagonal": _diagonal,
}
