"""Between a model with a `max_batch_size` and one without, Triton adds or drops a batch axis of size 1."""

from typing import Literal, NamedTuple

from ensemble_runtime.models.triton_repository.folder import datatype_of
from ensemblectl.triton.model import Fields
from ensemblectl.triton.repository import ModelRepository


class Declared(NamedTuple):
    datatype: str
    dims: list[int]
    is_batched: bool  # it has one more axis than `dims`


def declared_tensors(
    repository: ModelRepository, model: str, role: Literal["input", "output"]
) -> dict[str, Declared]:
    """Those that config.pbtxt describes in full, by name."""
    config = repository.config(model)
    folder = repository.folder / model
    return {
        tensor.name: Declared(datatype_of(folder, tensor), list(tensor.dims), config.max_batch_size > 0)
        for tensor in getattr(config, role)
        if tensor.dims and tensor.data_type
    }


def batch_axis_change(
    name: str, given: Declared | None, taken: Declared | None
) -> tuple[Fields, Fields] | None:
    """The tensor before and after, unless the side without batches has that axis among its `dims`."""
    if not given or not taken or given.is_batched == taken.is_batched or len(given.dims) != len(taken.dims):
        return None

    def tensor(is_batched: bool) -> Fields:
        return {"name": name, "datatype": given.datatype, "shape": [1] * is_batched + given.dims}

    return tensor(given.is_batched), tensor(taken.is_batched)
