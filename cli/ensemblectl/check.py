"""`ensemblectl check`."""

from pathlib import Path

import click

from ensemble_runtime.spec.problems import Problem, SpecError


@click.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path))
def check(files: tuple[Path, ...]) -> None:
    """Validate manifests offline, for CI.

    Exits 1 with the file, line, field and fix of each problem. Nothing is downloaded or run, so datatypes
    and shapes that only an artifact knows are checked later, when the models load.
    """
    from ensemble_runtime.spec.manifest import read_manifest

    problems: list[Problem] = []
    for file in files:
        try:
            names = [service.metadata.name for service in read_manifest(file).services]
            click.echo(f"{file}: {', '.join(names)} {'is' if len(names) == 1 else 'are'} valid")
        except SpecError as error:
            problems += error.problems
    if problems:
        raise SpecError(problems)
