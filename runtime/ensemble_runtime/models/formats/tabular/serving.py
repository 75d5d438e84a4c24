"""From a tabular model, as its format has read it, to a signature and a forward pass."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from ensemble_runtime import limits
from ensemble_runtime.errors import InvalidError, LoadError, listed
from ensemble_runtime.models.analysis.values import Finding
from ensemble_runtime.models.formats.tabular.columns import Column, Table
from ensemble_runtime.models.interface import Loaded, Setup
from ensemble_runtime.models.running.forward import describe
from ensemble_runtime.models.signatures.independence import decide
from ensemble_runtime.signature import BATCH, Signature, TensorType
from ensemble_runtime.spec.model import Model
from ensemble_runtime.tensors import DATATYPES, DTYPES, FLOATS, Array, Tensors

log = logging.getLogger(__name__)

FEATURES = "features"
_SAMPLE_ROWS = 4

# Gives an array for each output, with a row for each of the table's.
Predict: TypeAlias = Callable[[Sequence[Column], Table], Sequence[Array]]


@dataclass(frozen=True)
class Tabular:
    columns: Sequence[Column]
    is_named: bool  # whether the columns had names in training
    predict: Predict
    outputs: Mapping[str, Sequence[Any] | None]  # by name, the classes of those that are probabilities
    obstacle: str | None = None  # why its rows are not known to be independent
    is_trees: bool = False  # so that the number of rows decides the cost of a pass
    has_costly_rows: bool = False  # real ones may cost far more than samples, as with an imputer
    untyped: Sequence[str] = ()  # the columns that may hold strings, for all the file shows


def serve(setup: Setup, tabular: Tabular) -> Loaded:
    model = setup.model
    if model.compile or model.precision != "native":
        raise LoadError("a tabular model runs on its own library; remove `precision` and `compile`")
    columns = _with_written_types(tabular, model)
    is_matrix = _takes_matrix(tabular, columns, model)
    inputs = (_features(columns, model),) if is_matrix else tuple(column.tensor for column in columns)

    def table_of(arrays: list[Array]) -> Table:
        return arrays[0] if is_matrix else arrays

    def samples(rows: int) -> list[Array]:
        source = np.random.default_rng(0)
        arrays = [column.sample(rows, source) for column in columns]
        return [np.column_stack(arrays).astype(DTYPES[inputs[0].datatype])] if is_matrix else arrays

    outputs = _outputs(tabular, model, lambda: tabular.predict(columns, table_of(samples(_SAMPLE_ROWS))))
    decision = decide(model, Signature(inputs, outputs), lambda _: Finding(tabular.obstacle))
    signature = _keeping_numbers(decision.signature, tabular, model)
    names = [tensor.name for tensor in signature.inputs]

    def forward(tensors: Tensors) -> Any:
        try:
            return tuple(tabular.predict(columns, table_of([tensors[name] for name in names])))
        except ValueError as error:  # how these libraries refuse a NaN, an infinity or an unseen category
            raise InvalidError(_first_lines(error)) from None

    def example(rows: int) -> Tensors:
        return dict(zip(names, samples(rows), strict=True))

    return Loaded(
        signature,
        forward,
        inline=tabular.is_trees,
        measurable=not (tabular.obstacle or tabular.has_costly_rows),
        # A promise about a user's code gets the warm-up's harder samples, and is checked on real requests.
        example=None if tabular.obstacle else example,
        independent=tabular.is_trees,
        note=decision.note,
    )


def class_name(value: Any) -> str:
    """A class is 1 whether it was read as 1 or as 1.0."""
    value = value.item() if isinstance(value, np.generic) else value
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def both_classes(positive: Array) -> Array:
    """A binary classifier's probabilities, from those of its second class."""
    return np.column_stack([1 - positive, positive])


def _with_written_types(tabular: Tabular, model: Model) -> list[Column]:
    """The manifest may choose among number types, and may correct any type that a user's code reads."""
    written = {tensor.name: tensor.datatype for tensor in model.inputs if tensor.datatype != "JSON"}

    def typed(column: Column) -> Column:
        datatype = written.get(column.name) or column.datatype
        may_change = "BYTES" not in (datatype, column.datatype) or tabular.obstacle
        return replace(column, datatype=datatype) if may_change else column

    return list(map(typed, tabular.columns))


