"""Whether `labels` fit a tensor. `check` asks this of the manifest, and a pod of the whole signature."""

from collections.abc import Sequence


def labels_fit(count: int, *, datatype: str | None, shape: Sequence[int | str]) -> bool:
    """They name the columns of scores, or else class numbers. A datatype of None is not known yet."""
    width = shape[-1] if shape else -1
    if isinstance(width, str) or width in (-1, count):
        return True
    # A row may have several class numbers, as `topk` gives. But narrow integers may be quantised scores.
    is_float = datatype is not None and datatype.startswith(("FP", "BF"))
    return datatype in ("INT32", "INT64") or (width == 1 and not is_float)
