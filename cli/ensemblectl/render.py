"""`ensemblectl render`: print the Kubernetes objects that the operator would make."""

import re
from pathlib import Path

import click
import yaml

from ensemble_operator import children
from ensemble_operator.settings import Settings
from ensemble_runtime.spec.manifest import read_manifest


class _Dumper(yaml.SafeDumper):
    """Quotes the one-letter words that kubectl, unlike PyYAML, reads as booleans."""

    def ignore_aliases(self, data: object) -> bool:
        return True


_Dumper.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile("[yYnN]$"), list("yYnN"))


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--image", default=Settings().image, show_default=True, help="The routers' image.")
@click.option("--runtime-image", default=Settings().runtime_image, show_default=True, help="The models'.")
def render(file: Path, image: str, runtime_image: str) -> None:
    """Print the Kubernetes objects that the operator would make."""
    objects = []
    for service in read_manifest(file).services:
        place = {"namespace": service.metadata.namespace} if service.metadata.namespace else {}
        for child in children.render(service, Settings(image, runtime_image)):
            objects.append({**child, "metadata": {**child["metadata"], **place}})
    click.echo(yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False), nl=False)
