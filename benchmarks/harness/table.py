"""What is compared with what, and the target for each row."""

from dataclasses import dataclass, field
from typing import Literal

from benchmarks.harness.load import Load
from benchmarks.sides import Config

_USUAL = Load()
_LONE = Load(connections=1)
_LARGE_FORMS: tuple[Literal["binary", "json"], ...] = ("binary", "json")
_IMAGES = Load(connections=16, protocol="binary")


@dataclass
class Side:
    """One running server. `composed` gives each model a process of its own; `single` runs them together."""

    server: str  # a module of `benchmarks.sides`, or `bare` for a bare loop
    workload: str
    form: str
    changes: Config = field(default_factory=dict)  # to its `TUNED` settings

    @property
    def name(self) -> str:
        return "-".join(
            [self.server, self.workload, self.form, *(f"{k}={v}" for k, v in self.changes.items())]
        )


@dataclass
class Row:
    name: str
    ours: Side
    peer: Side
    target: float | None  # the least ratio that meets it; None only reports
    # The peer gets its plain form. With one connection the ratio is of median latencies, else of rates.
    load: Load = _USUAL
    p99: bool = False  # our p99 must also be no worse


def _triton(name: str, ours: Side, target: float | None, load: Load = _USUAL, **changes: int) -> Row:
    """Against Triton on the same work, in the same placement."""
    peer = Side("triton", ours.workload, ours.form, changes)
    return Row(name, ours, peer, target, load)


def _tiles(placement: str, ours: Side) -> list[Row]:
    shipped = _triton(f"tiles-{placement}-triton", ours, 1.5, _IMAGES)
    tuned = _triton(f"tiles-{placement}-triton-malloc", ours, 1, _IMAGES, malloc=1)
    return [
        shipped,
        tuned,
        Row(f"tiles-{placement}-json-triton", ours, shipped.peer, 2, Load(connections=16)),
    ]


def _large(name: str) -> list[Row]:
    """Requests of 256 rows with default settings, against the model's own framework."""
    ours, bare = Side("ours", f"{name}-256", "single"), Side("bare", f"{name}-256", "whole")
    return [Row(f"large-{name}-{form}", ours, bare, 0.8, Load(16, form)) for form in _LARGE_FORMS]


def _compiled(name: str, plain: Side, load: Load = _USUAL) -> Row:
    compiled = Side("ours", plain.workload, plain.form, {"compile": True})
    return Row(f"compile-{name}", compiled, plain, None, load)


SPLIT, COLOCATED = Side("ours", "tabular", "composed"), Side("ours", "tabular", "single")
_TEXT, _TILES = Side("ours", "text", "composed"), Side("ours", "tiles", "composed")
_TRACED = Side("ours", "tabular", "composed", {"sampling": 0.01})
_TREES = Side("ours", "trees", "single")
_PREDICT: Config = {"route": "predict"}
_CANARY = Side("ours", "tabular", "composed", {"canary": True})
_EMBEDDER = Side("ours", "sentences", "single")
_FITTED = Side("ours", "sentences", "single", {"fit": True, "cosine": 0.97})
_RERANKER = Side("ours", "passages", "single")
_QUERIES = Load(connections=4)
_FRAGILE = Side("ours", "fragile", "composed")

