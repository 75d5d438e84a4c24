"""`ensemblectl fit`."""

import importlib.util
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import click

from ensemblectl.data.file import DataFile
from ensemblectl.data.options import data_argument, json_option, label_option
from ensemblectl.data.signals import ending_as_ctrl_c
from ensemblectl.windows import refuse_windows

if TYPE_CHECKING:
    from ensemblectl.evaluation.record import Task


def _writable(context: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
    if path and not path.resolve().parent.is_dir():
        raise click.BadParameter(f"the folder {path.parent} does not exist")
    if path and path.exists() and not path.is_file():  # such as /dev/null, which would be replaced
        raise click.BadParameter(f"{path} is not a regular file")
    return path


def _max_error(context: click.Context, parameter: click.Parameter, text: str) -> tuple[float, bool]:
    """The size, and whether it is relative."""
    size = click.FloatRange(0, min_open=True)(text.removesuffix("%"), parameter, context)
    return (size / 100, True) if text.endswith("%") else (size, False)


_OUT = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("arguments", nargs=-1, required=True, metavar="FILE | MODEL...", type=click.Path())
@data_argument
@click.option(
    "-o", "--out", required=True, type=_OUT, callback=_writable, help="The new manifest; may be FILE."
)
@label_option
@click.option(
    "--max-disagreement",
    type=click.FloatRange(1e-6, 0.5),
    default=0.005,
    show_default=True,
    help="The share of rows whose answer may differ from the original's.",
)
@click.option(
    "--min-cosine",
    type=click.FloatRange(0, 0.999999),
    help="An embedding differs if its cosine with the original is below this.  [default: 0.98]",
)
@click.option(
    "--max-error",
    metavar="NUMBER",
    default="5%",
    show_default=True,
    callback=_max_error,
    help="A number differs if it moves by more: in its own units, or as a % of its standard deviation.",
)
@click.option(
    "--skip",
    "skipped",
    type=click.Choice(["compile", "batch-size", "precision", "colocation", "replicas"]),
    multiple=True,
    help="Do not try this setting. Repeatable.",
)
@click.option(
    "--time-limit",
    type=click.IntRange(0),
    default=600,
    show_default=True,
    help="Seconds after which no further setting is tried. With 0, none is.",
)
@click.option(
    "-c",
    "--concurrency",
    type=click.IntRange(1, 1024),
    default=64,
    show_default=True,
    help="The requests in flight while speed is measured.",
)
@click.option(
    "--report", type=_OUT, callback=_writable, help="Write the summary and plots to this HTML file."
)
@click.option("--output", metavar="TENSOR", help="The output with the scores, if the service has several.")
@click.option(
    "--task", type=click.Choice(["classification", "regression", "embedding"]), help="Inferred by default."
)
@click.option("--name", help="The service, if FILE has several.")
@json_option
def fit(
    arguments: tuple[str, ...],
    data: DataFile,
    out: Path,
    label: str | None,
    max_disagreement: float,
    min_cosine: float | None,
    max_error: tuple[float, bool],
    skipped: tuple[str, ...],
    time_limit: int,
    concurrency: int,
    report: Path | None,
    output: str | None,
    task: 'Task | Literal["embedding"] | None',
    name: str | None,
    as_json: bool,
) -> None:
    """Write a manifest with the same answers for less compute.

    FILE is a manifest, and several MODELs are averaged. DATA is any sample of real requests.

    For an ensemble, it searches for the cheapest cascade: easy rows are answered by cheap members, and only
    hard ones reach them all. With labels, it first fits the weights. Then, for any service, it tries
    compile, batch sizes, precision, colocation and replicas, and keeps what is faster.

    Where nothing helps, nothing is written. The exit status is 1 if that is for lack of rows.
    """
    refuse_windows("`fit`")
    if importlib.util.find_spec("ruamel") is None:
        raise click.ClickException("`fit` needs ruamel.yaml: pip install 'ensemble-serving[data]'")

    from ensemblectl.local.source import manifest_file

    file = manifest_file(arguments, name)
    models = {Path(argument).resolve() for argument in arguments} - {file.resolve()}
    paths = [path.resolve() for path in (data.path, out, report) if path]
    if len(set(paths)) < len(paths) or (report and report.resolve() == file.resolve()):
        raise click.UsageError("--out and --report must not overwrite DATA or each other, nor --report FILE")
    if models.intersection(paths):
        raise click.UsageError("--out and --report must not overwrite a model")

    from ensemble_runtime.graph.differences import MIN_COSINE
    from ensemblectl.drawing import printable
    from ensemblectl.evaluation.recording import Question
    from ensemblectl.fitting import files, summary
    from ensemblectl.fitting.agreement import MaxError, Tolerances
    from ensemblectl.fitting.results import Results
    from ensemblectl.fitting.work import Wishes, fit_manifest

    question = Question(data, label, output, None if task == "embedding" else task)
    wishes = Wishes(
        tolerances=Tolerances(
            max_disagreement, MIN_COSINE if min_cosine is None else min_cosine, MaxError(*max_error)
        ),
        is_embedding=task == "embedding",
        in_flight=concurrency,
        skipped=skipped,
        seconds=time_limit,
    )
    original = files.open_manifest(file, name)
    earlier = files.content_of(out)
    with ending_as_ctrl_c():
        outcome = fit_manifest(original, question, out, wishes)
    for row, error in list(outcome.errors.items())[:1]:
        message = f"Bad rows left out: {len(outcome.errors):,}. The first is row {row}: {error}"
        click.echo(printable(message), err=True)
    results = Results(original, outcome, max_disagreement)
    if outcome.fitted:
        if files.content_of(out) != earlier:
            raise click.ClickException(f"{out} was changed while `fit` ran, so it is not overwritten")
        files.save(out, outcome.fitted.content)
    if report:
        files.save(report, results.page().encode())

    if as_json:
        click.echo(json.dumps(results.data() | {"written": str(out) if outcome.fitted else None}, indent=2))
    else:
        click.echo(summary.as_text(results.parts()))
        click.echo(
            f"\nWrote {out}" if outcome.fitted else "\nNothing is changed, and no manifest is written."
        )
        if report:
            click.echo(f"Wrote {report}")
    if not outcome.fitted and results.lacks_rows:
        sys.exit(1)
