"""The checks that keep a web page from using its visitor's local server."""

import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

from ensemble_runtime.errors import ForbiddenError


def is_loopback(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return host is not None and (host == "localhost" or host.endswith(".localhost"))


class Access:
    def __init__(self, host: str | None) -> None:
        self._loopback = is_loopback(host)
        self._known_host: str | None = None

    def check_caller(self, headers: Mapping[str, str]) -> None:
        """For every route, the open ones too."""
        host = headers.get("host")
        if self._loopback and host != self._known_host:
            # A page can point its own domain at 127.0.0.1, and is then of the same origin.
            if host is not None and not is_loopback(_hostname(host)):
                raise ForbiddenError("this server answers to localhost only; see `ensemblectl run --host`")
            self._known_host = host
        origin = headers.get("origin")
        if origin is not None and not _is_same_origin(origin, headers):
            raise ForbiddenError("a web page of another origin may not call this server")


def _is_same_origin(origin: str, headers: Mapping[str, str]) -> bool:
    """A proxy may have rewritten `Host`, as nginx does by default, so the browser's own word counts too."""
    return (
        origin.partition("://")[2] in (headers.get("host"), headers.get("x-forwarded-host"))
        # No script can set this. Browsers send it only to HTTPS and loopback addresses.
        or headers.get("sec-fetch-site") == "same-origin"
        # Our page sets this. Another origin's page would need a CORS preflight to, and that is refused.
        or headers.get("ensemble-page-origin") == origin
    )


def _hostname(host: str) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None
