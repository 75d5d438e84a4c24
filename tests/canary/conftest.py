import pytest

from tests.canary.revisions import Cluster
from tests.serving import python_model

# The first number of a row says how the candidate treats it. Its answers are 1% larger, which tells them
# from the serving revision's and is within the tolerance.
SERVING = """
from ensemble_runtime.errors import InvalidError
def predict(x):
    if (x[:, 0] == -1).any(): raise InvalidError("neither takes it")
    if (x[:, 0] == -7).any(): raise RuntimeError("both are broken")
    if (x[:, 0] == -9).any(): raise InvalidError("the candidate raises on it")
    return x
"""
CANDIDATE = """
import asyncio, os
from ensemble_runtime.errors import InvalidError
async def predict(x):
    first = x[:, 0]
    if (first == -1).any(): raise InvalidError("neither takes it")
    if (first == -2).any(): raise InvalidError("only the candidate refuses")
    if ((first == -3) | (first == -7) | (first == -9)).any(): raise RuntimeError("broken")
    if (first == -4).any(): await asyncio.sleep(1000)
    if (first == -8).any(): os._exit(1)
    y = x * 1.01
    y[first == -5] = float("nan")
    y[first == -6] = 1000
    y[first == -10] = -float("inf")
    return y
"""
# Without `batch`. It writes a line for each call to the file that the request names.
LOGGED = """
def predict(x, file):
    with open(file.item(), "a") as calls: calls.write("{0}\\n")
    assert "{0}" == "serving" or x[0, 0] != -3
    return x * float("nan") if "{0}" == "candidate" and x[0, 0] == -5 else x
"""


def spec(code, **fields):
    """`free` takes rows of any width, so a list of records may need several calls."""
    inside = {"colocateWith": "router", "batching": {"maxBatchSize": 4}}
    free = {"inputs": {"x": "FP32 batch width"}, "outputs": {"y": "FP32 batch width"}}
    models = [python_model("m", code, **inside), python_model("free", code, **free, **inside, expose=True)]
    return {"models": models, "steps": [{"name": "m", "model": "m"}], "explain": True, **fields}


def logged(role, **fields):
    inputs, outputs = {"x": "FP32 1 2", "file": "BYTES 1"}, {"y": "FP32 1 2"}
    return {
        "models": [python_model("m", LOGGED.format(role), inputs, outputs, colocateWith="router", **fields)]
    }


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("canary")) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def pair(cluster):
    """A serving router and a candidate."""
    routers = [cluster.router(spec(SERVING), admitted=True), cluster.router(spec(CANDIDATE))]
    return [router.wait() for router in routers]
