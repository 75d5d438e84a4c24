"""The manifest that is fitted, and the one that is written."""

import codecs
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from ensemble_runtime.errors import InvalidError
from ensemble_runtime.local.config import chosen
from ensemble_runtime.spec.manifest import Manifest, ServiceDocument, read_manifest
from ensemble_runtime.spec.problems import Problem
from ensemble_runtime.spec.service import EnsembleService
from ensemble_runtime.spec.wiring import steps_of
from ensemblectl.data.destination import complete_file
from ensemblectl.fitting.document import with_service
from ensemblectl.fitting.rewrite import with_paths_from

_BYTE_ORDER_MARKS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


class ManifestFile(NamedTuple):
    folder: Path  # where its relative paths start
    text: str
    encoding: str
    manifest: Manifest
    service: EnsembleService  # the one that is fitted
    services: list[dict[str, Any]]  # the data of each, as written

    @property
    def data(self) -> dict[str, Any]:
        return self.services[self.manifest.services.index(self.service)]

    @property
    def calls_another_server(self) -> bool:
        return any(step.remote for step in self.service.spec.steps)

    @property
    def content(self) -> bytes:
        return self.text.encode(self.encoding)

    def steps_loaded_by(self, other: "ManifestFile") -> set[str]:
        """This file's steps whose models the other has too."""
        models = {model.name for model in other.service.spec.models}
        return {step.name for step in steps_of(self.service.spec) if step.model in models}


def open_manifest(path: Path, name: str | None) -> ManifestFile:
    services = []

    def note(document: ServiceDocument) -> list[Problem]:
        services.append(document.data)
        return []

    manifest = read_manifest(path, note)
    content = path.read_bytes()
    encoding = _BYTE_ORDER_MARKS.get(content[:2], "utf-8")
    folder = path.resolve().parent
    return ManifestFile(
        folder, content.decode(encoding), encoding, manifest, chosen(manifest, name), services
    )


def changed(file: ManifestFile, data: dict[str, Any], out: Path) -> ManifestFile:
    """The file with this data for its service, as it would be read from `out`. That is not written yet."""
    folder = out.resolve().parent
    wanted = [
        with_paths_from(data if old is file.data else old, file.folder, folder) for old in file.services
    ]
    for write_out in (False, True):  # anchors stay, unless they would carry a change to other models
        text = file.text
        for old, new in zip(file.services, wanted, strict=True):
            text = text if old == new else with_service(text, old, new, write_out)
        with tempfile.TemporaryDirectory() as scratch:
            draft = Path(scratch, out.name)
            draft.write_bytes(text.encode(file.encoding))
            result = open_manifest(draft, file.service.metadata.name)
        if result.services == wanted and result.manifest.others == file.manifest.others:
            return result._replace(folder=folder)
    raise InvalidError(
        "the manifest cannot be edited without changing something else in it. If an anchor shares "
        "a part of this service with another place, write it out there"
    )


def content_of(path: Path) -> bytes | None:
    """None if there is no such file to read."""
    try:
        return path.read_bytes()
    except OSError:
        return None


def save(path: Path, content: bytes) -> None:
    """All or nothing, since the path may be that of the user's only manifest."""
    with complete_file(path) as partial:
        partial.write_bytes(content)
