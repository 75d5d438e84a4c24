"""The two sources of features: the payment itself, and what a feature store knows of its account."""

import zlib

import aiohttp
import numpy as np

BUCKETS = 16


def prepare(amount: np.ndarray, merchant: np.ndarray) -> np.ndarray:
    buckets = [zlib.crc32(name.lower()) % BUCKETS for name in merchant]
    return np.column_stack([np.log1p(np.abs(amount)), np.eye(BUCKETS)[buckets]]).astype(np.float32)


class Fetcher:
    def __init__(self, url: str) -> None:
        self.url = url

    async def __call__(self, account: np.ndarray) -> np.ndarray:
        async with aiohttp.request("POST", self.url, json=account.tolist(), raise_for_status=True) as reply:
            return np.array(await reply.json(), np.float32).reshape(-1, 3)
