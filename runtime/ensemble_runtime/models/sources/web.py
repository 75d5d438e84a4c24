"""`https://`: one file. A user and password in the address become basic authentication."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import httpx

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.sources.remote import Listing, TransientError, redact_log, refusal, save
from ensemble_runtime.spec.model import Model

redact_log("httpx")


class WebSource:
    selection = ""

    def __init__(self, model: Model) -> None:
        self.uri = model.uri or ""
        self._pinned = bool(model.sha256)

    @contextmanager
    def look(self) -> Iterator[Listing]:
        """A GET, whose body is read only if it is needed: a signed address allows no HEAD."""
        client = httpx.Client(
            headers={"Accept-Encoding": "identity"},
            follow_redirects=True,
            timeout=30,
            event_hooks={"request": [_refuse_plain_http]},
        )
        try:
            with client, client.stream("GET", self.uri) as response:
                yield self._listing(response)
        except httpx.InvalidURL:
            raise LoadError("not a valid address; percent-encode the special characters in it") from None
        except httpx.HTTPError as error:
            final = isinstance(error, httpx.TooManyRedirects) or "CERTIFICATE_VERIFY_FAILED" in str(error)
            raise (LoadError if final else TransientError)(f"{type(error).__name__}: {error}") from None

    def _listing(self, response: httpx.Response) -> Listing:
        status = response.status_code
        headers = response.headers
        if status != 200:
            raise refusal(f"the server answered {status} {response.reason_phrase}", status, headers)
        size = int(headers["Content-Length"]) if "Content-Length" in headers else None
        if size is None and "Transfer-Encoding" not in headers and not self._pinned:
            raise LoadError("the server gives no length, so a cut download would look whole; set `sha256`")
        # Only a strong ETag promises the same bytes; retrained weights may keep their size and date.
        tag = headers.get("ETag", "W/")
        name = httpx.URL(self.uri).path.rpartition("/")[2]
        return Listing(
            None if tag.startswith("W/") else tag, {name: partial(save, response.iter_bytes(), size)}, name
        )


def _refuse_plain_http(request: httpx.Request) -> None:
    if request.url.scheme != "https":
        raise LoadError(f"it redirects to {request.url}, which is not encrypted")
