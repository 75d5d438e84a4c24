"""Turn a manifest into the configuration of one process, or of one for each pod, and serve it."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from ensemble_runtime.errors import listed
from ensemble_runtime.spec.manifest import Manifest, read_manifest
from ensemble_runtime.spec.placement import PodConfig, PodDefinition, config_of, pods_of
from ensemble_runtime.spec.service import ROUTER, EnsembleService
from ensemblectl.local import ports, volumes
from ensemblectl.local.children import end_children
from ensemblectl.local.split import Member, supervise


def serve(
    file: Path, name: str | None, host: str, port: int, grpc_port: int, *, split: bool, verbose: bool
) -> None:
    manifest = read_manifest(file)
    service = chosen(manifest, name)
    _tell_of_ignored_variables(service)
    environment = {} if split else _one_environment(service)
    with contextlib.ExitStack() as held:
        folder = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="ensemblectl-")))
        common = {
            "local": True,
            "verbose": verbose,
            "base": str(file.resolve().parent),
            "mounts": str(volumes.write_config_maps(manifest.others, folder)),
            "keys": volumes.write_keys(service, manifest.others, folder),
        }
        public = {
            "host": host,
            "port": ports.reserve(held, host, port, "--port"),
            "grpc_port": ports.reserve(held, host, grpc_port, "--grpc-port"),
        }
        if split:
            sys.exit(supervise(_members(service, common, public, held), folder))

        from ensemble_runtime.server.main import leave, main
        from ensemblectl.local.banner import banner

        os.environ.update(environment)
        status = main(_whole(service).model_copy(update=common | public), lambda pod: click.echo(banner(pod)))
    end_children(os.getpid())
    leave(status)


def chosen(manifest: Manifest, name: str | None) -> EnsembleService:
    found = [service for service in manifest.services if name in (None, service.metadata.name)]
    if len(found) != 1:
        names = listed(service.metadata.name for service in manifest.services)
        raise click.ClickException(f"the file has the services {names}; choose one with --name")
    return found[0]


def _whole(service: EnsembleService) -> PodConfig:
    """The router, with every model in it. Each keeps the GPUs of the pod that it would have run in."""
    pods = pods_of(service)
    models = [model.model_copy(update={"gpus": pod.settings.gpus}) for pod in pods for model in pod.models]
    return config_of(service, pods[-1], lambda _: []).model_copy(
        update={"models": models, "links": [], "gpus": 0}
    )


def _members(
    service: EnsembleService, common: dict[str, Any], public: dict[str, Any], held: contextlib.ExitStack
) -> list[Member]:
    pods = pods_of(service)
    computing = sum(pod.settings.initial_replicas for pod in pods if pod.models)
    shared = common | {"cpus": max(1.0, (os.cpu_count() or 1) / max(computing, 1))}
    own: dict[str, list[dict[str, Any]]] = {
        pod.name: [
            public
            if pod.name == ROUTER
            else {"host": "127.0.0.1", "port": ports.reserve(held, "127.0.0.1", 0, "")}
            for _ in range(pod.settings.initial_replicas)
        ]
        for pod in pods
    }

    def addresses(pod: PodDefinition) -> list[str]:
        return [f"{place['host']}:{place['port']}" for place in own[pod.name]]

    return [
        Member(
            f"{pod.name}-{index}",
            config_of(service, pod, addresses).model_copy(update=shared | place),
            _environment(pod),
        )
        for pod in pods
        for index, place in enumerate(own[pod.name])
    ]


def _one_environment(service: EnsembleService) -> dict[str, str]:
    merged: dict[str, str] = {}
    setters: dict[str, str] = {}
    for pod in pods_of(service):
        for name, value in _environment(pod).items():
            if merged.setdefault(name, value) != value:
                raise click.ClickException(
                    f"{setters[name]!r} and {pod.name!r} set {name} to different values, "
                    "but one process has one environment; add --split"
                )
            setters[name] = pod.name
    return merged


def _tell_of_ignored_variables(service: EnsembleService) -> None:
    for pod in pods_of(service):
        ignored = [f"`valueFrom` of {e.get('name')}" for e in pod.settings.env or () if "valueFrom" in e]
        if pod.settings.env_from:
            ignored.append("`envFrom`")
        if ignored:
            click.echo(f"{pod.name}: ignoring {', '.join(ignored)}; export those variables instead", err=True)


def _environment(pod: PodDefinition) -> dict[str, str]:
    return {
        str(entry["name"]): str(entry["value"])
        for entry in pod.settings.env or ()
        if entry.keys() >= {"name", "value"}
    }
