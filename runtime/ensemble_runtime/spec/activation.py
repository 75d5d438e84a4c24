"""Where an `activation` makes sense. `check` asks this of the manifest, and a pod of the whole signature."""

from collections.abc import Collection, Sequence


def activation_problem(
    activation: str | None,
    *,
    datatype: str | None,
    shape: Sequence[int | str] | None,
    padded: Collection[str],
    labelled: bool,
) -> str | None:
    """Why an output cannot have this activation. A datatype or shape of None is not known yet."""
    if activation in (None, "none"):
        return None
    if datatype is not None and not datatype.startswith(("FP", "BF")):
        return f"{activation} needs floats, but this output is {datatype}; remove `activation`"
    if activation == "sigmoid" or shape is None:
        return None
    rule = "softmax works along the last axis, which must hold the classes"
    last = shape[-1] if shape else 1
    is_free = isinstance(last, str) or last == -1
    if last == 1:
        return "the softmax of a single score is always 1; use `activation: sigmoid`"
    if last == "batch" or (len(shape) == 1 and is_free and not labelled):
        return f"{rule}, but here it holds the rows; for one score a row, use `activation: sigmoid`"
    if last in padded:
        return f"{rule}, but {last!r} is padded; apply it in the model, with a mask"
    # Images usually have their classes on the second axis, as in [batch, classes, height, width].
    if len(shape) > 3 and not labelled:
        return f"{rule}. If it does, say so with `labels`; otherwise apply softmax in the model"
    return None
