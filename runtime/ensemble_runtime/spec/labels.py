"""Whether `labels` fit a tensor, and what they name. It serves `check`, which has no signature, and pods."""

from collections.abc import Sequence


def labels_fit(count: int, *, datatype: str | None, shape: Sequence[int | str]) -> bool:
    """They name the columns of scores, or else class numbers. A datatype of None is not known yet."""
    width = shape[-1] if shape else -1
    if isinstance(width, str) or width in (-1, count):
        return True
    # A row may have several class numbers, as `topk` gives. But narrow integers may be quantised scores.
    return datatype in ("INT32", "INT64") or (width == 1 and not _is_float(datatype))


def holds_class_numbers(count: int, *, datatype: str, shape: Sequence[int | str]) -> bool:
    """Integers with `count` labels are class numbers, unless they are declared with a column for each."""
    return not _is_float(datatype) and tuple(shape[-1:]) != (count,)


def _is_float(datatype: str | None) -> bool:
    return datatype is not None and datatype.startswith(("FP", "BF"))
