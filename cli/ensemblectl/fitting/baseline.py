"""What the original manifest answers on some rows, and how fast. Every change is compared with that."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from ensemble_runtime.errors import ModelError, ServingError
from ensemble_runtime.local.service import Service
from ensemble_runtime.models.devices import cpus_of
from ensemble_runtime.signature import Signature
from ensemble_runtime.tensors import Tensors
from ensemblectl.fitting.sample import Sample
from ensemblectl.fitting.split import Split
from ensemblectl.fitting.trial import Caller, Trial

_SEARCH_SECONDS = 2  # of the original's time, which bounds the rows that each setting is tried on
_TIMED_SECONDS = 0.5  # likewise, for the rows of one round of timing


class Baseline(NamedTuple):
    signature: Signature
    caller: Caller
    search: list[int]
    timed: list[int]  # the first of those
    held_out: list[int]
    answers: dict[int, Tensors]
    errors: dict[int, str]  # of the rows that it failed on, by their numbers in the data
    trial: Trial
    ran_out_of_time: bool  # before it had answered all the held-out rows
    cores: int  # that this process may use


def baseline_of(service: Service, sample: Sample, split: Split, in_flight: int, seconds: float) -> Baseline:
    """`seconds` bounds the time for the held-out rows."""
    caller = Caller(sample.requests, in_flight)
    answers: dict[int, Tensors] = {}
    errors: dict[int, str] = {}

    def answered(rows: Sequence[int], seconds: float) -> list[int]:
        found = caller.answers(service, [row for row in rows if row in sample.requests], seconds)
        for row, answer in found.items():
            if isinstance(answer, ServingError):
                errors[sample.numbers[row]] = str(answer)
            else:
                answers[row] = answer
        return [row for row in found if row in answers]

    started = time.perf_counter()
    search = answered(split.search.tolist(), _SEARCH_SECONDS)
    timed_share = _TIMED_SECONDS / (time.perf_counter() - started)
    end = time.perf_counter() + seconds
    held_out = answered(split.held_out.tolist(), seconds)
    ran_out_of_time = time.perf_counter() >= end
    if not (search and held_out):
        first = "".join(
            f". Row {row}: {error}" for row, error in sorted((sample.errors | errors).items())[:1]
        )
        raise ModelError(f"too few distinct rows of the data were answered{first}")
    timed = search[: max(in_flight, int(len(search) * timed_share))]
    return Baseline(
        signature=service.pod.endpoint(service.name).signature,
        caller=caller,
        search=search,
        timed=timed,
        held_out=held_out,
        answers=answers,
        errors=errors,
        trial=caller.trial(service, timed),
        ran_out_of_time=ran_out_of_time,
        cores=int(cpus_of(service.pod.config)),
    )
