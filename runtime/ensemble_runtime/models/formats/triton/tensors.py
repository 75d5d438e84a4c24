"""Between our tensors and the requests and responses of `execute`, as the model's configuration says."""

from pathlib import Path
from typing import Any

from ensemble_runtime.batching.whole_requests import Response
from ensemble_runtime.errors import (
    InvalidError,
    LoadError,
    ModelError,
    NotFoundError,
    ServingError,
    UnavailableError,
    listed,
)
from ensemble_runtime.models.calling import arrays
from ensemble_runtime.models.formats.triton.backend_utils import (
    InferenceRequest,
    InferenceResponse,
    Tensor,
    TritonError,
)
from ensemble_runtime.models.signatures.declared import served_outputs, signature_of
from ensemble_runtime.models.signatures.scores import activated
from ensemble_runtime.models.triton_repository.folder import CONFIG_FILE, Config, datatype_of, read_labels
from ensemble_runtime.signature import ANY, Signature, TensorType
from ensemble_runtime.spec.labels import labels_fit
from ensemble_runtime.spec.model import Model
from ensemble_runtime.tensors import DTYPES, Array, Tensors

# Triton answers 400 for the other codes. It has 501 for UNSUPPORTED, which we do not use.
_ERRORS: dict[int, type[ServingError]] = {
    TritonError.INTERNAL: ModelError,
    TritonError.UNSUPPORTED: ModelError,
    TritonError.NOT_FOUND: NotFoundError,
    TritonError.UNAVAILABLE: UnavailableError,
}


class Converter:
    def __init__(self, model: Model, folder: Path, config: Config) -> None:
        self._place = f"model {model.name!r}"
        self._max_rows: int = config.max_batch_size
        # Without dynamic batching Triton never sends two requests at once, and many models read only one.
        self.shares_passes = self._max_rows > 0 and config.HasField("dynamic_batching")
        self.signature = _signature(model, folder, config)
        self._output_names = [tensor.name for tensor in self.signature.outputs]
        self._ragged = {tensor.name for tensor in config.input if tensor.allow_ragged_batch}
        rows = [ANY] if self._max_rows else []
        self._input_reshapes = {
            tensor.name: ([*rows, *tensor.dims], [*rows, *tensor.reshape.shape])
            for tensor in config.input
            if tensor.HasField("reshape")
        }
        self._output_reshapes = {
            tensor.name: ([*rows, *tensor.reshape.shape], [*rows, *tensor.dims])
            for tensor in config.output
            if tensor.HasField("reshape")
        }

    def measure(self, inputs: Tensors) -> tuple[int, bytes]:
        """As in Triton, requests share a pass only if they have the same inputs, with rows of equal shape."""
        rows = max(map(len, inputs.values()), default=1) if self._max_rows else 1
        if rows > self._max_rows > 0:
            raise InvalidError(f"{rows} rows are more than its max_batch_size of {self._max_rows}")
        if not self.shares_passes:
            return 1, b""
        shapes = [(name, name in self._ragged or inputs[name].shape[1:]) for name in sorted(inputs)]
        return rows, repr(shapes).encode()

    def request(self, inputs: Tensors) -> InferenceRequest:
        """With copies, since the model may write to them."""
        tensors = [
            Tensor(tensor.name, _reshaped(inputs[tensor.name].copy(), self._input_reshapes.get(tensor.name)))
            for tensor in self.signature.inputs
            if tensor.name in inputs
        ]
        return InferenceRequest(inputs=tensors, requested_output_names=self._output_names)

    def response(self, response: InferenceResponse) -> Response:
        if error := response.error():
            return _ERRORS.get(error.code(), InvalidError)(f"{self._place}: {error.message()}")
        try:
            return self._outputs({tensor.name(): tensor.as_numpy() for tensor in response.output_tensors()})
        except ModelError as error:
            return ModelError(f"{self._place}: {error}")

    def _outputs(self, given: Tensors) -> Tensors:
        """Triton checks no shape, drops unknown outputs and does without missing ones. Models rely on it."""
        types = tuple(tensor for tensor in self.signature.outputs if tensor.name in given)
        if not types:
            raise ModelError(f"it returned {listed(given)}, but its outputs are {listed(self._output_names)}")
        outputs = arrays({tensor.name: given[tensor.name] for tensor in types}, types)
        for tensor in types:
            array = outputs[tensor.name]
            if array.dtype != DTYPES[tensor.datatype]:
                raise ModelError(f"output {tensor.name!r}: expected {tensor.datatype}, but got {array.dtype}")
            outputs[tensor.name] = _reshaped(array, self._output_reshapes.get(tensor.name))
        return activated(Signature((), types), outputs)


def _signature(model: Model, folder: Path, config: Config) -> Signature:
    if not config.input or not config.output:
        raise LoadError(f"neither {CONFIG_FILE} nor auto_complete_config() lists its inputs and outputs")
    for written, own in ((model.inputs, config.input), (model.outputs, config.output)):
        names = [tensor.name for tensor in own]
        if unknown := [tensor.name for tensor in written if tensor.name not in names]:
            raise LoadError(f"{CONFIG_FILE} has no {listed(unknown)} among {listed(names)}")
    served = served_outputs([tensor.name for tensor in config.output], model)
    found = Signature(
        inputs=tuple(_type(folder, config, tensor) for tensor in config.input),
        outputs=tuple(_type(folder, config, tensor) for tensor in config.output if tensor.name in served),
    )
    signature = signature_of(model, found)
    if signature.batched:
        raise LoadError(
            "remove `batch` from its shapes, since execute() takes whole requests. "
            f"They share a call if {CONFIG_FILE} has dynamic_batching"
        )
    return signature


def _type(folder: Path, config: Config, tensor: Any) -> TensorType:
    datatype = datatype_of(folder, tensor)
    shape = ("rows", *tensor.dims) if config.max_batch_size else tuple(tensor.dims)
    labels = tuple(read_labels(folder, tensor)) if getattr(tensor, "label_filename", "") else ()
    fit = labels and labels_fit(len(labels), datatype=datatype, shape=shape)
    optional = getattr(tensor, "optional", False)
    return TensorType(tensor.name, datatype, shape, labels=labels if fit else None, optional=optional)


def _reshaped(array: Array, shapes: tuple[list[int], list[int]] | None) -> Array:
    """From one of the shapes to the other. Their free sizes correspond in order."""
    if shapes is None:
        return array
    source, target = shapes
    free = [size for size, dim in zip(array.shape, source, strict=False) if dim == ANY]
    try:
        return array.reshape([free.pop(0) if dim == ANY else dim for dim in target])
    except (IndexError, ValueError):
        raise ModelError(f"cannot reshape {list(array.shape)} from {source} to {target}") from None
