"""Every operation that `compile` allows is compared between torch and onnxruntime, on hard values."""

import itertools
import warnings

import numpy as np
import pytest
import torch

from ensemble_runtime.models.compiling.export import exported, flattened, onnx_of, session_of
from ensemble_runtime.models.compiling.operations import ALLOWED, operations_of
from ensemble_runtime.signature import Signature, TensorType
from tests.models.compile_cases import EXACT, SUMMED

FLOATS = [0, 1e-40, 1e-30, 1e-9, 1e-4, 0.1, 0.5, 1, 2.5, 3, 17, 80, 1e4, 2**24 + 2, 1e17, 1e30, np.inf]
INTEGERS = [
    0,
    1,
    2,
    7,
    255,
    1000,
    2**24 + 1,
    2**31 - 1,
    2**31 + 5,
    2**32,
    1717314062416,
    2**53 + 1,
    2**63 - 1,
]


def hard_values(datatype):
    if datatype == "float32":
        return np.float32([*FLOATS, *np.negative(FLOATS), np.nan])
    if datatype == "bool":
        return np.array([True, False])
    limits = np.iinfo(datatype)
    values = [*INTEGERS, *(-value for value in INTEGERS), limits.min]
    return np.array([value for value in values if limits.min <= value <= limits.max], datatype)


class Comparison:
    """All the cases of a datatype in one export. Each has its own column of the inputs."""

    def __init__(self, datatype):
        self.cases = EXACT[datatype] + (SUMMED if datatype == "float32" else [])
        self.pairs = np.array(list(itertools.product(hard_values(datatype), repeat=2)))
        self.inputs = np.repeat(self.pairs[:, :, None], len(self.cases), 2)
        self.expected = self.results({"x": torch.tensor(self.inputs)})
        outputs = tuple(TensorType(name, "FP32", ()) for name in self.expected)
        signature = Signature((TensorType("x", "FP32", ("batch", 2, len(self.cases))),), outputs)
        with warnings.catch_warnings(action="ignore"):
            program = flattened(exported(self.results, signature, {"x": self.inputs}))
            self.operations = {operation for _, operation in operations_of(program.graph)}
            self.session = session_of(onnx_of(program), threads=1)

    def results(self, values):
        return {
            f"{column} {case.__name__} {index}": result
            for column, case in enumerate(self.cases)
            for index, result in enumerate(case(*values["x"][:, :, column].unbind(1)))
        }

    def run(self, inputs):
        *outputs, trusted = self.session.run(None, {self.session.get_inputs()[0].name: inputs})
        return dict(zip(self.expected, outputs, strict=True)), trusted

    def is_trusted(self, column, pair):
        """With these values in one case alone, so that another's check cannot excuse them."""
        inputs = np.ones_like(self.inputs[:1])
        inputs[0, :, column] = pair
        return self.run(inputs)[1]


def differing_rows(got, expected, summed):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    got, expected = got.reshape(len(got), -1), expected.reshape(len(got), -1)
    if got.dtype.kind != "f":
        return np.flatnonzero((got != expected).any(1))
    with np.errstate(all="ignore"):
        size = np.abs(np.nan_to_num(expected, posinf=0, neginf=0))
        allowed = 1e-4 * size.max(1, keepdims=True) if summed else 2e-5 * size
        same = (np.abs(got - expected) <= allowed + 1e-37) | (got == expected)
    # Infinities of both signs add up to a NaN or not, depending on the order.
    undefined = ~np.isfinite(got) & ~np.isfinite(expected) if summed else np.isnan(got) & np.isnan(expected)
    return np.flatnonzero(~(same | undefined).all(1))


@pytest.fixture(scope="module")
def comparisons():
    return {datatype: Comparison(datatype) for datatype in EXACT}


def test_no_operation_is_allowed_without_a_case(comparisons):
    tested = {operation for comparison in comparisons.values() for operation in comparison.operations}
    assert sorted(map(str, ALLOWED - tested)) == []


@pytest.mark.parametrize("datatype", EXACT)
def test_each_case_equals_torch_or_is_left_to_it(comparisons, datatype):
    comparison, wrong = comparisons[datatype], []
    outputs, _ = comparison.run(comparison.inputs)
    for name, expected in comparison.expected.items():
        column = int(name.split()[0])
        for row in differing_rows(outputs[name], expected.numpy(), comparison.cases[column] in SUMMED):
            if comparison.is_trusted(column, pair := comparison.pairs[row]):
                wrong.append(
                    f"{name} of {pair}: {outputs[name][row].flat[:4]}, not {expected[row].ravel()[:4]}"
                )
                break
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("datatype", EXACT)
def test_ordinary_values_are_not_left_to_torch(comparisons, datatype):
    comparison = comparisons[datatype]
    assert all(comparison.is_trusted(column, (3, 2)) for column in range(len(comparison.cases)))
