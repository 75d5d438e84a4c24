"""What a command was asked to serve: a manifest's file, or models without one."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click

from ensemble_runtime.local.config import chosen
from ensemble_runtime.spec.manifest import Manifest, read_manifest
from ensemble_runtime.spec.parse import parse_written
from ensemblectl.local.models import is_manifest, manifest_of
from ensemblectl.manifest_text import as_yaml


@dataclass(frozen=True)
class Source:
    origin: Path | Manifest
    name: str | None = None

    @property
    def file(self) -> Path | None:
        return self.origin if isinstance(self.origin, Path) else None

    @property
    def folder(self) -> Path:
        """Where relative paths start."""
        return self.file.resolve().parent if self.file else Path.cwd()

    def read(self) -> Manifest:
        """With the one service to serve."""
        manifest = read_manifest(self.origin) if isinstance(self.origin, Path) else self.origin
        return Manifest([chosen(manifest, self.name)], manifest.others)


def source_of(
    arguments: Sequence[str], name: str | None, inputs: Sequence[str], outputs: Sequence[str]
) -> Source:
    if len(arguments) > 1 or not is_manifest(arguments[0]):
        return Source(Manifest([parse_written(manifest_of(arguments, name, inputs, outputs))], []))
    if inputs or outputs:
        raise click.UsageError("--input and --output are for a MODEL; a manifest lists tensors itself")
    return Source(Path(arguments[0]), name)


def manifest_file(arguments: Sequence[str], name: str | None) -> Path:
    """The manifest that was given. For models, one is written, and removed when the command ends."""
    if len(arguments) == 1 and is_manifest(arguments[0]):
        return Path(arguments[0])
    for argument in arguments:
        if argument.endswith(".py") or ".py:" in argument:
            raise click.UsageError(f"{argument} is Python, so it needs a manifest; see `ensemblectl init -h`")
    text = as_yaml(manifest_of(arguments, name, inputs=[], outputs=[]), notes=[])
    folder = click.get_current_context().with_resource(tempfile.TemporaryDirectory(prefix="ensemblectl-"))
    file = Path(folder, "service.yaml")
    file.write_text(text, encoding="utf-8")
    return file
