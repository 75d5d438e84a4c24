"""Tiny models in which a row's answer depends on the other rows, on its position, or on their number."""

import numpy as np
import torch
from torch import nn
from torch.export._patches import (
    register_gru_while_loop_decomposition,
    register_lstm_while_loop_decomposition,
)
from torch.nn import functional as F

from tests.independence.corpus import ROWS, floats, ids, net, registrar, row_numbers

MIXING = {}
model = registrar(MIXING)

SERIES = floats(ROWS)
TABLE = floats(ROWS, 4)


def _steps(x):
    return torch.arange(x.shape[0])


def _is_future(x):
    return _steps(x)[None, :] > _steps(x)[:, None]


# Time series, whose first axis is time.


@model(SERIES)
def lag():
    return net(lambda self, x: F.pad(x, (7, 0))[: x.shape[0]])


@model(TABLE)
def difference():
    return net(lambda self, x: x - torch.cat([x[:1], x[:-1]]))


@model(SERIES)
def moving_average():
    def forward(self, x):
        return F.avg_pool1d(F.pad(x[None, None], (5, 5), mode="reflect"), 11, 1)[0, 0]

    return net(forward)


@model(TABLE)
def convolution_over_time():
    return net(lambda self, x: self.conv(x.T[None])[0].T, conv=nn.Conv1d(4, 3, 3, padding=1))


@model(TABLE)
def since_the_first_step():
    return net(lambda self, x: x - x[0])


# Outside these contexts, export fixes the number of steps of a recurrent layer.
@model(floats(ROWS, 1, 4), while_exporting=register_gru_while_loop_decomposition)
def time_first_gru():
    return net(lambda self, x: self.head(self.gru(x)[0]), gru=nn.GRU(4, 8), head=nn.Linear(8, 2))


@model(floats(ROWS, 2, 4), while_exporting=register_lstm_while_loop_decomposition)
def time_first_lstm():
    return net(lambda self, x: self.lstm(x)[0], lstm=nn.LSTM(4, 6))


@model(floats(ROWS, 1, 8), exporter="dynamo")  # the older exporter fixes the length
def time_first_transformer():
    return net(lambda self, x: self.layer(x), layer=nn.TransformerEncoderLayer(8, 2, 16))


# Causal: the first row is always right.


@model(TABLE)
def running_total():
    return net(lambda self, x: x.cumsum(0))


@model(SERIES)
def running_maximum():
    def forward(self, x):
        if torch.onnx.is_in_onnx_export():  # ONNX has no cummax
            return torch.where(_is_future(x), -torch.inf, x[None, :]).amax(1)
        return x.cummax(0).values

    return net(forward)


@model(TABLE)
def causal_attention_over_rows():
    def forward(self, x):
        query = self.query(x.tanh())[None, None]
        values = x[None, None]
        return F.scaled_dot_product_attention(query, values.tanh(), values, is_causal=True)[0, 0]

    return net(forward, query=nn.Linear(4, 4))


@model(TABLE)
def exponential_smoothing():
    def forward(self, x):
        age = (_steps(x)[:, None] - _steps(x)[None, :]).float()
        return (-age.abs()).exp().tril() @ x

    return net(forward)


# Random.


@model(TABLE, steady=lambda y: y, noise=0.02)
def noisy_running_total():
    return net(lambda self, x: x.cumsum(0) + 0.01 * torch.rand_like(x))


@model(
    floats(ROWS, 1, 4), while_exporting=register_gru_while_loop_decomposition, steady=lambda y: y, noise=0.02
)
def noisy_gru():
    def forward(self, x):
        mean = 10 * self.gru(x)[0]
        return mean + 0.001 * torch.randn_like(mean)

    return net(forward, gru=nn.GRU(4, 3))


@model(TABLE, steady=lambda y: y - y[:1], noise=0.02)
def one_draw_for_all_rows():
    return net(lambda self, x: x.tanh() + 100 * torch.rand(1, 4))


@model(TABLE, steady=lambda y: np.sort(y, axis=0))
def shuffle():
    return net(lambda self, x: x[torch.rand_like(x[:, 0]).argsort()])


# Quantised with one scale for the whole tensor.


def _rounded(x):
    """What onnxruntime's quantiser adds to an ONNX file, written out for torch."""
    if torch.onnx.is_in_onnx_export():
        return x
    scale = x.abs().max().clamp(min=1e-8) / 127
    return (x / scale).round() * scale


@model(TABLE, quantise="dynamic")
def dynamic_int8_mlp():
    def forward(self, x):
        return self.head(_rounded(self.hidden(_rounded(x)).relu()))

    return net(forward, hidden=nn.Linear(4, 16), head=nn.Linear(16, 3))


@model(TABLE, quantise="dynamic")
def dynamic_int8_label():
    return net(lambda self, x: self.head(_rounded(x)).argmax(-1), head=nn.Linear(4, 5, bias=False))


@model(floats(ROWS, 1, 4, 4), quantise="dynamic")
def dynamic_int8_convolution():
    return net(lambda self, x: self.conv(_rounded(x)).flatten(1), conv=nn.Conv2d(1, 2, 3))


# Normalised over the batch.


@model(TABLE, exporter="dynamo")  # the older exporter refuses it
def batch_norm_without_running_statistics():
    return net(lambda self, x: self.norm(x), norm=nn.BatchNorm1d(4, track_running_stats=False))


