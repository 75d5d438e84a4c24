"""Triton's `/stats`, read from the Prometheus metrics so that a request pays nothing more for it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from prometheus_client import REGISTRY
from prometheus_client.samples import Sample

from ensemble_runtime.graph.nodes import ModelNode
from ensemble_runtime.protocol.rest import VERSION
from ensemble_runtime.requests.endpoint import Endpoint
from ensemble_runtime.server.metadata.scrape import scrape
from ensemble_runtime.server.pod import Pod

_OF_PASSES = tuple(
    f"ensemble_{name}_{part}" for name in ("batch_rows", "pass_duration_seconds") for part in ("count", "sum")
)


async def statistics(pod: Pod, name: str = "", version: str | None = None) -> dict[str, Any]:
    """Of one model, or with no name of all that are ready."""
    endpoints = [pod.endpoint(name, version)] if name else list(pod.endpoints.values())
    replicas = await scrape([replica.address for pool in pod.pools for replica in pool.active], _OF_PASSES)
    sources: Iterable[Iterable[Any]] = (REGISTRY.collect(), *replicas.values())
    samples = [sample for families in sources for family in families for sample in family.samples]
    return {"model_stats": [_of(endpoint, pod.aliases, samples) for endpoint in endpoints]}


def _of(endpoint: Endpoint, aliases: Mapping[str, str], samples: Sequence[Sample]) -> dict[str, Any]:
    """Requests are those of this router. Rows, passes and queueing are those of the graph's first model."""

    def total(metric: str, **labels: str) -> float:
        return sum(
            s.value for s in samples if s.name == f"ensemble_{metric}" and labels.items() <= s.labels.items()
        )

    def duration(what: str, model: str) -> dict[str, int]:
        count, seconds = (total(f"{what}_duration_seconds_{part}", model=model) for part in ("count", "sum"))
        return {"count": int(count), "ns": int(seconds * 1e9)}

    models = (node.model for node in endpoint.plan.nodes if isinstance(node, ModelNode))
    first = next((model.name for model in models if not model.name.startswith("remote/")), "")
    name = aliases.get(endpoint.name, endpoint.name)  # under which its requests are counted
    requests, passes = duration("request", name), duration("pass", first)
    succeeded = int(total("requests_total", model=name, outcome="ok"))
    untimed = {"count": passes["count"], "ns": 0}
    return {
        "name": endpoint.name,
        "version": VERSION,
        "inference_count": int(total("batch_rows_sum", model=first)),
        "execution_count": passes["count"],
        "inference_stats": {
            "success": {"count": succeeded, "ns": requests["ns"]},
            "fail": {"count": int(total("requests_total", model=name)) - succeeded, "ns": 0},
            "queue": duration("queue", first),
            "compute_input": untimed,
            "compute_infer": passes,
            "compute_output": untimed,
            "cache_hit": {"count": 0, "ns": 0},
            "cache_miss": {"count": 0, "ns": 0},
        },
    }
