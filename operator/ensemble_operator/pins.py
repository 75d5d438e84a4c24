"""One revision means one artifact, also where a model has no `sha256`.

The operator downloads nothing. It reads the digests from the first replica that has loaded, and keeps them in
a ConfigMap. Every replica mounts that, and refuses other content, whether or not the operator is running.

The same ConfigMap keeps the offer of a pod that may sleep, which its routers mount.
"""

import asyncio
import re
from datetime import UTC, datetime

from ensemble_operator import polling
from ensemble_operator.objects import CONFIG_MAP, Object, Workload, has_volume, pins_name
from ensemble_operator.observed import Observed, metrics_addresses
from ensemble_operator.template import OFFER_KEY, PINS_VOLUME
from ensemble_runtime.spec.placement import COMMIT_SUFFIX
from ensemble_runtime.spec.sleep import OFFER_BYTES, OFFER_PATH

# A pod runs its owner's code, so only well-formed values are taken. Labels come in alphabetical order.
_SAMPLE = re.compile(
    r'^ensemble_artifact_info\{commit="([0-9a-f]{40})?",model="([-a-z0-9]{1,63})",sha256="([0-9a-f]{64})"',
    re.MULTILINE,
)
_BASE64 = re.compile(r"[A-Za-z0-9+/]+={0,2}")
_PODS_ASKED = 3
_LEAST_PAUSE = 5.0


def config_map(service: str, workload: Workload, digests: dict[str, str]) -> Object:
    metadata = {"name": pins_name(service, workload), "labels": workload.labels(service)}
    return CONFIG_MAP.object(metadata, data=digests)


def unpinned(observed: Observed) -> dict[Workload, list[Object]]:
    """The workloads that still need pins, each with its oldest pods that have loaded."""
    found = {}
    for workload in observed.pods:
        pods = sorted(
            (pod for pod in observed.started(workload) if has_volume(pod, PINS_VOLUME)), key=_created
        )
        if pods and observed.deployment(workload) and not observed.pins(workload):
            found[workload] = pods[:_PODS_ASKED]
    return found


async def read(pods: list[Object]) -> dict[str, str]:
    """The data of the ConfigMap, from the first pod that answers."""
    texts = await asyncio.gather(*map(polling.text_at, metrics_addresses(pods)))
    return next(filter(None, (_pins_in(text or "") for text in texts)), {})


async def read_offer(router: str, workload: Workload) -> dict[str, str]:
    """More data for the ConfigMap, from the router at this address. Only routers decode it."""
    text = await polling.text_at(router, f"{OFFER_PATH}?pod={workload.name}") or ""
    return {OFFER_KEY: text} if len(text) <= OFFER_BYTES and _BASE64.fullmatch(text) else {}


def pause(pods: list[Object]) -> float:
    """How long to wait after these pods did not answer. It grows, since a firewall may be the cause."""
    return max(_LEAST_PAUSE, (datetime.now(UTC) - _created(pods[-1])).total_seconds() / 4)


def _pins_in(metrics: str) -> dict[str, str]:
    found = {}
    for commit, model, digest in _SAMPLE.findall(metrics):
        found[model] = digest
        if commit:
            found[model + COMMIT_SUFFIX] = commit
    return found


def _created(pod: Object) -> datetime:
    return datetime.fromisoformat(pod["metadata"]["creationTimestamp"])
