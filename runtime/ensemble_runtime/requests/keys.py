"""Bearer keys, from a folder that may change at any time, such as a mounted Secret."""

import contextlib
import hashlib
import logging
import time
from pathlib import Path

from ensemble_runtime.errors import UnauthorizedError

log = logging.getLogger(__name__)

_FRESH_SECONDS = 1.0


class Keys:
    """With no folder, every caller is let in. With a folder that holds no key, none is."""

    def __init__(self, folder: str | None) -> None:
        self.required = bool(folder)
        self._folder = Path(folder) if folder else None
        self._keys: dict[bytes, str] = {}  # by digest, so that the time of a look-up tells nothing of a key
        self._refused: set[Path] = set()
        self._stale_at = 0.0

    def check(self, authorization: str | None) -> None:
        if not self.accepts(authorization):
            raise UnauthorizedError("a valid key is needed, in the header `Authorization: Bearer <key>`")

    def accepts(self, authorization: str | None) -> bool:
        if self._folder is None:
            return True
        scheme, _, key = (authorization or "").partition(" ")
        return scheme.lower() == "bearer" and _digest(key.strip()) in self._current(self._folder)

    def credentials(self) -> list[dict[str, str]]:
        """The headers to try, in turn, on another pod of this service."""
        if self._folder is None:
            return [{}]
        return [{"Authorization": f"Bearer {key}"} for key in self._current(self._folder).values()]

    def _current(self, folder: Path) -> dict[bytes, str]:
        if time.monotonic() >= self._stale_at:
            self._stale_at = time.monotonic() + _FRESH_SECONDS
            # The kubelet may be swapping the files: then the keys stand until the next look.
            with contextlib.suppress(OSError):
                files = [file for file in sorted(folder.iterdir()) if file.is_file()]
                self._keys = {_digest(key): key for file in files for key in self._keys_in(file)}
        return self._keys

    def _keys_in(self, file: Path) -> list[str]:
        """One a line. Random bytes hold line ends too, and the scraps between them would be easy to guess."""
        keys = [key for line in file.read_text("utf-8-sig", "replace").split("\n") if (key := line.strip())]
        if all(key.isascii() and key.isprintable() for key in keys):
            return keys
        if file not in self._refused:
            self._refused.add(file)
            log.warning("the Secret's entry %r is not used: keys are printable ASCII, one a line", file.name)
        return []


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
