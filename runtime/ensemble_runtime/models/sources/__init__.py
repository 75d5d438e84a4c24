"""Turns a model's `uri` into files on this machine. docs/sources.md describes each scheme."""

import importlib

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.sources import cache, local
from ensemble_runtime.models.sources.artifact import Artifact, check_digest, digest_of
from ensemble_runtime.models.sources.remote import Source, redacted
from ensemble_runtime.spec.model import Model
from ensemble_runtime.spec.placement import PodConfig

__all__ = ["Artifact", "fetch"]

# The module and the class that read each remote scheme, and the extra that brings its library.
_REMOTE = {
    "hf": ("hub", "HubSource", "[huggingface]"),
    "s3": ("bucket", "BucketSource", "[cloud]"),
    "gs": ("bucket", "BucketSource", "[cloud]"),
    "az": ("bucket", "BucketSource", "[cloud]"),
    "https": ("web", "WebSource", ""),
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
    module, class_name, extra = _REMOTE[model.scheme or ""]
    try:
        source: Source = getattr(importlib.import_module(f"{__name__}.{module}"), class_name)(model)
    except ModuleNotFoundError as error:
        raise LoadError(f"{error.name} is missing; run: pip install 'ensemble-serving{extra}'") from None
    return source
