"""Tiny copies of common architectures, whose rows are independent."""

import torch
import transformers
from torch import nn
from torch.nn import functional as F

from tests.independence.corpus import ROWS, floats, ids, mask, net, registrar

ORDINARY = {}
model = registrar(ORDINARY)

WORDS = 30
TABLE = floats(ROWS, 6)
IMAGE = floats(ROWS, 3, 16, 16)
ANY_IMAGE = floats(ROWS, 3, "height", "width")
SEQUENCE = floats(ROWS, "length", 8)
TOKENS = ids(WORDS, ROWS, "length")
MASK = mask(ROWS, "length")
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def _mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 16), nn.ReLU(), nn.Linear(16, outputs))


def _conv(inputs, outputs, size=3, stride=1, groups=1, activation=nn.ReLU):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


def _classifier(channels):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(channels, 3))


# Tables and recommenders.


@model(TABLE)
def mlp():
    return nn.Sequential(nn.BatchNorm1d(6), _mlp(6, 3), nn.Dropout(), nn.Softmax(-1))


@model(TABLE)
def classifier_with_label_and_top_k():
    def forward(self, x):
        logits = self.mlp((x - self.mean) / self.deviation)
        return logits.argmax(1), logits.log_softmax(1).topk(2).values

    return net(forward, mlp=_mlp(6, 5), mean=torch.rand(6), deviation=torch.rand(6) + 1)


@model(TABLE)
def autoencoder():
    def forward(self, x):
        mean, _ = self.encoder(x).chunk(2, dim=1)
        restored = self.decoder(mean)
        return restored, ((restored - x) ** 2).mean(1)

    return net(forward, encoder=_mlp(6, 4), decoder=_mlp(2, 6))


@model(TABLE, ids(WORDS, ROWS, 3))
def wide_and_deep():
    def forward(self, dense, sparse):
        embedded = [table(sparse[:, i]) for i, table in enumerate(self.tables)]
        deep = self.deep(torch.cat([dense, *embedded], 1))
        return (self.wide(sparse).sum(1) + deep).sigmoid().squeeze(1)

    tables = nn.ModuleList(nn.Embedding(WORDS, 2) for _ in range(3))
    return net(forward, tables=tables, wide=nn.Embedding(WORDS, 1), deep=_mlp(12, 1))


@model(TABLE, ids(WORDS, ROWS, 3))
def dlrm():
    def forward(self, dense, sparse):
        bottom = self.bottom(dense)
        features = torch.stack([bottom, *self.table(sparse).unbind(1)], 1)
        products = torch.bmm(features, features.transpose(1, 2))
        return self.top(torch.cat([bottom, products[:, self.left, self.right]], 1))

    left, right = torch.tril_indices(4, 4, -1).clone().unbind()
    parts = {"bottom": _mlp(6, 4), "table": nn.Embedding(WORDS, 4), "top": _mlp(10, 1)}
    return net(forward, left=left.clone(), right=right.clone(), **parts)


@model(ids(WORDS, ROWS, 5))
def embedding_bag():
    return net(lambda self, words: self.head(self.bag(words)), bag=nn.EmbeddingBag(WORDS, 8), head=_mlp(8, 3))


@model(ids(10, ROWS, 3))
def factorisation_machine():
    def forward(self, fields):
        fields = fields + self.offsets
        factors = self.factors(fields)
        pairs = factors.sum(1) ** 2 - (factors**2).sum(1)
        return self.linear(fields).sum(1) + 0.5 * pairs.sum(1, keepdim=True)

    offsets = torch.tensor([0, 10, 20])
    return net(forward, offsets=offsets, factors=nn.Embedding(30, 4), linear=nn.Embedding(30, 1))


@model(TABLE, ids(WORDS, ROWS))
def two_towers():
    def forward(self, user, item):
        return (F.normalize(self.users(user)) * F.normalize(self.items(item))).sum(-1)

    return net(forward, users=_mlp(6, 4), items=nn.Sequential(nn.Embedding(WORDS, 6), _mlp(6, 4)))


@model(TABLE)
def mixture_of_experts():
    def forward(self, x):
        logits = self.gate(x)
        best, chosen = logits.topk(2)
        weights = torch.zeros_like(logits).scatter(1, chosen, best.softmax(-1))
        answers = torch.stack([expert(x) for expert in self.experts], 1)
        return (weights.unsqueeze(-1) * answers).sum(1)

    return net(forward, gate=nn.Linear(6, 3), experts=nn.ModuleList(_mlp(6, 2) for _ in range(3)))


@model(IMAGE, quantise="static")
def static_int8():
    """Its scales were fixed by calibration. As `pt2` it is the network before quantisation."""
    return nn.Sequential(_conv(3, 4, stride=2), nn.MaxPool2d(2), nn.Flatten(), _mlp(64, 3))


