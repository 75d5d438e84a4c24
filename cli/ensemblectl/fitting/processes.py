"""Measure a manifest under `run --split`, where each replica is a process, with the load of `bench`."""

import asyncio
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click

from ensemble_runtime.client.event_loop import new_event_loop
from ensemble_runtime.client.http import Http, HttpRequest
from ensemble_runtime.errors import ModelError
from ensemble_runtime.protocol.messages import Request
from ensemble_runtime.tensors import Tensors
from ensemblectl.benching import server
from ensemblectl.benching.load import Generator, Turn, on_the_wire
from ensemblectl.fitting.files import ManifestFile, changed
from ensemblectl.fitting.rewrite import Data

ROUND_SECONDS = 0.6
_ROUNDS = 6
_WARM_UP_ROUNDS = 2
_LOG_LINES = 3  # that are shown of a server that did not start


def rounds_of(file: ManifestFile, data: Data, requests: Sequence[Tensors], in_flight: int) -> list[float]:
    """The seconds between answers, in each round. Raises ModelError if the server or any request fails."""
    name = file.service.metadata.name
    with (
        tempfile.TemporaryDirectory(prefix="ensemblectl-") as folder,
        tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log,
    ):
        path = Path(folder, "trial.yaml")
        path.write_bytes(changed(file, data, path).content)
        try:
            with server.running(path, name, split=True, log=log) as (url, key):
                turns = _turns(Http(url, key, timeout=None, verify=None), name, requests, in_flight)
        except click.ClickException as failure:
            log.seek(0)
            raise ModelError(
                f"{failure.message}: {' '.join(log.read().splitlines()[-_LOG_LINES:])}"
            ) from None
    if error := next((turn.first_error for turn in turns if turn.failed), None):
        raise ModelError(f"a request got {error}")
    return [turn.seconds / len(turn.latencies) for turn in turns]


def _turns(http: Http, model: str, requests: Sequence[Tensors], in_flight: int) -> list[Turn]:
    wire = [on_the_wire(http, http.pack(model, Request(inputs, {}), {})) for inputs in requests]
    generator = Generator(http.addressed(HttpRequest("GET", "/"))[0], wire)
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        runner.run(generator.run(in_flight, ROUND_SECONDS * _WARM_UP_ROUNDS))
        return [runner.run(generator.run(in_flight, ROUND_SECONDS)) for _ in range(_ROUNDS)]
