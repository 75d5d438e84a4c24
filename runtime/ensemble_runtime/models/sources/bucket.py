"""`s3://`, `gs://` and `az://`: an object, or all the objects under a prefix."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from obstore import exceptions, store

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.sources.artifact import belongs
from ensemble_runtime.models.sources.remote import Listing, TransientError, save
from ensemble_runtime.spec.model import Model

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import ClientConfig

# obstore's default of 30 s covers the whole body, which no large model would meet. Plain HTTP is used only
# where the environment names such an endpoint, as with the clouds' own tools.
_CLIENT: "ClientConfig" = {"timeout": "24h", "read_timeout": "60s", "allow_http": True}


class BucketSource:
    selection = ""

    def __init__(self, model: Model) -> None:
        self.uri = model.uri or ""
        bucket, _, self._key = self.uri.partition("://")[2].partition("/")
        self._bucket = f"{model.scheme}://{bucket}"

    @contextmanager
    def look(self) -> Iterator[Listing]:
        try:
            bucket = store.from_url(
                self._bucket,
                client_options=_CLIENT,
                retry_config={"max_retries": 5},
            )
            objects, entry = self._objects(bucket)
            tags = {name: meta["e_tag"] for name, meta in sorted(objects.items())}
            files = {name: partial(_save, bucket, meta) for name, meta in objects.items()}
            yield Listing(str(tags) if all(tags.values()) else None, files, entry)
        except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError) as error:
            raise LoadError(f"access is denied; check the pod's credentials ({_cause(error)})") from None
        except (exceptions.BaseError, ValueError) as error:  # obstore has retried what is worth it
            raise LoadError(_cause(error)) from None

    def _objects(self, bucket: store.ObjectStore) -> tuple[dict[str, "ObjectMeta"], str]:
        """The objects by their names in the artifact, and the name of the one that is all of it."""
        prefix = self._key.rstrip("/")
        if prefix and prefix == self._key:
            # Asked first, so that one object needs no right to list. An empty one may stand for a folder.
            with suppress(FileNotFoundError):
                if (meta := bucket.head(prefix))["size"]:
                    name = prefix.rpartition("/")[2]
                    return {name: meta}, name
        listed = {meta["path"][len(prefix) :].lstrip("/"): meta for meta in bucket.list(prefix).collect()}
        folders = {str(parent) for name in listed for parent in Path(name).parents}
        objects = {
            name: meta for name, meta in listed.items() if name and name not in folders and belongs(name)
        }
        if not objects:
            raise LoadError("the object is missing or empty, and there is none under it as a prefix")
        return objects, ""


def _save(bucket: store.ObjectStore, meta: "ObjectMeta", to: Path) -> None:
    try:
        body = bucket.get(meta["path"], options={"if_match": meta["e_tag"]} if meta["e_tag"] else {})
        save(body.stream(2**20), meta["size"], to)
    except FileNotFoundError as error:
        if meta["size"]:  # else it marks an empty folder, and was listed without its final slash
            raise TransientError(_cause(error)) from None
    except (exceptions.PreconditionError, exceptions.GenericError) as error:  # replaced, or cut off
        raise TransientError(_cause(error)) from None


def _cause(error: Exception) -> str:
    return " ".join(str(error).partition("Debug source:")[0].split())