# Images.


@model(IMAGE)
def resnet():
    def forward(self, image):
        x = self.stem(image)
        y = self.block(x)
        y += self.shortcut(x)
        return self.head(F.relu(y, inplace=True))

    return net(
        forward,
        stem=nn.Sequential(_conv(3, 4, 7, 2), nn.MaxPool2d(3, 2, 1)),
        block=nn.Sequential(_conv(4, 8, stride=2), _conv(8, 8, activation=nn.Identity)),
        shortcut=_conv(4, 8, 1, 2, activation=nn.Identity),
        head=_classifier(8),
    )


@model(IMAGE)
def mobilenet():
    def forward(self, image):
        x = self.stem(image)
        y = self.depthwise(x)
        batch, channels, _, _ = y.shape
        gate = F.hardsigmoid(self.excite(y.mean((2, 3)))).view(batch, channels, 1, 1)
        return self.head(x + self.project(y * gate))

    return net(
        forward,
        stem=_conv(3, 4, stride=2, activation=nn.Hardswish),
        depthwise=nn.Sequential(_conv(4, 8, 1, activation=nn.ReLU6), _conv(8, 8, groups=8)),
        excite=_mlp(8, 8),
        project=_conv(8, 4, 1, activation=nn.Identity),
        head=_classifier(4),
    )


@model(IMAGE)
def densenet():
    def forward(self, image):
        features = [self.stem(image)]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        x = F.avg_pool2d(torch.cat(features, 1), 2)
        return self.head(x.view(x.size(0), -1))

    layers = nn.ModuleList(_conv(4 + 2 * i, 2) for i in range(2))
    return net(forward, stem=_conv(3, 4, stride=2), layers=layers, head=nn.Linear(128, 3))


@model(IMAGE)
def shufflenet():
    def forward(self, image):
        kept, changed = self.stem(image).chunk(2, dim=1)
        x = torch.cat([kept, self.branch(changed)], 1)
        batch, channels, height, width = x.size()
        x = x.view(batch, 2, channels // 2, height, width).transpose(1, 2).contiguous()
        return self.head(x.view(batch, -1, height, width))

    return net(forward, stem=_conv(3, 8, stride=2), branch=_conv(4, 4, groups=4), head=_classifier(8))


@model(ANY_IMAGE)
def unet():
    def forward(self, image):
        top = self.first(image)
        bottom = self.second(F.max_pool2d(top, 2))
        up = F.interpolate(bottom, size=top.shape[2:], mode="bilinear")
        return self.head(torch.cat([top, up], 1))

    second = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU())
    return net(forward, first=_conv(3, 4), second=second, head=nn.Conv2d(8, 2, 1))


@model(ANY_IMAGE)
def super_resolution():
    def forward(self, image):
        return self.detail(image) + F.interpolate(image, scale_factor=2)

    detail = nn.Sequential(_conv(3, 4, activation=nn.PReLU), nn.Conv2d(4, 12, 1), nn.PixelShuffle(2))
    return net(forward, detail=detail)


@model(IMAGE)
def style_transfer():
    return nn.Sequential(
        nn.ReflectionPad2d(1),
        nn.Conv2d(3, 4, 3, 2),
        nn.InstanceNorm2d(4, affine=True),
        nn.LeakyReLU(),
        nn.ConvTranspose2d(4, 3, 2, 2),
        nn.Tanh(),
    )


@model(IMAGE)
def detection_head():
    def forward(self, image):
        x = self.head(self.backbone(image))
        x = x.view(x.shape[0], 2, 7, 4, 4).permute(0, 1, 3, 4, 2).sigmoid()
        centres = (x[..., :2] * 2 + self.grid) * 4
        sizes = (x[..., 2:4] * 2) ** 2 * self.anchors
        boxes = torch.cat([centres, sizes], -1).reshape(x.shape[0], -1, 4)
        return boxes, x[..., 4:].flatten(1, 3)

    return net(
        forward,
        backbone=_conv(3, 4, stride=4, activation=nn.SiLU),
        head=nn.Conv2d(4, 14, 1),
        grid=torch.cartesian_prod(torch.arange(4.0), torch.arange(4.0)).view(1, 1, 4, 4, 2),
        anchors=torch.rand(1, 2, 1, 1, 2),
    )


def _image_classifier(config):
    inner = transformers.AutoModelForImageClassification.from_config(config)
    return net(lambda self, pixel_values: self.inner(pixel_values).logits, inner=inner)


@model(IMAGE)
def convnext():
    return _image_classifier(transformers.ConvNextConfig(num_stages=2, hidden_sizes=[4, 8], depths=[1, 1]))


