"""Compress a response only for a caller who chose that, and only where it pays.

Most HTTP libraries send a list of codings without being told to, and zlib is slower than a local network on
real-valued tensors, which hardly shrink. Masks, sparse tensors and text shrink well, and quickly.
"""

import asyncio
import zlib

LEAST_BYTES = 4096
_WINDOW_BITS = {"gzip": 31, "deflate": 15}
_SAMPLES, _SAMPLE_BYTES, _LEAST_RATIO = 4, 1024, 3


def is_accepted(accepted: str) -> bool:
    return accepted.strip().lower() in _WINDOW_BITS


async def compressed(body: bytes, headers: dict[str, str], accepted: str) -> tuple[bytes, dict[str, str]]:
    if len(body) >= LEAST_BYTES and is_accepted(accepted):
        coding = accepted.strip().lower()
        sample = b"".join(body[at : at + _SAMPLE_BYTES] for at in range(0, len(body), len(body) // _SAMPLES))
        if len(zlib.compress(sample, 1)) * _LEAST_RATIO <= len(sample):
            body = await asyncio.to_thread(zlib.compress, body, 1, _WINDOW_BITS[coding])
            return body, headers | {"Content-Encoding": coding}
    return body, headers
