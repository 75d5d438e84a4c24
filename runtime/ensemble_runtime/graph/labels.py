"""Members may list the same labels in different orders. This puts their outputs in the first one's order."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from ensemble_runtime.errors import LoadError, ModelError, listed
from ensemble_runtime.graph.axes import has_columns
from ensemble_runtime.signature import TensorType
from ensemble_runtime.spec.labels import holds_class_numbers
from ensemble_runtime.tensors import FLOATS, Array, strings


def align_labels(
    names: Sequence[str], types: Mapping[int, TensorType]
) -> tuple[tuple[str, ...] | None, dict[int, Callable[[Array], Array]]]:
    """The labels of the result, and a function for each member that lists them in another order."""
    labelled = {index: tensor.labels for index, tensor in types.items() if tensor.labels}
    if not labelled:
        return None, {}
    lead, labels = next(iter(labelled.items()))
    aligners: dict[int, Callable[[Array], Array]] = {}
    for index, written in labelled.items():
        own = _respelled(written, labels)
        gives_names = types[index].datatype == "BYTES" and types[index].shape[-1:] != (len(own),)
        if gives_names and own != written:
            spelling = {old.encode(): new.encode() for old, new in zip(written, own, strict=True)}
            aligners[index] = partial(_rename, spelling)
        if own == labels:
            continue
        pair = f"{names[lead]!r} and {names[index]!r}"
        if set(own) != set(labels):
            odd = {names[lead]: set(labels) - set(own), names[index]: set(own) - set(labels)}
            sides = [f"only {name!r} has {listed(sorted(alone))}" for name, alone in odd.items() if alone]
            raise LoadError(
                f"{pair} have different labels: {', and '.join(sides)}. If they are the same classes, give "
                "one model the other's names, in its own order, as in "
                f"outputs: [{{name: {types[index].name}, labels: [...]}}]"
            )
        if len(set(own)) < max(len(own), len(labels)):
            raise LoadError(
                f"{pair} list their labels differently, and repeat one, so they cannot be aligned"
            )
        if gives_names:
            continue
        if unlabelled := [names[other] for other in types if other not in labelled]:
            raise LoadError(
                f"{pair} list their labels differently, so give {listed(unlabelled)} `labels` too"
            )
        if types[index].datatype in FLOATS and not has_columns(types[index]):
            raise LoadError(
                f"{pair} list their labels differently, but {types[index]} has no axis of classes"
            )
        if holds_class_numbers(len(own), datatype=types[index].datatype, shape=types[index].shape):
            place = {label: at for at, label in enumerate(labels)}
            aligners[index] = partial(_renumber, np.array([place[label] for label in own]))
        else:
            place = {label: at for at, label in enumerate(own)}
            aligners[index] = partial(_reorder, np.array([place[label] for label in labels]))
    return labels, aligners


def _respelled(own: tuple[str, ...], labels: tuple[str, ...]) -> tuple[str, ...]:
    """`own`, spelled as in `labels` where they differ only in case. Classes such as a and A stay apart."""
    exact = set(labels)
    if set(own) == exact:
        return own
    if {own, labels} == {("0", "1"), ("False", "True")}:  # XGBoost and LightGBM save booleans as numbers
        return labels
    if [label.casefold() for label in own] == [label.casefold() for label in labels]:
        return labels
    spelling = {label.casefold(): label for label in labels}
    return tuple(label if label in exact else spelling.get(label.casefold(), label) for label in own)


def _rename(spelling: Mapping[bytes, bytes], names: Array) -> Array:
    return strings([spelling.get(name, name) for name in names.flat], names.shape)


def _reorder(order: Array, scores: Array) -> Array:
    if scores.shape[-1:] != order.shape and scores.size:
        raise ModelError(f"a member has {len(order)} labels, but gave the shape {list(scores.shape[1:])}")
    return scores[..., order] if scores.size else scores


def _renumber(numbers: Array, classes: Array) -> Array:
    if classes.size and not 0 <= classes.min() <= classes.max() < len(numbers):
        raise ModelError(f"a member has {len(numbers)} labels, but gave a class outside them")
    return np.asarray(numbers[classes])