@model(IMAGE)
def vit():
    return _image_classifier(transformers.ViTConfig(image_size=16, patch_size=8, **SMALL))


@model(IMAGE)
def swin():
    sizes = {"image_size": 16, "patch_size": 2, "embed_dim": 8, "window_size": 4}
    return _image_classifier(transformers.SwinConfig(depths=[2], num_heads=[2], **sizes))


# Text.


def _text_model(kind, config, output="logits"):
    def forward(self, input_ids, attention_mask):
        return self.inner(input_ids=input_ids, attention_mask=attention_mask)[output]

    config.vocab_size = WORDS
    config.use_cache = False
    return net(forward, inner=kind(config))


@model(TOKENS, MASK)
def bert():
    return _text_model(transformers.BertForSequenceClassification, transformers.BertConfig(**SMALL))


@model(TOKENS, MASK)
def distilbert():
    config = transformers.DistilBertConfig(dim=16, n_layers=1, n_heads=2, hidden_dim=16)
    return _text_model(transformers.DistilBertForTokenClassification, config)


@model(TOKENS, MASK)
def roberta_with_mean_pooling():
    def forward(self, input_ids, attention_mask):
        states = self.encoder(input_ids, attention_mask)
        weights = attention_mask.unsqueeze(-1).expand(states.size()).float()
        return F.normalize((states * weights).sum(1) / weights.sum(1).clamp(min=1e-9))

    encoder = _text_model(transformers.RobertaModel, transformers.RobertaConfig(**SMALL), "last_hidden_state")
    return net(forward, encoder=encoder)


@model(TOKENS, MASK)
def gpt2():
    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    return _text_model(transformers.GPT2LMHeadModel, config)


@model(TOKENS, MASK)
def llama():
    config = transformers.LlamaConfig(num_key_value_heads=1, **SMALL)
    return _text_model(transformers.LlamaForCausalLM, config)


@model(TOKENS, MASK)
def t5_encoder():
    config = transformers.T5Config(d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    return _text_model(transformers.T5EncoderModel, config, "last_hidden_state")


@model(TOKENS)
def text_cnn():
    def forward(self, words):
        x = self.words(words).transpose(1, 2)
        return self.head(torch.cat([conv(x).relu().max(2).values for conv in self.convs], 1))

    convs = nn.ModuleList(nn.Conv1d(8, 4, size, padding=1) for size in (2, 3))
    return net(forward, words=nn.Embedding(WORDS, 8), convs=convs, head=nn.Linear(8, 3))


# Sequences.


@model(ids(WORDS, ROWS, 7), mask(ROWS, 7))
def transformer_encoder():
    def forward(self, words, keep):
        return self.encoder(self.words(words), src_key_padding_mask=keep == 0)[:, 0]

    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
    return net(forward, words=nn.Embedding(WORDS, 8), encoder=encoder)


@model(floats(ROWS, 5, 8))
def multihead_attention():
    def forward(self, x):
        x = self.norm(x)
        return self.attention(x, x, x)

    return net(forward, norm=nn.LayerNorm(8), attention=nn.MultiheadAttention(8, 2, batch_first=True))


@model(SEQUENCE)
def einsum_attention():
    def forward(self, x):
        batch, length, _ = x.shape
        query, key, value = self.project(self.norm(x)).reshape(batch, length, 3, 2, 4).unbind(2)
        weights = (torch.einsum("bihd,bjhd->bhij", query, key) / 2).softmax(-1)
        return torch.einsum("bhij,bjhd->bihd", weights, value).flatten(2)

    return net(forward, norm=nn.LayerNorm(8), project=nn.Linear(8, 24))


@model(floats(ROWS, 5, 8))
def lstm():
    return net(
        lambda self, x: self.head(self.lstm(x)[0][:, -1]),
        lstm=nn.LSTM(8, 6, num_layers=2, batch_first=True),
        head=nn.Linear(6, 2),
    )


@model(ids(WORDS, ROWS, 5))
def bidirectional_gru():
    def forward(self, words):
        _, last = self.gru(self.words(words))
        return self.head(torch.cat([last[-2], last[-1]], 1))

    gru = nn.GRU(8, 6, batch_first=True, bidirectional=True)
    return net(forward, words=nn.Embedding(WORDS, 8), gru=gru, head=nn.Linear(12, 2))


@model(floats(ROWS, 4, "length"))
def temporal_convolution():
    def forward(self, x):
        for conv in self.convs:
            x = x + conv(x)[:, :, : -conv.padding[0]].relu()
        return self.head(x[:, :, -1])

    convs = nn.ModuleList(nn.Conv1d(4, 4, 3, padding=2 * step, dilation=step) for step in (1, 2))
    return net(forward, convs=convs, head=nn.Linear(4, 1))
