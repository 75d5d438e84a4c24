"""Serve rows from a loaded manifest, one in each request, to see what it answers and how fast."""

import asyncio
import itertools
import math
import statistics
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from prometheus_client import REGISTRY

from ensemble_runtime.batching.batch import is_caused_by_rows
from ensemble_runtime.errors import ServingError
from ensemble_runtime.local.service import Service, load
from ensemble_runtime.models import devices
from ensemble_runtime.protocol.messages import Request
from ensemble_runtime.requests.endpoint import Endpoint
from ensemble_runtime.tensors import Tensors
from ensemblectl.fitting.costs import REQUEST_SECONDS
from ensemblectl.fitting.decide import LEAST_SAVING
from ensemblectl.fitting.files import ManifestFile
from ensemblectl.fitting.settings import Observed

ROUND_SECONDS = 0.25
_FEWEST_ROUNDS = 3
_MOST_ROUNDS = 6
_ENOUGH_SECONDS = 4  # for all the rounds, where each is long


class Trial(NamedTuple):
    rounds: Sequence[float]  # seconds on the clock for a request, in each. A setting must lower these
    seconds: float  # of compute for a request, which a cascade must lower
    models: Sequence[Observed]


def loaded(file: ManifestFile) -> Service:
    return load(file.manifest, name=file.service.metadata.name, folder=file.folder)


def is_quicker(after: Trial, before: Trial) -> bool:
    return after.seconds * LEAST_SAVING < before.seconds


class Caller(NamedTuple):
    """Keeps so many requests in flight."""

    requests: Mapping[int, Tensors]  # by row
    in_flight: int

    def answers(
        self, service: Service, rows: Sequence[int], seconds: float = math.inf
    ) -> dict[int, Tensors | ServingError]:
        """For the first rows, as many as can be sent in this time."""
        end = time.perf_counter() + seconds
        later = itertools.takewhile(lambda _: time.perf_counter() < end, rows[self.in_flight :])
        endpoint = service.pod.endpoint(service.name)
        answers = service.run(self._send(endpoint, itertools.chain(rows[: self.in_flight], later)))
        return {row: answers[row] for row in rows[: len(answers)]}

    def trial(self, service: Service, rows: Sequence[int]) -> Trial:
        """The service must have answered these rows before, so that its models are warm."""
        endpoint = service.pod.endpoint(service.name)
        busy = _busy_seconds(service)
        rounds: list[tuple[float, float]] = []
        end = time.perf_counter() + _ENOUGH_SECONDS
        while len(rounds) < (_MOST_ROUNDS if time.perf_counter() < end else _FEWEST_ROUNDS):
            rounds.append(service.run(self._round(endpoint, rows)))
        busy = {name: seconds - busy[name] for name, seconds in _busy_seconds(service).items()}
        elapsed = [seconds + REQUEST_SECONDS for seconds, _ in rounds]
        # The CPU time counts every core, and the time on the clock what a GPU or another server does.
        compute = statistics.median(map(max, rounds)) + REQUEST_SECONDS
        return Trial(elapsed, compute, list(_observed(service, busy)))

    async def _round(self, endpoint: Endpoint, rows: Sequence[int]) -> tuple[float, float]:
        """A request's time on the clock and on the CPU. Rows differ in cost, so each is sent as often."""
        cpu_started, started = time.process_time(), time.perf_counter()
        count = 0

        def repeated() -> Iterator[int]:
            nonlocal count
            while count < self.in_flight or time.perf_counter() < started + ROUND_SECONDS:
                count += len(rows)
                yield from rows

        await self._send(endpoint, repeated())
        return (time.perf_counter() - started) / count, (time.process_time() - cpu_started) / count

    async def _send(self, endpoint: Endpoint, rows: Iterable[int]) -> dict[int, Tensors | ServingError]:
        answers: dict[int, Tensors | ServingError] = {}
        rows = iter(rows)

        async def call() -> None:
            for row in rows:
                try:
                    answers[row] = (await endpoint.infer(Request(self.requests[row], {}))).outputs
                except ServingError as error:
                    if not is_caused_by_rows(error):
                        raise error.within(f"with --concurrency {self.in_flight}") from None
                    answers[row] = error

        await asyncio.gather(*(call() for _ in range(self.in_flight)))
        return answers


def _busy_seconds(service: Service) -> dict[str, float]:
    return {
        name: REGISTRY.get_sample_value("ensemble_busy_seconds_total", {"model": name}) or 0.0
        for name in service.pod.runners
    }


def _observed(service: Service, busy: Mapping[str, float]) -> Iterator[Observed]:
    config = service.pod.config
    for model in config.models:
        runner = service.pod.runners[model.name]
        yield Observed(
            model=model,
            device="cpu" if not devices.wants_gpu(model, config) else "cuda" if devices.gpu_count() else None,
            max_rows=runner.max_rows if runner.signature.batched else None,
            can_compile=runner.can_compile,
            is_compiled=runner.is_compiled,
            share=busy[model.name] / (sum(busy.values()) or 1),
        )
