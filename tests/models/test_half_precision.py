"""Half-precision weights are widened on a CPU that would emulate them, in every torch format."""

import os

import numpy as np
import pytest
import torch

from ensemble_runtime.models.torch_arrays import to_tensor
from ensemble_runtime.tensors import DTYPES
from tests.models.loading import floats, load, run, tensor
from tests.models.networks import BATCH, export, plain

HALVES = {"FP16": torch.float16, "BF16": torch.bfloat16}
CPUS = {"AVX2": {"avx2": True, "f16c": True}, "Zen 4": {"avx512_f": True, "avx512_bf16": True}}

SOURCE = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)
        self.norm = torch.nn.BatchNorm1d(4)
        # Half precision rounds 4097 to 4096, so the answer shows which type was used.
        self.register_buffer("large", torch.tensor([[4096.0, 1.0]]))
        self.to({dtype})

    def forward(self, x):
        with torch.no_grad():
            again = x.float().to({dtype})
        return self.norm(self.layer(again)) + (self.large @ torch.ones_like(self.large).T - 4096)
"""


def on_cpu(monkeypatch, name):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: CPUS[name])


def saved(folder, kind, dtype):
    """The model's entry, and the module itself."""
    scope = {}
    exec(SOURCE.format(dtype=dtype), scope)
    module = scope["Net"]().eval()
    example = (torch.ones(2, 4, dtype=dtype),)
    if kind == "pt2":
        program = torch.export.export(module, example, dynamic_shapes=({0: torch.export.Dim("batch")},))
        torch.export.save(program, folder / "model.pt2")
        return {"name": "m", "uri": f"file://{folder}/model.pt2"}, module
    if kind == "torchscript":
        torch.jit.trace(module, example).save(folder / "model.pt")
        return {"name": "m", "uri": f"file://{folder}/model.pt"}, module
    torch.save(module.state_dict(), folder / "weights.pt")
    entry = {"name": "m", "uri": f"file://{folder}/weights.pt", "code": SOURCE.format(dtype=dtype)}
    return entry | {"entrypoint": "Net"}, module


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", ["pt2", "torchscript", "module"])
@pytest.mark.parametrize(
    ("cpu", "datatype", "precision", "widened"),
    [
        ("AVX2", "BF16", "native", True),
        ("Zen 4", "FP16", "native", True),
        ("Zen 4", "BF16", "native", False),
        ("Zen 4", "BF16", "fp32", True),
        ("AVX2", "FP16", "fp16", False),
    ],
)
async def test_weights_are_widened_only_where_the_cpu_lacks_their_type(
    tmp_path, monkeypatch, kind, cpu, datatype, precision, widened
):
    on_cpu(monkeypatch, cpu)
    entry, module = saved(tmp_path, kind, HALVES[datatype])
    inputs, outputs = (
        [tensor("x", "batch", 4, datatype=datatype)],
        [tensor("y", "batch", 4, datatype=datatype)],
    )
    runner = await load(entry, inputs=inputs, outputs=outputs, precision=precision)
    x = floats(3, 4).astype(DTYPES[datatype])

    y = (await run(runner, x=x))["y"]

    assert y.dtype == DTYPES[datatype]
    unwidened = module(to_tensor(x)).detach().float().numpy()
    np.testing.assert_allclose(y.astype(np.float32), unwidened + widened, atol=0.05)


async def test_a_widened_program_can_be_compiled(tmp_path, monkeypatch, caplog):
    on_cpu(monkeypatch, "AVX2")
    module = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).half().eval()
    program = export(tmp_path, module, torch.ones(2, 4).half(), shapes=({0: BATCH},))
    with caplog.at_level("INFO", "ensemble_runtime"):
        runner = await load(program, compile=True, batching={"maxBatchSize": 2})
    x = floats(2, 4).astype(np.float16)

    (y,) = (await run(runner, input=x)).values()

    assert "times as fast" in caplog.text
    np.testing.assert_allclose(y, plain(module, x), atol=0.01)


async def test_bf16_serves_a_program_that_casts_inside_no_grad(tmp_path):
    class Net(torch.nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                return super().forward(x).float()

    module = Net(4, 2)
    program = torch.export.export(module, (torch.ones(2, 4),), dynamic_shapes=({0: torch.export.Dim("b")},))
    torch.export.save(program, tmp_path / "model.pt2")
    runner = await load(tmp_path / "model.pt2", precision="bf16")

    (y,) = (await run(runner, x=floats(3, 4))).values()

    np.testing.assert_allclose(y, module(torch.from_numpy(floats(3, 4))), atol=0.05)


@pytest.mark.parametrize("policy", ["float16", "mixed_float16"])
async def test_a_keras_policy_of_half_precision_is_widened(tmp_path, monkeypatch, policy):
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    on_cpu(monkeypatch, "AVX2")
    ones = {"kernel_initializer": "ones", "dtype": policy}
    up = keras.layers.Dense(1, bias_initializer=keras.initializers.Constant(4096), **ones)
    down = keras.layers.Dense(1, bias_initializer=keras.initializers.Constant(-4096), **ones)
    keras.Sequential([keras.Input((1,), name="x"), up, down]).save(tmp_path / "model.keras")
    runner = await load(tmp_path / "model.keras")

    (y,) = (await run(runner, x=np.ones((1, 1), np.float32))).values()

    assert y.dtype == np.float16
    assert y.item() == 1
