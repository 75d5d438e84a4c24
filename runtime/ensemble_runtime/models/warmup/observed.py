"""What the warm-up's passes show of a model's outputs, for the graph to be checked against."""

from collections import defaultdict
from dataclasses import replace

from ensemble_runtime.errors import ModelError
from ensemble_runtime.models.calling import SignatureError
from ensemble_runtime.models.interface import CheckedPass
from ensemble_runtime.models.signatures.scores import activated, with_observed_scores
from ensemble_runtime.signature import ANY, BATCH, Signature, TensorType
from ensemble_runtime.tensors import Tensors

_KEPT_ELEMENTS = 2**20


class Observer:
    """Runs passes, and remembers their sizes and some of their outputs, before it applies activations."""

    def __init__(self, run: CheckedPass, signature: Signature) -> None:
        self._signature = signature
        self._run = run
        self._kept: list[Tensors] = []
        self._elements = 0
        self._input_sizes: defaultdict[tuple[str, int], set[int]] = defaultdict(set)  # by tensor and axis
        self._output_sizes: defaultdict[tuple[str, int], set[int]] = defaultdict(set)

    def __call__(self, inputs: Tensors) -> Tensors:
        outputs = self._run(inputs)
        for sizes, tensors in ((self._input_sizes, inputs), (self._output_sizes, outputs)):
            for name, array in tensors.items():
                for axis, size in enumerate(array.shape):
                    sizes[name, axis].add(size)
        if self._elements < _KEPT_ELEMENTS:
            self._elements += sum(array.size for array in outputs.values())
            self._kept.append(outputs)
        try:
            return activated(self._signature, outputs)
        except ModelError as error:
            raise SignatureError(str(error)) from None

    def described(self, signature: Signature) -> Signature:
        signature = with_observed_scores(signature, self._kept)
        # A size that stayed the same is the model's own only if all that could have changed it has varied.
        for tensor in signature.inputs:
            free = [axis for axis, size in enumerate(tensor.wire_shape) if size == ANY]
            is_setting = not tensor.shape and tensor.datatype != "BYTES"
            if is_setting or any(len(self._input_sizes[tensor.name, axis]) < 2 for axis in free):
                return signature
        return replace(signature, outputs=tuple(map(self._with_sizes, signature.outputs)))

    def _with_sizes(self, tensor: TensorType) -> TensorType:
        shape = list(tensor.shape)
        for axis, dim in enumerate(tensor.shape):
            seen = self._output_sizes[tensor.name, axis]
            if dim != BATCH and len(seen) == 1 and 0 not in seen:  # samples may well hold nothing to find
                shape[axis] = min(seen)
        return replace(tensor, seen_shape=tuple(shape))
