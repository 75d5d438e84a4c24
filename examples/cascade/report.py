"""Serve the cascade and the full ensemble, and report each one's accuracy and throughput on held-out digits.

Requests hold 16 digits, and 8 are in flight. The two services take turns, since a machine's speed drifts.
"""

import argparse
import asyncio
import contextlib
import itertools
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ensemble_runtime import AsyncClient

HERE = Path(__file__).parent
ROWS, IN_FLIGHT = 16, 8


@contextlib.contextmanager
def started(manifest: str) -> Iterator[str]:
    command = [sys.executable, "-m", "ensemblectl", "run", HERE / manifest, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield (re.search(r"http://\S+", server.stdout.readline()) or sys.exit(f"{manifest} failed"))[0]
        finally:
            server.send_signal(signal.SIGINT)


async def throughput(client: AsyncClient, model: str, pixels: np.ndarray, seconds: float) -> float:
    """Digits a second, over the held-out set again and again."""
    requests = itertools.cycle(np.split(pixels, range(ROWS, len(pixels), ROWS)))
    start = time.perf_counter()

    async def keep_asking() -> int:
        count = 0
        while time.perf_counter() < start + seconds:
            count += len((await client.infer(model, {"pixels": next(requests)}))["probs"])
        return count

    return sum(await asyncio.gather(*(keep_asking() for _ in range(IN_FLIGHT)))) / (
        time.perf_counter() - start
    )


async def report(cascade_url: str, full_url: str, seconds: float, rounds: int) -> None:
    held_out = np.load(HERE / "artifacts/held_out.npz")
    pixels, digits = held_out["pixels"], held_out["digits"]
    async with AsyncClient(cascade_url) as cascade, AsyncClient(full_url) as full:
        clients = {"small": cascade, "full": full, "cascade": cascade}
        probs = {name: (await c.infer(name, {"pixels": pixels}))["probs"] for name, c in clients.items()}
        rates = [
            {name: await throughput(client, name, pixels, seconds) for name, client in clients.items()}
            for _ in range(rounds)
        ]
    print(f"{len(digits)} held-out digits\n{'':<9}accuracy  digits a second")
    for name in clients:
        accuracy = np.mean(probs[name].argmax(1) == digits)
        print(f"{name:<9}{accuracy:>8.2%}{statistics.median(rate[name] for rate in rates):>17,.0f}")
    passed_on = np.mean(~np.isclose(probs["cascade"], probs["small"], atol=1e-5).all(1))
    ratio = statistics.median(rate["cascade"] / rate["full"] for rate in rates)
    print(
        f"The cascade passed on {passed_on:.0%} of the digits, at {ratio:.1f}x the full ensemble's throughput"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2, help="of load on each service in a round")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with started("ensemble.yaml") as cascade, started("full.yaml") as full:
        asyncio.run(report(cascade, full, options.seconds, options.rounds))


if __name__ == "__main__":
    main()