def _keeping_numbers(signature: Signature, tabular: Tabular, model: Model) -> Signature:
    """A user's code may tell 3 from 3.0, as `astype(str)` does. Only a batch needs one datatype for all."""
    if signature.batched:
        return signature
    untyped = set(tabular.untyped) - {tensor.name for tensor in model.inputs if tensor.datatype}
    inputs = (replace(tensor, keeps_numbers=tensor.name in untyped) for tensor in signature.inputs)
    return replace(signature, inputs=tuple(inputs))


def _takes_matrix(tabular: Tabular, columns: Sequence[Column], model: Model) -> bool:
    is_numeric = all(column.datatype != "BYTES" and not column.is_coded for column in columns)
    if len(columns) > limits.TENSORS and not is_numeric:
        raise LoadError(f"its {len(columns):,} columns are more than a request's {limits.TENSORS:,} tensors")
    is_asked = len(model.inputs) == 1 and len(model.inputs[0].shape or ()) == 2
    if is_asked and not is_numeric:
        raise LoadError(
            "it has categories, so it takes an input for each column; remove the matrix from `inputs`"
        )
    return is_numeric and (is_asked or not tabular.is_named or len(columns) > limits.TENSORS)


def _features(columns: Sequence[Column], model: Model) -> TensorType:
    written = next((t.datatype for t in model.inputs if t.datatype in DTYPES.keys() - {"BYTES"}), None)
    own = "FP32" if all(column.datatype == "FP32" for column in columns) else "FP64"
    return TensorType(FEATURES, written or own, (BATCH, len(columns)), nullable=True, takes_numbers=True)


def _outputs(tabular: Tabular, model: Model, run: Callable[[], Sequence[Array]]) -> tuple[TensorType, ...]:
    """Read from a pass on sample rows, since no library tells the shape of every kind of model."""
    try:
        arrays = run()
    except Exception as error:
        arrays = _without_samples(tabular, model, error)
    floats = {tensor.name: tensor.datatype for tensor in model.outputs if tensor.datatype in FLOATS}
    outputs = []
    for (name, classes), array in zip(tabular.outputs.items(), arrays, strict=True):
        datatype = DATATYPES.get(array.dtype, "BYTES")
        if datatype in FLOATS:
            datatype = floats.get(name) or datatype
        outputs.append(_output(name, datatype, (BATCH, *array.shape[1:]), classes))
    return tuple(outputs)


def _without_samples(tabular: Tabular, model: Model, error: Exception) -> list[Array]:
    """A user's code may need more of a value than its type, such as a date in a string."""
    failure = f"it failed on sample rows ({describe(error)})"
    if tabular.untyped and not any(tensor.datatype for tensor in model.inputs):
        raise LoadError(
            f"{failure}. The file does not show the types of {listed(tabular.untyped)}; give those that "
            "are not floats, as in inputs: [{name: title, datatype: BYTES}], and name those of dates, as in "
            "options: {dates: [joined]}. If those are not its columns, "
            "list them, as in options: {columns: [title, age]}"
        ) from error
    if not tabular.obstacle or FEATURES in tabular.outputs:
        raise LoadError(failure) from error
    log.warning("%s may fail on requests too, since %s", model.name, failure)
    return [np.empty((0,) if classes is None else (0, len(classes))) for classes in tabular.outputs.values()]


def _output(name: str, datatype: str, shape: tuple[int | str, ...], classes: Any) -> TensorType:
    if classes is None:
        return TensorType(name, datatype, shape)
    labels = tuple(map(class_name, classes)) if shape[1:] == (len(classes),) else None
    return TensorType(name, datatype, shape, labels=labels, holds="probabilities")


def _first_lines(error: Exception) -> str:
    """Without the native stack trace that XGBoost appends."""
    return str(error).partition("\nStack trace")[0][:1000]
