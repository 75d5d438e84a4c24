"""Sources that are already on disk: a bare path, `file://`, `configmap://` and `pvc://`."""

from pathlib import Path

from ensemble_runtime.errors import LoadError, listed
from ensemble_runtime.models.sources.artifact import belongs
from ensemble_runtime.spec.model import Model
from ensemble_runtime.spec.placement import PodConfig


def find(model: Model, config: PodConfig) -> Path:
    """Links are left unresolved: a ConfigMap's point into a folder that goes away with its next edit."""
    uri = model.uri or ""
    rest = uri.partition("://")[2]
    if model.scheme is None:
        path = Path(config.base or "", Path(uri).expanduser()).absolute()
    elif model.scheme == "file":
        path = Path(rest)
    else:
        name, *inside = rest.split("/")
        if ".." in inside:
            raise LoadError("a path inside a volume cannot have `..` in it")
        volume = Path(config.mounts, model.scheme, name)
        if not volume.is_dir():
            raise LoadError(_unmounted(model.scheme, name, volume, config))
        path = volume.joinpath(*inside)
    if not path.exists():
        nearest = next(parent for parent in path.parents if parent.is_dir())
        names = sorted(entry.name for entry in nearest.iterdir() if belongs(entry.name))
        raise LoadError(f"{path} does not exist; {nearest} holds {listed(names)}")
    if not path.is_file() and not path.is_dir():
        raise LoadError(f"{path} is neither a file nor a folder")
    return path


def _unmounted(scheme: str, name: str, volume: Path, config: PodConfig) -> str:
    if not config.local:
        return f"nothing is mounted at {volume}"
    if scheme == "configmap":
        return f"there is no ConfigMap {name!r}; add it to the manifest's file, or use a path as the `uri`"
    return f"the claim {name!r} exists only in a cluster; use a path as the `uri`"