# Adjacent rows with the same load on our side share its runs. A server runs from its first row to its last.
ROWS = [
    Row("tabular-split-triton", SPLIT, Side("triton", "tabular", "composed"), 3, p99=True),
    Row("tabular-split-bentoml", SPLIT, Side("bentoml", "tabular", "composed"), 15),
    # The delay that is best under load would slow a lone client.
    _triton("lone-split-triton", SPLIT, 1, _LONE, delay_ms=0),
    # Not beside the other peers, because an idle Ray takes CPU from them.
    Row("tabular-split-ray", SPLIT, Side("ray", "tabular", "composed"), 15),
    _triton("tabular-colocated-triton", COLOCATED, 2),
    Row("tabular-colocated-mosec", COLOCATED, Side("mosec", "tabular", "single"), 1.2),
    _triton("lone-colocated-triton", COLOCATED, 1, _LONE, delay_ms=0),
    Row("xgboost-mlserver", _TREES, Side("mlserver", "trees", "single"), 15),
    Row("xgboost-mlserver-observed", _TREES, Side("mlserver", "trees", "single", {"observed": 1}), 15),
    # Three tree models through `/predict`, against MLServer with one of them.
    *(
        Row(f"three-{name}", Side("ours", name, "single", _PREDICT), Side("mlserver", "trees", "single"), 8)
        for name in ("boosters", "forests")
    ),
    Row("xgboost-named-columns", Side("ours", "columns", "single"), _TREES, None),
    # `/predict`, against the same values as one tensor of the v2 protocol.
    Row("predict-record", Side("ours", "columns", "single", _PREDICT), _TREES, 0.7),
    Row(
        "predict-record-split",
        Side("ours", "columns", "composed", _PREDICT),
        Side("ours", "trees", "composed"),
        0.7,
    ),
    Row("predict-vector", Side("ours", "tabular", "composed", _PREDICT), SPLIT, 0.7),
    *_large("trees"),
    *_large("network"),
    *_large("tabular"),
    _triton("text-split-triton-padded", _TEXT, 5, bucket=0),
    _triton("text-split-triton-bucketed", _TEXT, 1.1),
    Row("text-split-torch-sorted", _TEXT, Side("bare", "text", "sorted"), 0.85),
    Row("text-split-torch-padded", _TEXT, Side("bare", "text", "padded"), 3),
    # The bare loop sorts 256 requests, and a server can sort only those that it holds.
    Row("text-256-torch-sorted", _TEXT, Side("bare", "text", "sorted"), 0.85, Load(connections=256)),
    Row("text-256-torch-padded", _TEXT, Side("bare", "text", "padded"), 3, Load(connections=256)),
    _triton("text-colocated-triton-bucketed", Side("ours", "text", "single"), 1.1),
    *_tiles("split", _TILES),
    *_tiles("colocated", Side("ours", "tiles", "single")),
    Row("embed-infinity", _EMBEDDER, Side("infinity", "sentences", "onnx"), 2.5),
    Row("embed-llama", _EMBEDDER, Side("llama", "sentences", "single"), None),
    Row("embed-lone-infinity", _EMBEDDER, Side("infinity", "sentences", "onnx"), 1.2, _LONE),
    Row("embed-lone-llama", _EMBEDDER, Side("llama", "sentences", "single"), None, _LONE),
    Row("fitted-embed-infinity", _FITTED, Side("infinity", "sentences", "int8"), 2),
    Row("fitted-embed-lone-infinity", _FITTED, Side("infinity", "sentences", "int8"), 2, _LONE),
    Row("rerank-infinity", _RERANKER, Side("infinity", "passages", "torch"), 1.5, _QUERIES),
    # Its ONNX engine is faster, but gives this model's scores wrongly.
    Row("rerank-infinity-onnx", _RERANKER, Side("infinity", "untyped_passages", "onnx"), 1.5, _QUERIES),
    # Against our own uncompiled models.
    _compiled("tabular", SPLIT),
    _compiled("lone-tabular", SPLIT, _LONE),
    _compiled("text", _TEXT),
    _compiled("lone-text", _TEXT, _LONE),
    _compiled("tiles", _TILES, _IMAGES),
    # What a feature costs, against our own plain tabular row.
    Row("features-cascade", Side("ours", "cascade", "composed"), SPLIT, 0.7),
    Row("features-tracing", _TRACED, SPLIT, 0.7),
    Row("features-traceparent", _TRACED, SPLIT, 0.7, Load(header="traceparent")),
    Row("features-unique-header", SPLIT, SPLIT, 0.7, Load(header="x-request-id")),
    Row("features-bad-one-member", _FRAGILE, SPLIT, 0.7, Load(failing_members=1)),
    Row("features-bad-all-members", _FRAGILE, SPLIT, 0.7, Load(failing_members=3)),
    Row("features-unbatched-step", Side("ours", "clipped", "composed"), SPLIT, 0.4),
    Row("features-grpc", SPLIT, Side("grpcio", "tabular", "empty"), 0.75, Load(protocol="grpc")),
    # What a canary costs, against the same processes with no split.
    Row("canary-off", _CANARY, SPLIT, 0.95),
    Row("canary-10", _CANARY, _CANARY, 0.7, Load(weight=10)),
    Row("canary-50", _CANARY, _CANARY, None, Load(weight=50)),
    Row("canary-shadow", _CANARY, _CANARY, 0.7, Load(shadow=100)),
    Row("canary-shadow-paced", _CANARY, _CANARY, None, Load(connections=8, pause_ms=20, shadow=100)),
]

ROUTER_MB, ROUTER_READY_SECONDS = 120, 1

# The plot's lines. Where there are several settings, each point takes the faster.
SWEEP = {
    "ensemble-serving, split": [SPLIT],
    "Triton, composed": [Side("triton", "tabular", "composed", c) for c in ({}, {"delay_ms": 0})],
    "ensemble-serving, colocated": [COLOCATED],
    "Triton, single": [Side("triton", "tabular", "single", c) for c in ({}, {"delay_ms": 0})],
    "mosec": [Side("mosec", "tabular", "single", c) for c in ({}, {"batch": 1})],
}
SWEEP_CONNECTIONS = (1, 4, 16, 64, 256)
