"""Turns a model's `uri` into files on this machine. docs/sources.md describes each scheme."""

import importlib

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.sources import cache, local
from ensemble_runtime.models.sources.artifact import Artifact, check_digest, digest_of
from ensemble_runtime.models.sources.remote import Source, redacted
from ensemble_runtime.spec.model import Model
from ensemble_runtime.spec.placement import PodConfig

__all__ = ["Artifact", "fetch"]

# The module that reads each remote scheme, and the extra that brings its library.
_REMOTE = {
    "hf": ("hub", "[huggingface]"),
    "s3": ("bucket", "[cloud]"),
    "gs": ("bucket", "[cloud]"),
    "az": ("bucket", "[cloud]"),
    "https": ("web", ""),
}


def fetch(model: Model, config: PodConfig) -> Artifact:
    """Blocks until the artifact is here and fits `sha256`. A LoadError gives the address and the cause."""
    uri = model.uri or ""
    try:
        if model.scheme in _REMOTE:
            return cache.download(_source(model), model.sha256)
        path = local.find(model, config)
        return Artifact(path, check_digest(digest_of(path), model.sha256))
    except (LoadError, OSError) as error:
        # Not chained, because a library's own error may quote a signed address.
        raise LoadError(f"{redacted(uri, uri)}: {redacted(str(error), uri)}") from None


def _source(model: Model) -> Source:
    module, extra = _REMOTE[model.scheme or ""]
    try:
        source: Source = importlib.import_module(f"{__name__}.{module}").Reader(model)
    except ModuleNotFoundError as error:
        raise LoadError(f"{error.name} is missing; run: pip install 'ensemble-serving{extra}'") from None
    return source
