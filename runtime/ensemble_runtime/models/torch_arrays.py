"""Between NumPy's arrays and torch's tensors, without a copy."""

import numpy as np
import torch

from ensemble_runtime.tensors import DTYPES, Array

TORCH_DTYPES = {name: getattr(torch, dtype.name) for name, dtype in DTYPES.items() if name != "BYTES"}
DATATYPES = {dtype: name for name, dtype in TORCH_DTYPES.items()}

_BF16 = DTYPES["BF16"]


def to_tensor(array: Array) -> torch.Tensor:
    """Shares the array's memory, as `to_array` does the tensor's. Neither library knows the other's BF16."""
    if array.dtype == _BF16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_array(tensor: torch.Tensor) -> Array:
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(_BF16)
    try:
        return tensor.numpy()
    except (RuntimeError, TypeError):  # forcing is slower, and needed only for such things as a weight
        return tensor.numpy(force=True)


def array_from_dlpack(source: object) -> Array:
    """From a DLPack capsule or tensor on any device. One on a GPU is copied."""
    return to_array(torch.from_dlpack(source).cpu())  # type: ignore[attr-defined]
