"""`ensemblectl import-triton`. The work is in `triton/`."""

from pathlib import Path

import click


@click.command("import-triton")
@click.argument("folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--model", help="Import only this ensemble or model, with what it calls.")
@click.option("--uri", help="Where pods will find DIR, such as s3://bucket/models or pvc://claim.")
def import_triton(folder: Path, model: str | None, uri: str | None) -> None:
    """Print a manifest for a Triton model repository.

    Each ensemble becomes a service, and so does each model that none of them calls. Whatever is left to do,
    or was not translated, stands in a comment above the service and on standard error.
    """
    from ensemblectl.triton.repository import ModelRepository
    from ensemblectl.triton.service import translate
    from ensemblectl.triton.text import as_yaml

    repository = ModelRepository(folder, uri)
    services = translate(repository, [model] if model else repository.roots())
    click.echo("---\n".join(as_yaml(manifest, notes) for manifest, notes in services), nl=False)
    for note in dict.fromkeys(note for _, notes in services for note in notes):
        click.echo(f"note: {note}", err=True)
