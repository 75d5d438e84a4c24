"""One service with a small model for each thing that the protocol's and the client's tests try."""

import ml_dtypes
import numpy as np

from ensemble_runtime.tensors import DTYPES, FLOATS, strings
from tests.serving import python_model, service

LABELS = ["cat", "dog", "owl"]
ROWS_A_PASS = 4

_DOUBLE = """
def predict(x):
    if (x == 13).any():
        raise ValueError("unlucky")
    return x * 2
"""
_PAIR = "def predict(a, b, scale): return {'sum': (a + b) * scale, 'difference': a - b}"
# It tells the test that it runs, and then waits to be let go, by files in the folder that it is given.
_GATE = """
import asyncio, pathlib
async def predict(folder):
    path = pathlib.Path(folder[0].decode())
    (path / "entered").touch()
    try:
        while not (path / "open").exists():
            await asyncio.sleep(0.01)
    except asyncio.CancelledError:
        (path / "cancelled").touch()
        raise
    return folder
"""


def zoo(**spec):
    """`test` doubles in a pod of its own, which the echoes share; the rest are in the router."""
    double = python_model(
        "double",
        _DOUBLE,
        {"x": "FP32 batch 3"},
        {"y": "FP32 batch 3"},
        batching={"maxBatchSize": ROWS_A_PASS},
    )
    double["outputs"][0]["labels"] = LABELS
    inside = {"colocateWith": "router", "expose": True}
    pair = python_model(
        "pair",
        _PAIR,
        {"a": "INT32 batch", "b": "INT32 batch", "scale": "INT32"},
        {"sum": "INT32 batch", "difference": "INT32 batch"},
        **inside,
    )
    pair["inputs"][2]["default"] = 1
    gate = python_model("gate", _GATE, {"folder": "BYTES 1"}, {"y": "BYTES 1"}, **inside)
    echoes = [
        python_model(
            datatype.lower(),
            "def predict(x): return x",
            {"x": f"{datatype} batch width"},
            {"y": f"{datatype} batch width"},
            colocateWith="double",
            expose=True,
        )
        for datatype in DTYPES
    ]
    return service(
        {"models": [double, pair, gate, *echoes], "steps": [{"name": "d", "model": "double"}], **spec}
    )


def extremes(datatype):
    """Two rows that hold the datatype's hardest finite values."""
    dtype = DTYPES[datatype]
    if datatype == "BYTES":
        return strings(["", "naïve \u2028 🐈", "null", 'a"\n\0'], (2, 2))
    if datatype == "BOOL":
        return np.array([[True, False], [False, False]])
    if datatype in FLOATS:
        info = ml_dtypes.finfo(dtype)
        return np.array([[info.min, info.max], [info.smallest_subnormal, 0.1]], dtype)
    info = np.iinfo(dtype)
    return np.array([[info.min, info.max], [1, info.max - 1]], dtype)


def assert_same(got, wanted):
    assert (got.dtype, got.shape, got.tolist()) == (wanted.dtype, wanted.shape, wanted.tolist())
