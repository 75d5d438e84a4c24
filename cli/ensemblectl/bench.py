"""`ensemblectl bench`. The work is in `benching/`."""

import contextlib
import os
from pathlib import Path

import click

from ensemblectl.data.file import DataFile
from ensemblectl.data.options import data_argument, json_option, service_argument
from ensemblectl.data.signals import ending_as_ctrl_c


@click.command()
@service_argument
@data_argument
@click.option(
    "-c",
    "--concurrency",
    type=click.IntRange(1, 10_000),
    multiple=True,
    help="Measure with so many connections. Repeatable.  [default: 1, 4, 16, 64 and 256, while that gains]",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0, 600, min_open=True),
    default=3,
    show_default=True,
    help="How long to measure at each concurrency.",
)
@click.option("--rows", type=click.IntRange(1), default=1, show_default=True, help="Rows in each request.")
@click.option("--split", is_flag=True, help="Give each pod and replica a process, as `run --split` does.")
@json_option
def bench(
    file: Path | None,
    url: str | None,
    name: str | None,
    data: DataFile,
    concurrency: tuple[int, ...],
    seconds: float,
    rows: int,
    split: bool,
    as_json: bool,
) -> None:
    """Measure throughput, latency and what limits them.

    FILE is a manifest, and several MODELs are averaged. Either is served on this machine until the measuring
    ends. The requests are the first rows of DATA: CSV, Parquet, JSON Lines, .npz or a folder of files.
    """
    from ensemble_runtime.client import KEY_VARIABLE
    from ensemble_runtime.client.http import Http
    from ensemblectl.benching import ramp, report, server
    from ensemblectl.calling.address import split_url
    from ensemblectl.data.progress import progress
    from ensemblectl.data.reader import Reader
    from ensemblectl.data.target import open_target

    if url and split:
        raise click.UsageError("--split is for a manifest, and not for --url")
    key = os.getenv(KEY_VARIABLE)
    with ending_as_ctrl_c(), contextlib.ExitStack() as held:
        if file:
            url, key = held.enter_context(server.running(file, name, split))
        assert url
        target = held.enter_context(open_target(None, url, key=key))
        http = Http(split_url(url)[0], key, timeout=None, verify=None)
        requests = ramp.requests_of(Reader(data, target.signature, max_rows=rows), http, target.model, rows)
        levels = []
        with progress("Measuring", len(concurrency or ramp.LEVELS), unit="levels") as bar:
            for level in ramp.ramp(http, requests, concurrency, seconds):
                levels.append(level)
                bar.update()
    click.echo(report.as_json(levels, rows) if as_json else report.as_text(levels, rows))
