"""The arguments and options that the commands which read data share."""

import codecs
import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ensemblectl.data.file import DataFile
from ensemblectl.windows import refuse_windows

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON, for scripts.")
label_option = click.option(
    "--label",
    metavar="COLUMN",
    help="The right answers. Those of a folder are its subfolders, unless you give --label ''.",
)


def data_argument(command: Callable[..., None]) -> Callable[..., None]:
    """Adds DATA and the options that say how it is written. The command gets one DataFile, as `data`."""

    @click.argument("data", type=click.Path(path_type=Path))
    @click.option("--encoding", default="utf-8", show_default=True, help="That of a CSV or JSON Lines file.")
    @click.option("--decimal-comma", is_flag=True, help="The CSV writes one and a half as 1,5.")
    @functools.wraps(command)
    def with_data(data: Path, encoding: str, decimal_comma: bool, **others: Any) -> None:
        if importlib.util.find_spec("pyarrow") is None:
            raise click.ClickException("reading data needs pyarrow: pip install 'ensemble-serving[data]'")
        try:
            codecs.lookup(encoding)
        except LookupError:
            raise click.BadParameter(f"{encoding!r} is unknown", param_hint="--encoding") from None
        command(data=DataFile(data, encoding, decimal_comma), **others)

    return with_data


def service_argument(command: Callable[..., None]) -> Callable[..., None]:
    """Adds FILE, or models or `--url` in its place, and `--name`. It goes above `data_argument`."""

    @click.argument("files", nargs=-1, metavar="[FILE | MODEL...]", type=click.Path())
    @click.option("--url", help="Call this running service, in place of FILE. Its key is $ENSEMBLE_KEY.")
    @click.option("--name", help="Which EnsembleService to use, where the file has several.")
    @functools.wraps(command)
    def with_service(files: tuple[str, ...], url: str | None, name: str | None, **others: Any) -> None:
        from ensemblectl.local.source import manifest_file

        if bool(files) == bool(url):
            raise click.UsageError("give a manifest or models and the data, or else --url and the data")
        file = None
        if files:
            refuse_windows("Loading a manifest's models")
            file = manifest_file(files, name)
        command(file=file, url=url, name=name, **others)

    return with_service
