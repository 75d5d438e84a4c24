"""`hf://org/name[@revision]`: the files of a Hugging Face repository that the model needs, and no others.

They are kept in huggingface_hub's own cache, which other programs share, and linked from ours.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath

import huggingface_hub as hub
from huggingface_hub import errors

from ensemble_runtime.errors import LoadError, listed
from ensemble_runtime.models.sources.artifact import belongs
from ensemble_runtime.models.sources.remote import Listing, TransientError, is_transient, redact_log
from ensemble_runtime.spec.model import Model

_ONE_FILE = {
    "onnx": (".onnx",),
    "pt2": (".pt2",),
    "keras": (".keras",),
    "torchscript": (".pt", ".pth", ".ts"),
}
_WEIGHTS = (
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?",
    r"pytorch_model(-\d+-of-\d+)?\.bin(\.index\.json)?",
)
_SETTINGS = (".json", ".txt", ".model", ".spm", ".codes", ".tiktoken", ".jinja", ".py")
# The copies of a transformers model that a repository keeps for other runtimes.
_COPIES = r"(onnx|openvino|coreml)/.*|(pytorch|tf|flax|rust)_model\b.*|model\.(onnx|tflite)"

redact_log("httpx2")


class Reader:
    def __init__(self, model: Model) -> None:
        self.uri = model.uri or ""
        self.selection = "python" if model.is_python else model.format or ""
        self._repository, _, revision = self.uri.removeprefix("hf://").partition("@")
        self._revision = revision or None

    @contextmanager
    def look(self) -> Iterator[Listing]:
        with _translated():
            if hub.is_offline_mode():
                snapshot = Path(
                    hub.snapshot_download(self._repository, revision=self._revision, allow_patterns=[])
                )
                commit = snapshot.name
                names = [str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()]
            else:
                info = hub.model_info(self._repository, revision=self._revision, timeout=30)
                commit, names = str(info.sha), [file.rfilename for file in info.siblings or ()]
        needed, entry = choose(sorted(filter(belongs, names)), self.selection)
        files, afresh = (
            {name: partial(self._link, commit, name, force) for name in needed} for force in (False, True)
        )
        yield Listing(f"{commit} {needed}", files, entry, afresh)

    def _link(self, commit: str, name: str, force: bool, to: Path) -> None:
        if force and hub.is_offline_mode():
            raise LoadError("the hub's cache has a damaged copy; unset HF_HUB_OFFLINE to fetch it again")
        with _translated():
            # Asked for by the revision's name, which the hub's cache then remembers for use offline.
            path = Path(
                hub.hf_hub_download(self._repository, name, revision=self._revision, force_download=force)
            )
        if commit not in path.parts:
            raise TransientError("the repository changed during the download")
        to.symlink_to(path.resolve())


def choose(names: list[str], format: str) -> tuple[list[str], str]:
    """The files to take, and the one that is the artifact, unless they all are.

    The weights come last, so that offline their presence shows that the rest arrived.
    """
    weights = next(filter(None, ([n for n in names if re.fullmatch(kind, n)] for kind in _WEIGHTS)), [])
    rest = [name for name in names if name not in weights and not re.fullmatch(_COPIES, name)]
    if format == "python":  # code may read anything
        return (rest + weights if weights else names), ""
    if format in ("", "huggingface") and weights and "config.json" in names:
        return [name for name in rest if name.endswith(_SETTINGS)] + weights, ""
    if format == "huggingface":
        raise LoadError(f"there is no config.json with weights for transformers among {listed(names)}")

    suffixes = _ONE_FILE[format] if format else (".onnx", ".pt2", ".keras")
    found = [name for name in names if name.endswith(suffixes)]
    if len(found) > 1:
        found = [name for name in found if PurePosixPath(name).stem == "model"] or found
    if not found:
        what = f"{format} file" if format else "model in a known format"
        raise LoadError(f"there is no {what} among {listed(names)}")
    if len(found) > 1:
        raise LoadError(
            f"it could be any of {listed(found)}; set `format`, or give one file's https:// address"
        )
    # A large ONNX graph keeps its weights beside it, as model.onnx_data or model.onnx.data.
    return [name for name in names if re.fullmatch(rf"{re.escape(found[0])}([._]data.*)?", name)], found[0]


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise LoadError("the repository is gated; accept its terms on the hub, and set HF_TOKEN") from None
    except errors.RepositoryNotFoundError:
        raise LoadError("there is no such repository; if it is private, set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise LoadError("the repository has no such revision") from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        raise (TransientError if is_transient(status) else LoadError)(f"the hub answered {status}") from None
    except Exception as error:  # the hub's HTTP library, and so its errors, differ from version to version
        final = hub.is_offline_mode() or isinstance(error, ValueError | PermissionError)
        raise (LoadError if final else TransientError)(f"{type(error).__name__}: {error}") from None