@model(TABLE)
def standardised_columns():
    return net(lambda self, x: (x - x.mean(0)) / (x.std(0) + 1e-3))


@model(TABLE)
def min_max_scaled():
    return net(lambda self, x: (x - x.min()) / (x.max() - x.min()))


@model(TABLE)
def softmax_over_rows():
    return net(lambda self, x: self.score(x.tanh()).squeeze(-1).softmax(-1), score=nn.Linear(4, 1))


@model(TABLE)
def unit_columns():
    return net(lambda self, x: F.normalize(x, dim=0))


@model(TABLE)
def instance_norm_over_time():
    return net(lambda self, x: self.norm(x.T[None])[0].T, norm=nn.InstanceNorm1d(4))


@model(floats(ROWS, 2, 3, 3))
def minibatch_deviation():
    def forward(self, x):
        spread = x.std(0).mean().expand(x.shape[0], 1, 3, 3)
        return self.conv(torch.cat([x, spread], 1))

    return net(forward, conv=nn.Conv2d(3, 2, 3))


# Reordered.


@model(TABLE)
def sorted_rows():
    return net(lambda self, x: x.sort(0).values)


@model(TABLE)
def flipped_rows():
    return net(lambda self, x: x.flip(0))


@model(TABLE)
def rolled_rows():
    return net(lambda self, x: x.roll(1, 0))


@model(SERIES)
def top_three_rows():
    return net(lambda self, x: x * (x >= x.topk(3).values[-1]))


# Rows against rows.


@model(TABLE, TABLE)
def nearest_candidate():
    return net(lambda self, x, z: (x @ z.T).argmax(1))


@model(TABLE)
def distance_to_the_others():
    return net(lambda self, x: (x[:, None] - x[None]).abs().sum((1, 2)))


@model(TABLE)
def gram_matrix():
    return net(lambda self, x: x @ torch.einsum("bi,bj->ij", x.tanh(), x.tanh()))


@model(TABLE, row_numbers(ROWS, 2))
def messages_from_neighbours():
    return net(lambda self, x, neighbours: self.update(x + x[neighbours].sum(1)), update=nn.Linear(4, 4))


@model(TABLE, row_numbers(ROWS))
def messages_to_parents():
    return net(lambda self, x, parent: x.scatter_add(0, parent[:, None].expand(-1, 4), x))


@model(TABLE, ids(3, ROWS))
def group_totals():
    def forward(self, x, group):
        members = F.one_hot(group, 3).float()
        return members @ (members.T @ x)

    return net(forward)


# The row's position, and the number of rows.


@model(TABLE)
def positional_encoding():
    return net(lambda self, x: x + (_steps(x)[:, None] * self.rates).sin(), rates=torch.rand(4))


@model(ids(20, ROWS))
def learned_positions():
    def forward(self, tokens):
        return self.words(tokens) + self.places.weight[: tokens.shape[0]]

    return net(forward, words=nn.Embedding(20, 4), places=nn.Embedding(256, 4))


@model(TABLE)
def divided_by_the_row_count():
    return net(lambda self, x: x / x.shape[0])


@model(TABLE)
def divided_by_the_element_count():
    return net(lambda self, x: x.sum(1) / torch.ones_like(x).sum())


# Reshapes that regroup rows, and give the shape back.


@model(TABLE)
def reshape_in_place_of_transpose():
    return net(lambda self, x: x.T.flatten().reshape(x.shape))


@model(floats(ROWS, 2, 3))
def heads_merged_in_the_wrong_order():
    return net(
        lambda self, x: self.head(x.transpose(0, 1).reshape(-1, 3)).reshape(-1, 2, 3), head=nn.Linear(3, 3)
    )


@model(TABLE)
def repeat_in_place_of_interleave():
    return net(lambda self, x: x.repeat(2, 1).reshape(-1, 2, 4).mean(1))


@model(TABLE)
def flat_roll():
    return net(lambda self, x: x.flatten().roll(1, 0).reshape(x.shape))


# Writes in place.


@model(TABLE)
def first_row_cleared():
    def forward(self, x):
        y = x + 1
        y[0] = 0
        return y

    return net(forward)


@model(TABLE)
def column_centred_through_a_view():
    def forward(self, x):
        y = x * 2
        if torch.onnx.is_in_onnx_export():  # the older exporter loses writes through a view
            y[:, 1] = y[:, 1] - x[:, 1].mean()
        else:
            y[:, 1].sub_(x[:, 1].mean())
        return y

    return net(forward)


@model(TABLE)
def shifted_copy():
    def forward(self, x):
        y = torch.zeros_like(x)
        y[1:] = x[:-1]
        return y

    return net(forward)


# Right for small values or for few rows, which is all that a quick check tries.


@model(SERIES)
def peak_limiter():
    return net(lambda self, x: x / (x.abs().max() / 500).clamp(min=1))


@model(TABLE)
def alarm_for_all_rows():
    return net(lambda self, x: torch.where((x > 900).any(), torch.zeros_like(x), x))


@model(TABLE)
def budget_shared_in_order():
    return net(lambda self, x: x * (x.abs().sum(1, keepdim=True).cumsum(0) < 5000))


@model(SERIES)
def long_echo():
    return net(lambda self, x: x + 0.5 * F.pad(x, (40, 0))[: x.shape[0]])


@model(TABLE)
def capacity_of_fifty_rows():
    return net(lambda self, x: x * (_steps(x) < 50)[:, None])
