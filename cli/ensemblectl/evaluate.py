"""`ensemblectl evaluate`. The work is in `evaluation/`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ensemblectl.data.file import DataFile
from ensemblectl.data.options import data_argument, json_option, label_option, service_argument
from ensemblectl.score import SOME_ROWS_FAILED
from ensemblectl.windows import refuse_windows

if TYPE_CHECKING:
    from ensemblectl.evaluation.record import Task
    from ensemblectl.evaluation.recording import Question, Recording


@click.command()
@service_argument
@data_argument
@label_option
@click.option("--against", metavar="OTHER", help="Compare with this manifest, model or service's URL.")
@click.option(
    "--measure",
    "measure_name",
    type=click.Choice(["accuracy", "auc", "log-loss", "rmse", "mae"]),
    help="[default: accuracy, or rmse for a regression]",
)
@click.option("--output", metavar="TENSOR", help="Which output to judge, where the service has several.")
@click.option(
    "--task",
    type=click.Choice(["classification", "regression"]),
    help="By default it follows from the output and the labels.",
)
@json_option
def evaluate(
    file: Path | None,
    url: str | None,
    name: str | None,
    data: DataFile,
    label: str | None,
    against: str | None,
    measure_name: str | None,
    output: str | None,
    task: "Task | None",
    as_json: bool,
) -> None:
    """Show each member's quality, cost and worth.

    FILE is a manifest, and several MODELs are averaged. DATA is CSV, Parquet, JSON Lines, .npz or a folder
    of files, which the models were not trained on. Without labels, members are compared with the ensemble.
    Bad rows are listed and left out, and the exit status is then 3.
    """
    from ensemblectl.evaluation import text
    from ensemblectl.evaluation.findings import compare, findings_of
    from ensemblectl.evaluation.measures import measure_for
    from ensemblectl.evaluation.recording import Question
    from ensemblectl.local.source import manifest_file

    question = Question(data, label=label, output=output, task=task)
    is_url = against is not None and against.lower().startswith(("http://", "https://"))
    other_file = None
    if against and not is_url:
        refuse_windows("--against with a manifest")
        if "://" not in against and not Path(against).exists():  # before the long work
            raise click.BadParameter(f"there is no file {against}", param_hint="--against")
        other_file = manifest_file([against], name)
    this = _recorded(file, url, name, question)
    measure = measure_for(this.record, measure_name)
    comparison = None
    if against:
        other = _recorded(other_file, against if is_url else None, name, question)
        this, other = this.shared_with(other), other.shared_with(this)
        comparison = compare(this.record, other.record, this.rows, measure)
    found = findings_of(this.record, measure)

    if as_json:
        record = this.record
        head = {"service": this.name, "output": record.type.name, "task": record.task, "rows": len(record)}
        bad_rows = [{"row": row, "error": error} for row, error in this.errors.items()]
        tail = {"against": _plain(comparison), "bad_rows": bad_rows}
        click.echo(json.dumps({**head, "measure": measure.name, **_plain(found), **tail}))
    else:
        click.echo(f"{this.name} on {len(this.record):,} rows of {data.path}\n")
        click.echo(text.findings_text(this.record, measure, found))
        if against and comparison:
            as_typed = url or " + ".join(click.get_current_context().params["files"])
            click.echo(f"\n{text.comparison_text((as_typed, against), measure, found, comparison)}")
        if this.errors:
            click.echo(f"\n{text.bad_rows_text(this.errors)}", err=True)
    if this.errors:
        sys.exit(SOME_ROWS_FAILED)


def _recorded(file: Path | None, url: str | None, name: str | None, question: "Question") -> "Recording":
    from ensemble_runtime import load
    from ensemblectl.data.target import open_target
    from ensemblectl.evaluation.recording import record_of, served_record_of

    if file:
        with load(file, name=name) as service:
            return record_of(service, question)
    with open_target(None, url) as target:
        return served_record_of(target, question)


def _plain(value: Any) -> Any:
    """Records as dicts, for JSON."""
    if isinstance(value, list):
        return [_plain(each) for each in value]
    fields = value._asdict() if hasattr(value, "_asdict") else getattr(value, "__dict__", None)
    return value if fields is None else {name: _plain(each) for name, each in fields.items()}
