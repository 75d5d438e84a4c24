"""An output's class names: those in the artifact, renamed by the manifest's `labels`."""

import json
from collections.abc import Mapping, Sequence

from ensemble_runtime.errors import LoadError
from ensemble_runtime.spec.model import Tensor
from ensemble_runtime.spec.problems import choices

_MOST_SHOWN = 8


def labels_of(written: Tensor, own: tuple[str, ...] | None) -> tuple[str, ...] | None:
    """`own` are the artifact's names. The result is always in the order of the model's columns."""
    if written.labels is None:
        return own
    if isinstance(written.labels, dict):
        return _renamed(written.name, own or (), written.labels)
    _refuse_reordering(written.name, own or (), written.labels)
    return tuple(written.labels)


def _renamed(tensor: str, own: Sequence[str], renames: Mapping[str, str]) -> tuple[str, ...]:
    if not own:
        raise LoadError(
            f"the artifact does not name the classes of {tensor!r}, so a map has nothing to rename; "
            "write `labels` as a list, in the order of the columns"
        )
    known = dict.fromkeys(own)
    for name in renames:
        if name not in known:
            raise LoadError(
                f"`labels` renames {name!r}, which is no class of {tensor!r}; {choices(name, known)}"
            )
    return tuple(renames.get(name, name) for name in own)


def _refuse_reordering(tensor: str, own: Sequence[str], written: Sequence[str]) -> None:
    """A list names the columns by position, so one that moves a known name would mislabel the scores."""
    pairs = list(zip(own, written, strict=False))
    # A name that stays in its place may be given to other columns too, which merges their classes.
    kept = {ours.casefold() for theirs, ours in pairs if ours.casefold() == theirs.casefold()}
    columns = {name.casefold(): column for column, name in enumerate(own) if name.casefold() not in kept}
    for column, (theirs, ours) in enumerate(pairs):
        if ours.casefold() in columns:
            raise LoadError(
                f"`labels` of {tensor!r} puts {ours!r} in column {column}, but the artifact has {theirs!r} "
                f"there, and that class in column {columns[ours.casefold()]}. A list does not move the "
                "scores. Remove it, since members are aligned by name, or rename the classes with a map, "
                f"as in labels: {_example(own, written)}"
            )


def _example(own: Sequence[str], written: Sequence[str]) -> str:
    spelling = {name.casefold(): name for name in written}
    return json.dumps({name: spelling.get(name.casefold(), name) for name in own[:_MOST_SHOWN]})
