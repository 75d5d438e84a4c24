"""Read a serving pod's metrics, and what else it has on its monitoring port."""

import asyncio
import contextlib

import aiohttp
from pydantic import ValidationError

from ensemble_operator import metrics
from ensemble_operator.canary.comparison import is_sound
from ensemble_operator.measuring import Reading
from ensemble_runtime.spec.split import EVIDENCE_PATH, Evidence

_TIMEOUT_SECONDS = 3
_MOST_BYTES = 4 * 2**20  # a pod runs its owner's code, and may answer with anything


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


async def text_at(
    address: str, path: str = "/metrics", wait: float = 0, counts_errors: bool = True
) -> str | None:
    """`wait` is how long the pod may hold the request before it answers."""
    try:
        async with (
            asyncio.timeout(wait + _TIMEOUT_SECONDS),
            aiohttp.ClientSession(headers={"Accept-Encoding": "identity"}, auto_decompress=False) as session,
            session.get(f"http://{address}{path}", allow_redirects=False) as response,
        ):
            if (path, response.status) == (EVIDENCE_PATH, 404):  # the split has not reached it yet
                return None
            if response.status != 200:
                raise ValueError(f"the pod answers {response.status}")
            body = bytearray()
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > _MOST_BYTES:
                    raise ValueError("too many metrics")
        return body.decode()
    except Exception:
        if counts_errors:
            metrics.POLL_ERRORS.inc()
        return None
