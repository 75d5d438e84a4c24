"""Read a serving pod's metrics, and a router's evidence on a canary."""

import asyncio
import contextlib
import functools

import httpx
from pydantic import ValidationError

from ensemble_operator import metrics
from ensemble_operator.canary.comparison import is_sound
from ensemble_operator.measuring import Reading
from ensemble_runtime.spec.split import EVIDENCE_PATH, Evidence

_TIMEOUT_SECONDS = 3
_MOST_BYTES = 4 * 2**20  # a pod runs its owner's code, and may answer with anything


@functools.cache
def _client() -> httpx.AsyncClient:
    """A client that keeps no connection open, so that nobody has to close it."""
    return httpx.AsyncClient(trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


async def read(address: str) -> Reading | None:
    if (text := await text_at(address)) is None:
        return None
    try:
        return Reading.parse(text, asyncio.get_running_loop().time())
    except Exception:  # whatever one pod answers, the operator must go on
        metrics.POLL_ERRORS.inc()
        return None


async def evidence_at(address: str) -> Evidence | None:
    if (text := await text_at(address, EVIDENCE_PATH)) is None:
        return None
    with contextlib.suppress(ValidationError):
        if is_sound(evidence := Evidence.model_validate_json(text)):
            return evidence
    metrics.POLL_ERRORS.inc()
    return None


async def text_at(address: str, path: str = "/metrics") -> str | None:
    try:
        url = f"http://{address}{path}"
        async with (
            asyncio.timeout(_TIMEOUT_SECONDS),
            _client().stream("GET", url, headers={"Accept-Encoding": "identity"}) as response,
        ):
            if (path, response.status_code) == (EVIDENCE_PATH, 404):  # the split has not reached it yet
                return None
            body = bytearray()
            async for chunk in response.raise_for_status().aiter_raw():
                body += chunk
                if len(body) > _MOST_BYTES:
                    raise ValueError("too many metrics")
        return body.decode()
    except Exception:
        metrics.POLL_ERRORS.inc()
        return None
