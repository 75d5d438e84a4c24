"""A Triton model repository on disk: a folder for each model, with config.pbtxt and numbered versions."""

from pathlib import Path

from ensemble_runtime.errors import LoadError, listed
from ensemble_runtime.models.triton_repository.folder import CONFIG_FILE, Config, read_config, versions_in


class ModelRepository:
    def __init__(self, folder: Path, uri: str | None) -> None:
        self.folder = folder.resolve()
        self.prefix = uri
        self.names = [
            path.name
            for path in sorted(self.folder.glob("[!.]*/"))
            if (path / CONFIG_FILE).is_file() or versions_in(path)
        ]
        if (folder / CONFIG_FILE).exists() or not self.names:
            raise LoadError(
                f"{folder} is not a model repository; give the folder that holds <model>/{CONFIG_FILE}"
            )

    def roots(self) -> list[str]:
        """What no ensemble calls."""
        called = {step.model_name for n in self.names for step in self.config(n).ensemble_scheduling.step}
        return [name for name in self.names if name not in called] or self.names

    def config(self, name: str) -> Config:
        """A new message each time."""
        if name not in self.names:
            raise LoadError(f"{self.folder} has no model {name!r}; it has {listed(self.names)}")
        return read_config(self.folder / name)

    def uri(self, path: Path) -> str:
        if self.prefix is None:
            return str(path)
        return f"{self.prefix.removesuffix('/')}/{path.relative_to(self.folder).as_posix()}"
