"""`python -m benchmarks.chaos [NAME...]`: run the scenarios, print their figures, and fail if one does."""

import contextlib
import importlib
import io
import sys
import time
import traceback

import click
import yaml

NAMES = ("overload", "faults", "guilty", "bad_input", "fuzz", "soak")


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
def main(names: tuple[str, ...]) -> None:
    failed = []
    for name in names or NAMES:
        started, logs = time.perf_counter(), io.StringIO()
        try:
            with contextlib.redirect_stdout(logs):
                figures = importlib.import_module(f"benchmarks.chaos.{name}").run()
        except Exception:
            failed.append(name)
            click.echo(f"{name} FAILED\n{logs.getvalue()}\n{traceback.format_exc()}")
        else:
            figures["took, s"] = round(time.perf_counter() - started)
            click.echo(yaml.safe_dump({name: figures}, sort_keys=False, width=200))
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


main()
