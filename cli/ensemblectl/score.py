"""`ensemblectl score`. The work is in `scoring/`."""

import json
import sys
import time
from pathlib import Path

import click

from ensemblectl.data.file import DataFile
from ensemblectl.data.options import data_argument, json_option, service_argument
from ensemblectl.data.signals import ending_as_ctrl_c

SOME_ROWS_FAILED = 3


@click.command()
@service_argument
@data_argument
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="A .csv, .tsv, .parquet or .jsonl file.",
)
@click.option("--keep", multiple=True, metavar="COLUMN", help="Copy this column to the output. Repeatable.")
@click.option(
    "--top", type=click.IntRange(1), help="How many classes to write.  [default: all up to 20, or else 5]"
)
@json_option
def score(
    file: Path | None,
    url: str | None,
    name: str | None,
    data: DataFile,
    output: Path,
    keep: tuple[str, ...],
    top: int | None,
    as_json: bool,
) -> None:
    """Answer every row of a data file.

    FILE is a manifest, and several MODELs are averaged. DATA is CSV, Parquet, JSON Lines, .npz or a folder
    of files. The output has the same rows in the same order. A bad row gets an error in its place, and the
    exit status is then 3.
    """
    import pyarrow as pa

    from ensemblectl.data.destination import complete_file, refuse_overwriting
    from ensemblectl.data.reader import Reader
    from ensemblectl.data.source import COMPRESSIONS
    from ensemblectl.data.target import open_target
    from ensemblectl.scoring.calls import Scorer
    from ensemblectl.scoring.columns import OutputColumns
    from ensemblectl.scoring.tally import Tally
    from ensemblectl.scoring.writers import writer_for

    write = writer_for(output)
    refuse_overwriting(output, [data.path, *filter(None, [file])])
    tally = Tally()
    with (
        ending_as_ctrl_c(),
        complete_file(output) as partial,
        pa.output_stream(partial, compression=COMPRESSIONS.get(output.suffix.lower())) as stream,
        open_target(file, url, name) as target,
    ):
        started = time.perf_counter()
        reader = Reader(data, target.signature, keep=keep, max_rows=None if target.keeps_rows else 1)
        parts = tally.counted(Scorer(target).scored(reader), reader.total)
        write(stream, parts, OutputColumns(target.signature, top))
        seconds = time.perf_counter() - started
    if as_json:
        result = {"output": str(output), "rows": tally.rows, "failed": tally.failed, "seconds": seconds}
        errors = [{"row": row, "error": error} for row, error in tally.first_errors.items()]
        click.echo(json.dumps(result | {"first_errors": errors, "answered_without": tally.without}))
    else:
        click.echo(f"Wrote {tally.rows:,} rows to {output} in {seconds:.1f} s.")
        if tally.failed:
            click.echo(f"{tally.failed:,} of them failed; the error column says why.")
        for member, rows in tally.without.items():
            click.echo(f"{rows:,} of them were answered without {member}.")
    if tally.failed:
        sys.exit(SOME_ROWS_FAILED)
