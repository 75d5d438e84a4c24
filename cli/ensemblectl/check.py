"""`ensemblectl check`."""

from pathlib import Path

import click

from ensemble_runtime.spec.problems import Problem, SpecError


@click.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--cluster", is_flag=True, help="Check for Kubernetes, and not for `run` on this machine.")
def check(files: tuple[Path, ...], cluster: bool) -> None:
    """Validate manifests offline, for CI.

    Exits 1 with the file, line, field and fix of each problem. Nothing is downloaded or run, so datatypes
    and shapes that only an artifact knows are checked later, when the models load.

    Local files must exist. With --cluster they are not looked for, since file:// then means a file in the
    image; the rules of the operator and of the API server are applied instead.
    """
    from ensemble_runtime.spec.manifest import read_manifest
    from ensemblectl.checks.models import code_problems, config_map_problems, file_problems

    checks = [config_map_problems, code_problems]
    if cluster:
        from ensemblectl.checks.cluster import cluster_problems

        checks.append(cluster_problems)
    else:
        checks.append(file_problems)
    problems: list[Problem] = []
    for file in files:
        try:
            names = [service.metadata.name for service in read_manifest(file, *checks).services]
            click.echo(f"{file}: {', '.join(names)} {'is' if len(names) == 1 else 'are'} valid")
        except SpecError as error:
            problems += error.problems
    if problems:
        raise SpecError(problems)
