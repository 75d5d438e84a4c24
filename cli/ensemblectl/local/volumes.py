"""Write the ConfigMaps and the Secret of a manifest file where a pod would find them mounted."""

import base64
import os
import re
import secrets
from pathlib import Path
from typing import Any

import click

from ensemble_runtime.client import KEY_VARIABLE
from ensemble_runtime.spec.service import EnsembleService

_FILE_NAME = re.compile(r"(?!\.\.|\.$)[-._a-zA-Z0-9]+")  # what Kubernetes allows


def write_config_maps(documents: list[dict[str, Any]], folder: Path) -> Path:
    for document in documents:
        if document.get("kind") == "ConfigMap":
            _write(document, folder / "configmap", text="data", encoded="binaryData")
    return folder


def write_keys(service: EnsembleService, documents: list[dict[str, Any]], folder: Path) -> str | None:
    """A service with `auth` is never served without it: where the file has no Secret, a key is made."""
    if service.spec.auth is None:
        return None
    name = service.spec.auth.secret_name
    for document in documents:
        if document.get("kind") == "Secret" and _name(document) == name:
            return str(_write(document, folder / "secret", text="stringData", encoded="data"))
    key = os.getenv(KEY_VARIABLE)
    if not key:
        key = secrets.token_urlsafe(24)
        click.echo(
            f"The file has no Secret {name!r}. The key for this run:\n  export {KEY_VARIABLE}={key}", err=True
        )
    made = {"metadata": {"name": "made"}, "stringData": {"key": key}}
    return str(_write(made, folder / "secret", text="stringData", encoded="data"))


def _name(document: dict[str, Any]) -> str:
    metadata = document.get("metadata")
    return str(metadata.get("name", "")) if isinstance(metadata, dict) else ""


def _write(document: dict[str, Any], parent: Path, text: str, encoded: str) -> Path:
    name = _name(document)
    try:
        files = {key: base64.b64decode(value) for key, value in (document.get(encoded) or {}).items()}
        files |= {key: value.encode() for key, value in (document.get(text) or {}).items()}
    except (AttributeError, TypeError, ValueError):
        message = f"`{text}` must map keys to text, and `{encoded}` to base64"
        raise click.ClickException(f"{document['kind']} {name!r}: {message}") from None
    for part in (name, *files):
        if not _FILE_NAME.fullmatch(part):
            raise click.ClickException(f"{document['kind']} {name!r}: {part!r} is not a valid name or key")
    (parent / name).mkdir(parents=True, exist_ok=True)
    for key, content in files.items():
        (parent / name / key).write_bytes(content)
    return parent / name
