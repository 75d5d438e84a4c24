"""The warm-up leaves no trace, learns free sizes, and fails a model that no request could get past."""

import numpy as np
import pytest
import torch

from ensemble_runtime.batching.batcher import Batcher
from ensemble_runtime.batching.policy import Policy
from ensemble_runtime.errors import LoadError
from ensemble_runtime.graph.plan import plan_graph
from ensemble_runtime.spec.service import Spec
from ensemble_runtime.spec.wiring import steps_of
from tests.models.loading import floats, load, run, tensor
from tests.models.networks import BATCH, export, mlp
from tests.models.test_graph_analysis import to_torchscript
from tests.serving import python_model

ZEROS = np.zeros((1, 2), np.float32)
SIGNATURE = {"inputs": [tensor("x", "batch", 2)], "outputs": [tensor("y", "batch", 2)]}

# Given zeros, each answers with zeros until something has changed its state.
STATEFUL = {
    "a global": "calls = -1\ndef predict(x):\n    global calls\n    calls += 1\n    return x + calls",
    "a list": "seen = []\ndef predict(x):\n    seen.append(1)\n    return x + len(seen) - 1",
    "a counter": "import itertools\nn = itertools.count()\ndef predict(x): return x + next(n)",
    "a default": "def predict(x, seen={}):\n    return x + seen.setdefault('first', float(x.max()))",
    "a running maximum": """
import numpy as np
class predict:
    def __init__(self): self.peak = np.zeros(2, 'f4')
    def __call__(self, x):
        np.maximum(self.peak, x.max(0), out=self.peak)
        return x + self.peak""",
    "a library's object": """
from sklearn.preprocessing import StandardScaler
scaler = StandardScaler()
def predict(x): return x + scaler.partial_fit(x).mean_""",
    "one within another": """
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
pipeline = make_pipeline(StandardScaler())
def predict(x): return x + pipeline[0].partial_fit(x).mean_""",
    "a buffer": """
import torch
class predict(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer('calls', torch.tensor(-1.0))
    def forward(self, x): return x + self.calls.add_(1)""",
    "a parameter": """
import torch
class predict(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = torch.nn.Parameter(torch.tensor(-1.0))
    def forward(self, x): return x + self.calls.add_(1)""",
}


@pytest.mark.parametrize("state", STATEFUL)
async def test_the_first_request_finds_a_python_model_as_it_was_built(state):
    runner = await load(python_model("m", STATEFUL[state]))
    assert (await run(runner, x=ZEROS))["y"].tolist() == [[0, 0]]


async def test_so_does_the_state_in_a_file_beside_it(tmp_path):
    (tmp_path / "history_of_calls.py").write_text("seen = []")
    code = (
        "from history_of_calls import seen\ndef predict(x):\n    seen.append(1)\n    return x + len(seen) - 1"
    )
    (tmp_path / "model.py").write_text(code)
    runner = await load(tmp_path / "model.py", **SIGNATURE)
    assert (await run(runner, x=ZEROS))["y"].tolist() == [[0, 0]]


async def test_a_model_that_keeps_no_state_is_built_once(tmp_path):
    code = f"""
import logging, numpy as np, prometheus_client
class predict:
    def __init__(self):
        self.weights = np.eye(2, dtype='f4')
        self.calls = prometheus_client.Counter('calls', '', registry=None)
        self.log = logging.getLogger('mine')
        with open({str(tmp_path / "built")!r}, 'a') as file: file.write('once')
    def __call__(self, x):
        self.calls.inc()
        self.log.debug('called')
        return x @ self.weights"""
    await load(python_model("m", code))
    assert (tmp_path / "built").read_text() == "once"


async def test_a_model_that_can_be_built_only_once_still_serves(tmp_path, caplog):
    lock = f"open({str(tmp_path / 'lock')!r}, 'x').close()"
    runner = await load(python_model("m", f"{lock}\nseen = []\ndef predict(x): return seen.append(1) or x"))
    assert (await run(runner, x=ZEROS))["y"].tolist() == [[0, 0]]
    assert "m keeps the state that the warm-up left, because it cannot be built twice" in caplog.text


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(-1.0))

    def forward(self, x):
        return x + self.calls.add_(1)


