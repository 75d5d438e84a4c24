"""A Triton model repository on disk: a folder for each model, with config.pbtxt and numbered versions."""

from pathlib import Path
from typing import Any

import click
from google.protobuf import text_format

from ensemble_runtime.errors import listed
from ensemble_runtime.protocol.schema import message

_CONFIG = "config.pbtxt"


def read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise click.ClickException(f"cannot read {path}: {cause}") from None


class ModelRepository:
    def __init__(self, folder: Path, uri: str | None) -> None:
        self.folder = folder.resolve()
        self.prefix = uri
        self.names = [
            path.name
            for path in sorted(self.folder.glob("[!.]*/"))
            if (path / _CONFIG).is_file() or self.versions(path.name)
        ]
        if (folder / _CONFIG).exists() or not self.names:
            raise click.ClickException(
                f"{folder} is not a model repository; give the folder that holds <model>/{_CONFIG}"
            )

    def roots(self) -> list[str]:
        """What no ensemble calls."""
        called = {step.model_name for n in self.names for step in self.config(n).ensemble_scheduling.step}
        return [name for name in self.names if name not in called] or self.names

    def config(self, name: str) -> Any:
        """A new ModelConfig each time. Triton needs no file where the artifact describes itself."""
        if name not in self.names:
            raise click.ClickException(f"{self.folder} has no model {name!r}; it has {listed(self.names)}")
        path = self.folder / name / _CONFIG
        config = message("ModelConfig")()
        try:
            return text_format.Parse(read(path), config) if path.exists() else config
        except text_format.ParseError as error:
            raise click.ClickException(f"{path}:{error}") from None

    def versions(self, name: str) -> dict[int, Path]:
        return {int(path.name): path for path in (self.folder / name).glob("*/") if path.name.isdecimal()}

    def uri(self, path: Path) -> str:
        if self.prefix is None:
            return str(path)
        return f"{self.prefix.removesuffix('/')}/{path.relative_to(self.folder).as_posix()}"
