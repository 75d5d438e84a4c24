"""Stands in for the operator in the canary rows: two revisions, and a split that changes between turns."""

import shlex
import sys
import time
from pathlib import Path

from benchmarks.harness import calls
from benchmarks.harness.load import Load, Sample
from benchmarks.sides import BenchError, Config
from ensemble_runtime.spec.parse import parse_service
from ensemble_runtime.spec.placement import PodConfig, config_of, pods_of
from ensemble_runtime.spec.split import EVIDENCE_PATH, SPLIT_FILE, Evidence, Split

_MONITORING, _CANDIDATE, _MODELS = 3, 4, 5  # ports, counted from the serving router's
_LINK_SECONDS = 120  # the candidate may still be loading


def command(manifest: Config, port: int, scratch: Path) -> list[str]:
    """The candidate has the same artifacts. It has its own pod for the first member, and shares the rest."""
    first, *others = manifest["spec"]["models"]
    changed = first | {"env": [{"name": "REVISION", "value": "2"}]}
    services = [
        parse_service(manifest | {"spec": manifest["spec"] | {"models": [member, *others]}})
        for member in (first, changed)
    ]
    members = {pod.revision: (service, pod) for service in services for pod in pods_of(service)[:-1]}
    ports = {revision: port + _MODELS + index for index, revision in enumerate(members)}
    configs = [
        config_of(service, pod, lambda _: []).model_copy(update={"port": ports[pod.revision]})
        for service, pod in members.values()
    ]
    places: list[Config] = [
        {"port": port, "grpc_port": port + 1, "monitoring_port": port + _MONITORING},
        {"port": port + _CANDIDATE, "grpc_port": None},
    ]
    for role, service, place in zip(("serving", "candidate"), services, places, strict=True):
        (scratch / role).mkdir()
        router = config_of(service, pods_of(service)[-1], lambda pod: [f"127.0.0.1:{ports[pod.revision]}"])
        configs.append(router.model_copy(update=place | {"admitted": str(scratch / role)}))
    (scratch / "serving/record").write_text(configs[-2].revision)
    (scratch / "candidate-revision").write_text(configs[-1].revision)
    return ["sh", "-c", " & ".join([*(_start(config, scratch) for config in configs), "wait"])]


def begin(load: Load, port: int, scratch: Path) -> None:
    """Give the serving router this load's split, or none, and wait until it holds."""
    step = str(time.time())
    split = Split(
        step=step,
        revision=(scratch / "candidate-revision").read_text(),
        addresses=[f"127.0.0.1:{port + _CANDIDATE}"],
        weight=load.weight,
        shadow=load.shadow,
    )
    is_on = load.weight or load.shadow
    (scratch / "next").write_text(split.dumps() if is_on else "")
    (scratch / "next").rename(scratch / "serving" / SPLIT_FILE)
    deadline = time.monotonic() + _LINK_SECONDS
    while True:
        seen = _evidence(port)
        if (seen and (seen.step, seen.obstacle)) == ((step, None) if is_on else None):
            return
        if time.monotonic() > deadline:
            raise BenchError(f"the split did not take hold: {seen and seen.message}")
        time.sleep(0.05)


def figures(port: int) -> Sample:
    """Of the turn that has just ended."""
    seen = _evidence(port)
    if seen is None:
        return {}
    if seen.candidate.errors or seen.disagreed:
        raise BenchError(
            f"an equal candidate had {seen.candidate.errors} errors, and {seen.disagreed} disagreed"
        )
    answered = seen.candidate.requests - seen.compared
    return {"candidate_share": seen.candidate.requests / (seen.serving.requests + answered)}


def _evidence(port: int) -> Evidence | None:
    reply = calls.get(port + _MONITORING, EVIDENCE_PATH)
    return Evidence.model_validate_json(reply.body) if reply.status == 200 else None


def _start(config: PodConfig, scratch: Path) -> str:
    """With the settings that `ensemblectl run --split` gives a process on this machine."""
    file = scratch / f"{config.port}.json"
    file.write_text(config.model_copy(update={"host": "127.0.0.1", "local": True, "cpus": 1.0}).dumps())
    return shlex.join([sys.executable, "-m", "ensemble_runtime.server", str(file)])