class CountingInPython(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = -1

    def forward(self, x):
        self.calls += 1
        return x + self.calls


@pytest.mark.parametrize("module", [Counting, CountingInPython])
async def test_the_first_request_finds_torchscript_as_it_was_saved(tmp_path, module):
    runner = await load(to_torchscript(tmp_path, module(), trace=False), **SIGNATURE)
    assert (await run(runner, x=ZEROS))["y"].tolist() == [[0, 0]]


async def test_an_exported_program_with_a_state_is_not_batched_and_starts_as_it_was_saved(tmp_path):
    runner = await load(export(tmp_path, Counting(), torch.ones(2, 2), shapes=({0: BATCH},)))
    assert not runner.signature.batched
    assert [(await run(runner, x=ZEROS))["output"][0, 0] for _ in range(2)] == [0, 1]


def of_width(name, width, takes="FP32 batch 2"):
    code = f"import numpy as np\ndef predict(x): return np.ones((len(x), {width}), 'f4')"
    return python_model(name, code, {"x": takes}, {"y": "FP32 batch -1"})


async def planned(**spec):
    runners = {model["name"]: await load(model) for model in spec["models"]}
    steps = steps_of(Spec.model_validate(spec))
    return plan_graph(steps, {}, {step.name: runners[step.model] for step in steps if step.model})


async def test_a_mean_of_members_whose_free_widths_differ_fails_at_load():
    models = [of_width("a", 512), of_width("b", 2048), of_width("c", 1000)]
    with pytest.raises(LoadError, match=r"must match in shape.*512.*2048.*1000"):
        await planned(models=models, combine={"method": "mean"})
    assert await planned(models=[of_width("a", 512), of_width("b", 512)], combine={"method": "mean"})


async def test_a_step_that_takes_another_width_than_a_concatenation_gives_fails_at_load():
    steps = [
        {"name": "a", "model": "a"},
        {"name": "b", "model": "b"},
        {"name": "both", "combine": {"method": "concat", "of": ["a", "b"]}},
        {"name": "head", "model": "head", "inputs": {"x": "both"}},
    ]
    members = [of_width("a", 3), of_width("b", 4)]
    assert await planned(models=[*members, of_width("head", 1, "FP32 batch 7")], steps=steps)
    with pytest.raises(LoadError, match=r"takes FP32 \[batch, 8\], but both.y is FP32 \[batch, 7\]"):
        await planned(models=[*members, of_width("head", 1, "FP32 batch 8")], steps=steps)


async def test_a_width_that_follows_an_input_is_not_taken_for_fixed():
    models = [of_width("a", "x.shape[1] * 2", "FP32 batch length"), of_width("b", 6, "FP32 batch length")]
    assert await planned(models=models, combine={"method": "mean"})


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("def predict(x): return np.abs(x)", "NameError"),
        ("def predict(x): return x.softmax(1)", "AttributeError"),
        ("def predict(x):\n    import no_such_package\n    return x", "ModuleNotFoundError"),
        (
            "import numpy as np\ndef predict(x): return x @ np.ones((3, 2), 'f4')",
            r"given x as FP32 \[batch, 2\]",
        ),
    ],
)
async def test_a_model_that_would_fail_every_request_fails_at_load(code, cause):
    with pytest.raises(LoadError, match=cause):
        await load(python_model("m", code))


async def test_a_model_that_takes_only_one_row_is_sliced_as_its_manifest_says():
    code = "import numpy as np\ndef predict(x): return x.reshape(1, -1) @ np.eye(2, dtype='f4')"
    runner = await load(python_model("m", code, batching={"maxBatchSize": 1}))
    answer = await run(Batcher("m", runner, Policy()), x=floats(3, 2))
    assert answer["y"].tolist() == floats(3, 2).tolist()


@pytest.mark.parametrize("module", [mlp(), torch.nn.Unflatten(1, (2, 2))])
async def test_torchscript_that_takes_another_width_than_the_manifest_says_fails_at_load(tmp_path, module):
    with pytest.raises(LoadError, match="correct `inputs`"):
        await load(to_torchscript(tmp_path, module), **SIGNATURE)


async def test_values_stop_growing_where_they_are_a_number_of_steps():
    code = "def predict(x):\n    for _ in range(int(x.max()) ** 2): pass\n    return x"
    runner = await load(python_model("m", code))  # 300,000 would take an hour
    assert runner.signature.batched
    assert (await run(runner, x=floats(1, 2)))["y"].shape == (1, 2)


async def test_a_setting_is_never_given_a_large_value(tmp_path):
    code = f"""
def predict(x, duration):
    if abs(duration).max() > 1:
        open({str(tmp_path / "large")!r}, "w").close()
    return x
"""
    inputs = [tensor("x", "batch", 2), tensor("duration", 1)]
    await load({"name": "m", "code": code}, inputs=inputs, outputs=[tensor("y", "batch", 2)])
    assert not (tmp_path / "large").exists()
