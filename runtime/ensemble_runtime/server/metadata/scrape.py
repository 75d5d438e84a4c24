"""The metrics of a router's model replicas: for its page, and for its own /metrics on a laptop."""

import asyncio
import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import aiohttp
from prometheus_client import REGISTRY, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from ensemble_runtime.server.pod import Pod

_PATIENCE = aiohttp.ClientTimeout(total=2)


async def scrape(addresses: Iterable[str], prefixes: tuple[str, ...]) -> dict[str, list[Metric]]:
    """By address, for those that answer. Parsing is slow, so only lines with these prefixes are read."""
    found: dict[str, list[Metric]] = {}

    async def fetch(address: str) -> None:
        async with session.get(f"http://{address}/metrics", raise_for_status=True) as reply:
            lines = [line for line in (await reply.text()).split("\n") if line.startswith(prefixes)]
        found[address] = list(text_string_to_metric_families("\n".join(lines)))

    async with aiohttp.ClientSession(timeout=_PATIENCE) as session:
        await asyncio.gather(*map(fetch, addresses), return_exceptions=True)
    return found


async def everything(pod: Pod) -> Collector:
    """Under `run --split` no Prometheus finds the model processes, so the router repeats their metrics.

    In a cluster it must not: each pod is scraped, and every sum would count twice.
    """
    if not (pod.config.local and pod.config.links):
        return REGISTRY
    names = {
        address: f"{link.models[0]}-{index}"
        for link in pod.config.links
        for index, address in enumerate(link.addresses)
    }
    found = await scrape(names, ("ensemble_", "# TYPE ensemble_"))
    return _Joined({name: found[address] for address, name in names.items() if address in found})


@dataclass
class _Joined(Collector):
    replicas: dict[str, list[Metric]]

    def collect(self) -> Iterator[Metric]:
        # The format allows a family only once, so each takes the replicas' samples after its own.
        for family in map(copy.copy, REGISTRY.collect()):
            family.samples = family.samples + [
                sample._replace(labels={**sample.labels, "replica": replica})
                for replica, families in self.replicas.items()
                for theirs in families
                if theirs.name == family.name
                for sample in theirs.samples
            ]
            yield family
