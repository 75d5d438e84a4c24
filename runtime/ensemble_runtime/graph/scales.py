"""Keep probabilities and logits apart, by the outputs' names and `models/signatures/scores.py`. All pure.

Each kind of evidence is strong or weak. Two members conflict if one points to probabilities, the other to
logits, and at least one does so strongly. So two regressors pass even if only one stays between 0 and 1.
"""

import itertools
import re
from collections.abc import Collection, Mapping

from ensemble_runtime.errors import LoadError
from ensemble_runtime.signature import Holds, TensorType
from ensemble_runtime.tensors import FLOATS

_NONE, _WEAK, _STRONG = range(3)
_LOGIT_NAME = re.compile(r"\b(logits?|log ?(probs?|probas?|probability|probabilities|softmax|odds))\b")
_PROBABILITY_NAME = re.compile(r"\b(probs?|probas?|probability|probabilities|softmax|sigmoid)\b")


def common_scale(method: str, members: Mapping[str, TensorType]) -> Holds | None:
    """What the combination holds. `members` are by their references in `of`."""
    types = members.values()
    if method == "vote":  # each member's best class is the same on any scale, and the result is shares
        return "probabilities" if all(tensor.datatype in FLOATS for tensor in types) else None
    if method in ("concat", "all"):  # the values stay apart, as a stacking model wants them
        kinds = {tensor.holds for tensor in types}
        return kinds.pop() if len(kinds) == 1 else None
    for (one, probabilities), (other, logits) in itertools.permutations(members.items(), 2):
        weaker, stronger = sorted([_for_probabilities(probabilities), _for_logits(logits)])
        if weaker >= _WEAK and stronger == _STRONG:
            raise LoadError(
                f"`{method}` would mix probabilities ({probabilities.name!r} of {one!r}) with logits "
                f"({logits.name!r} of {other!r}). {_fix(logits)}"
            )
    return _mixed(types)


def known_scale(tensor: TensorType) -> Holds | None:
    """`probabilities` or `logits`, where the evidence is strong."""
    if _for_probabilities(tensor) == _STRONG:
        return "probabilities"
    return "logits" if _for_logits(tensor) == _STRONG else None


def check_threshold(reference: str, tensor: TensorType, bound: float) -> None:
    """A bound between 0 and 1 on the best of several classes is a confidence, which logits do not give."""
    has_classes = len(tensor.shape) > 1 and tensor.shape[-1] != 1
    if 0 < bound <= 1 and has_classes and _for_logits(tensor) == _STRONG:
        raise LoadError(
            f"`maxBelow: {bound:g}` is a probability, but {reference!r} holds logits. {_fix(tensor)}"
        )


def _fix(logits: TensorType) -> str:
    single = len(logits.shape) < 2 or logits.shape[-1] == 1
    activation = "sigmoid" if single else "softmax"
    others = "" if single else " (`sigmoid` if several classes can be true at once)"
    return (
        f"Give the model with the logits `outputs: [{{name: {logits.name}, activation: {activation}}}]`"
        f"{others}, or `activation: none` to use its values as they are"
    )


def _mixed(types: Collection[TensorType]) -> Holds | None:
    kinds = {tensor.holds for tensor in types}
    if "accepted" in kinds:
        return "accepted"
    if _STRONG in map(_for_probabilities, types):
        return "probabilities"
    if _STRONG in map(_for_logits, types):
        return "logits"
    if "unbounded" in kinds:
        return "unbounded"
    return "bounded" if kinds == {"bounded"} else None


def _for_probabilities(tensor: TensorType) -> int:
    if tensor.holds == "probabilities":
        return _STRONG
    if tensor.holds in ("accepted", "logits") or _is_named(_LOGIT_NAME, tensor):
        return _NONE
    if _is_named(_PROBABILITY_NAME, tensor):
        return _WEAK if tensor.holds == "unbounded" else _STRONG
    if tensor.holds == "bounded":
        return _STRONG if tensor.labels else _WEAK
    return _NONE


def _for_logits(tensor: TensorType) -> int:
    if tensor.holds in ("accepted", "probabilities"):
        return _NONE
    if tensor.holds == "logits" or _is_named(_LOGIT_NAME, tensor):
        return _STRONG
    return _WEAK if tensor.holds == "unbounded" else _NONE


def _is_named(pattern: re.Pattern[str], tensor: TensorType) -> bool:
    """By whole words, as in `class_probs`, `logits:0` and `classProbs`, but not `problem`."""
    name = tensor.name.rpartition(".")[2]  # `all` puts the member's name first
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return tensor.datatype in FLOATS and bool(pattern.search(" ".join(words).lower()))
