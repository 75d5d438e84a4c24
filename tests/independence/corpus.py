"""How a model of the corpus is described, given inputs, exported, and run by its own framework."""

import contextlib
import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime import quantization

ROWS = "rows"
FILES = {"pt2": "pt2", "onnx": "legacy.onnx", "dynamo": "dynamo.onnx"}
EXPORTED_SIZES = {ROWS: 13, "length": 11, "height": 20, "width": 28}


@dataclass(frozen=True)
class Input:
    shape: tuple  # a name in place of a number is a free size
    draw: Callable  # (generator, shape, magnitude) -> array


def floats(*shape):
    return Input(shape, lambda rng, sizes, magnitude: rng.normal(0, magnitude, sizes).astype(np.float32))


def ids(count, *shape):
    return Input(shape, lambda rng, sizes, magnitude: rng.integers(0, count, sizes))


def row_numbers(*shape):
    return Input(shape, lambda rng, sizes, magnitude: rng.integers(0, sizes[0], sizes))


def mask(*shape):
    """Ones and then zeros, as a tokenizer pads."""

    def draw(rng, sizes, magnitude):
        rows, length = sizes
        return (np.arange(length) < rng.integers(1, length + 1, (rows, 1))).astype(np.int64)

    return Input(shape, draw)


def net(forward, **parts):
    """A module with this `forward`. A part is a layer or a constant tensor."""
    module = type("Net", (torch.nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        if isinstance(part, torch.Tensor):
            module.register_buffer(name, part)
        else:
            module.add_module(name, part)
    return module


@dataclass(frozen=True)
class Model:
    build: Callable
    inputs: tuple[Input, ...]
    exporter: str = "onnx"  # which of torch's two makes its ONNX file
    while_exporting: Callable = contextlib.nullcontext  # a context for torch.export
    quantise: str | None = None  # "dynamic" or "static", which onnxruntime does to the ONNX file
    # For a random model: a function of an answer that chance changes by no more than `noise`.
    steady: Callable | None = None
    noise: float = 0.0

    def sample(self, rng, magnitude=1.0, **sizes):
        sizes = EXPORTED_SIZES | sizes
        return [
            each.draw(rng, tuple(sizes.get(dim, dim) for dim in each.shape), magnitude)
            for each in self.inputs
        ]


def registrar(models):
    """A decorator that lists the function that builds a model under the function's name."""

    def model(*inputs, **fields):
        def register(build):
            models[build.__name__] = Model(build, inputs, **fields)
            return build

        return register

    return model


def export(model, kind, folder):
    """`kind` is "pt2", "onnx" for the TorchScript-based exporter, or "dynamo" for the newer one."""
    path = folder / f"{model.build.__name__}.{FILES[kind]}"
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        module = model.build().eval()
        example = tuple(map(torch.tensor, model.sample(np.random.default_rng(0))))
        names = list(inspect.signature(module.forward).parameters)[: len(example)]
        free = [{i: dim for i, dim in enumerate(each.shape) if isinstance(dim, str)} for each in model.inputs]
        if kind == "pt2":
            shapes = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in free]
            with model.while_exporting():
                program = torch.export.export(module, example, dynamic_shapes=shapes)
            torch.export.save(program, path)
            return path
        if kind == "onnx":
            options = {"dynamo": False, "dynamic_axes": dict(zip(names, free, strict=True))}
        else:
            options = {"dynamo": True, "dynamic_shapes": free, "external_data": False, "verbose": False}
        torch.onnx.export(module, example, path, input_names=names, **options)
        if model.quantise == "dynamic":
            quantization.quantize_dynamic(_without_shapes(path), path)
        elif model.quantise == "static":
            quantization.quantize_static(_without_shapes(path), path, _Calibration(model, names))
    return path


def _without_shapes(path):
    """The quantiser transposes weights, and then trips over the shapes that the exporter noted for them."""
    graph = onnx.load(path)
    del graph.graph.value_info[:]
    onnx.save(graph, path)
    return path


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, model, names):
        rng = np.random.default_rng(0)
        self._samples = (dict(zip(names, model.sample(rng), strict=True)) for _ in range(4))

    def get_next(self):
        return next(self._samples, None)


def plain(path):
    """The file as its own framework runs it: a function from a list of arrays to a list of arrays."""
    if path.suffix == ".pt2":
        return plain_torch(torch.export.load(path))
    return plain_onnx(path)


def plain_torch(program):
    module = program.module()

    def run(arrays):
        with torch.no_grad():
            result = module(*map(torch.tensor, arrays))
        return [tensor.numpy() for tensor in (result if isinstance(result, tuple | list) else [result])]

    return run


def plain_onnx(source):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    names = [tensor.name for tensor in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))
