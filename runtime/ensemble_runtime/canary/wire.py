"""A group of requests, and its outcomes, as the tensors of one call over an ordinary link.

To the link, a candidate is a pod with one model. What is not a tensor travels as MessagePack in one more.
"""

from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from ensemble_runtime.canary.work import Outcome, Work
from ensemble_runtime.errors import InvalidError, ModelError, ServingError
from ensemble_runtime.requests.options import Options, Timeout
from ensemble_runtime.servable import Call
from ensemble_runtime.tensors import Array, Tensors

MODEL = "(candidate)"
_HEAD = "head"  # the name of every other tensor has a slash


class _Asked(msgspec.Struct):
    name: str
    outputs: tuple[str, ...] | None
    classes: tuple[tuple[str, int], ...]
    timeout: Timeout


class _Answered(msgspec.Struct):
    places: list[int]
    seconds: float
    missing: list[str]
    tokens: list[int | None] | None


_ASKED = msgspec.msgpack.Decoder(_Asked)
_ANSWERED = msgspec.msgpack.Decoder(list[_Answered])


def pack_work(work: Work) -> tuple[Tensors, Call]:
    asked = _Asked(work.name, work.options.outputs, work.options.classes, work.timeout)
    call = Call(work.deadline, work.options.priority, span=work.span, requests=work.requests)
    return {_HEAD: _encoded(asked), **_named(0, work.inputs)}, call


def unpack_work(tensors: Tensors, call: Call) -> Work:
    asked = _ASKED.decode(tensors[_HEAD].data)
    options = Options(asked.outputs, asked.classes, call.priority)
    return Work(
        asked.name, _part(0, tensors), call.requests, options, asked.timeout, call.deadline, call.span
    )


def pack_outcomes(outcomes: Sequence[Outcome], call: Call) -> Tensors:
    """The errors go in the call's `failures`."""
    tensors: Tensors = {}
    heads: list[_Answered] = []
    for places, result, seconds, missing, tokens in outcomes:
        if isinstance(result, ServingError):
            call.failures.update(dict.fromkeys(places, result))
        else:
            tensors |= _named(len(heads), result)
            heads.append(_Answered(list(places), seconds, list(missing), tokens))
    return {_HEAD: _encoded(heads), **tensors}


def unpack_outcomes(tensors: Tensors, failures: Mapping[int, ServingError]) -> list[Outcome]:
    outcomes = [
        Outcome(head.places, _part(index, tensors), head.seconds, head.missing, head.tokens)
        for index, head in enumerate(_ANSWERED.decode(tensors[_HEAD].data))
    ]
    for place, error in failures.items():
        error.is_of_step = isinstance(error, InvalidError | ModelError)
        outcomes.append(Outcome([place], error))
    return outcomes


def _encoded(head: object) -> Array:
    return np.frombuffer(msgspec.msgpack.encode(head), np.uint8)


def _named(index: int, tensors: Tensors) -> Tensors:
    return {f"{index}/{name}": array for name, array in tensors.items()}


def _part(index: int, tensors: Tensors) -> Tensors:
    prefix = f"{index}/"
    return {name.removeprefix(prefix): array for name, array in tensors.items() if name.startswith(prefix)}
