"""Models that could never load, as far as that shows without downloading or running anything."""

from collections.abc import Collection, Iterator
from pathlib import Path

from ensemble_runtime.spec.manifest import ServiceDocument
from ensemble_runtime.spec.model import Model
from ensemble_runtime.spec.problems import Location, Problem, choices


def file_problems(document: ServiceDocument) -> Iterator[Problem]:
    for at, model in _models(document):
        if model.uri and model.scheme in (None, "file"):
            try:
                yield from _file_problems(at, model, document.path.resolve().parent)
            except (OSError, RuntimeError, ValueError) as error:  # a closed folder, an unknown ~user, a NUL
                yield Problem((*at, "uri"), f"cannot read it: {error}")


def config_map_problems(document: ServiceDocument) -> Iterator[Problem]:
    """A ConfigMap that is not in the file may be in the cluster."""
    for at, model in _models(document):
        name, _, key = (model.uri or "").removeprefix("configmap://").partition("/")
        keys = _keys_of(document, name) if model.scheme == "configmap" else None
        if keys is None:
            continue
        if key and key not in keys:
            yield Problem((*at, "uri"), f"ConfigMap {name!r} has no key {key!r}; {choices(key, keys)}")
        elif not key:
            yield from _entrypoint_problems(at, model, keys)


def code_problems(document: ServiceDocument) -> Iterator[Problem]:
    for at, model in _models(document):
        file, _, name = (model.entrypoint or "predict").rpartition(":")
        if file and not model.uri:
            yield Problem((*at, "entrypoint"), f"there is no `uri` to find {file!r} in; write only {name!r}")


def _models(document: ServiceDocument) -> list[tuple[Location, Model]]:
    return [(("spec", "models", index), model) for index, model in enumerate(document.service.spec.models)]


def _file_problems(at: Location, model: Model, base: Path) -> Iterator[Problem]:
    path = base / Path(_path_in(model.uri or "")).expanduser()
    if not Path(path.anchor).exists():  # a drive or a share on Windows
        yield Problem((*at, "uri"), f"{path} does not exist, and neither does {path.anchor}")
    elif not path.exists():
        nearest = next(parent for parent in path.parents if parent.is_dir())
        names = sorted(found.name for found in nearest.glob("[!.]*"))
        message = f"{path} does not exist. In {nearest}, {choices(path.relative_to(nearest).parts[0], names)}"
        if model.scheme == "file":
            message += ". If the file is in the pod's image, check with --cluster"
        yield Problem((*at, "uri"), message)
    elif path.is_dir() and model.is_python:
        files = [file.relative_to(path).as_posix() for file in path.rglob("*.py")]
        yield from _entrypoint_problems(at, model, files)


def _path_in(uri: str) -> str:
    """On Windows, the slash before the drive of file:///C:/models is no part of the path."""
    path = uri.removeprefix("file://")
    return path[1:] if path.startswith("/") and Path(path[1:]).drive else path


def _entrypoint_problems(at: Location, model: Model, files: Collection[str]) -> Iterator[Problem]:
    """`files` are those of the folder that `uri` names."""
    file = (model.entrypoint or "").rpartition(":")[0]
    sources = sorted(name for name in files if name.endswith(".py") and not name.startswith("."))
    if file and file not in sources:
        yield Problem((*at, "entrypoint"), f"{model.uri} has no {file!r}; {choices(file, sources)}")
    elif model.is_python and not model.code and not file and len(sources) != 1:
        message = f"{model.uri} has {len(sources)} Python files; set `entrypoint` to file.py:name"
        yield Problem((*at, "uri"), message)


def _keys_of(document: ServiceDocument, name: str) -> list[str] | None:
    for other in document.others:
        match other:
            case {"kind": "ConfigMap", "metadata": {"name": found}} if found == name:
                sections = (other.get("data"), other.get("binaryData"))
                return [key for section in sections if isinstance(section, dict) for key in section]
    return None
