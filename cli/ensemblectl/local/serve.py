"""Turn a manifest into the configuration of one process, or of one for each pod, and serve it."""

import asyncio
import contextlib
import functools
import os
import secrets
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import click

from ensemble_runtime.client import KEY_VARIABLE
from ensemble_runtime.local import config, volumes
from ensemble_runtime.server.member import Member
from ensemble_runtime.spec.manifest import Manifest
from ensemble_runtime.spec.placement import PodDefinition, config_of, pods_of
from ensemble_runtime.spec.service import ROUTER, EnsembleService
from ensemblectl.local import ports
from ensemblectl.local.children import end_children
from ensemblectl.local.reload import Reloader
from ensemblectl.local.source import Source
from ensemblectl.local.split import Processes, member_of, supervise

_WITHOUT_A_MANIFEST = (
    "To set a field, get a manifest from `ensemblectl init` with the same models, and edit it. "
    "A tensor's name, datatype and shape can also be given with --input and --output"
)


class Settings(NamedTuple):
    host: str
    port: int
    grpc_port: int
    split: bool
    reload: bool
    verbose: bool


def serve(source: Source, settings: Settings) -> None:
    manifest = source.read()
    with contextlib.ExitStack() as held:
        http = ports.reserve(held, settings.host, settings.port, "--port")
        grpc = ports.reserve(held, settings.host, settings.grpc_port, "--grpc-port")
        public = {
            "host": settings.host,
            "port": ports.number(http),
            "grpc_port": ports.number(grpc),
            "listener": http.fileno() if settings.reload else None,
        }
        start = functools.partial(_start, source, settings, public)
        if settings.reload:
            sys.exit(supervise(lambda running: Reloader(source, start, running).follow()))
        if _is_split(manifest, settings):
            sys.exit(supervise(lambda running: _serve_split(start(manifest), running)))

        from ensemble_runtime.server.main import leave, main
        from ensemblectl.local.banner import banner

        (service,) = manifest.services
        whole = config.whole(service).model_copy(update=_common(manifest, source, settings, held) | public)
        os.environ.update(config.one_environment(service))
        failures: list[str] = []
        status = main(whole, lambda pod: click.echo(banner(pod)), failures.append)
    if not source.file and any("pip install" not in failure for failure in failures):
        click.echo(_WITHOUT_A_MANIFEST, err=True)
    end_children(os.getpid())
    leave(status)


def _is_split(manifest: Manifest, settings: Settings) -> bool:
    """Workers are processes, so they imply `--split`."""
    return settings.split or any(map(config.may_have_workers, pods_of(manifest.services[0])[:-1]))


async def _serve_split(processes: Processes, running: list[Processes]) -> int:
    running.append(processes)
    if await processes.started():
        click.echo(processes.banner)
        await asyncio.Event().wait()
    return 1


def _start(source: Source, settings: Settings, public: dict[str, Any], manifest: Manifest) -> Processes:
    (service,) = manifest.services
    with contextlib.ExitStack() as held:
        common = _common(manifest, source, settings, held)
        if _is_split(manifest, settings):
            members = _members(service, common, public, held)
        else:
            whole = config.whole(service).model_copy(update=common | public)
            members = [member_of("the server", whole, config.one_environment(service))]
        return Processes(members, Path(common["mounts"]), held.pop_all())


def _common(
    manifest: Manifest, source: Source, settings: Settings, held: contextlib.ExitStack
) -> dict[str, Any]:
    """What every process is told."""
    (service,) = manifest.services
    for warning in config.ignored_variables(service):
        click.echo(warning, err=True)
    folder = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="ensemblectl-")))
    return {
        "local": True,
        "verbose": settings.verbose,
        "base": str(source.folder),
        "mounts": str(volumes.write_config_maps(manifest.others, folder)),
        "keys": _write_keys(service, manifest.others, folder),
    }


def _write_keys(service: EnsembleService, documents: list[dict[str, Any]], folder: Path) -> str | None:
    """A service with `auth` is never served without it: where the file has no Secret, a key is made."""
    if service.spec.auth is None:
        return None
    name = service.spec.auth.secret_name
    if written := volumes.write_secret(documents, name, folder):
        return str(written)
    key = os.getenv(KEY_VARIABLE) or _made_key(name)
    made = {"kind": "Secret", "metadata": {"name": "made"}, "stringData": {"key": key}}
    return str(volumes.write_secret([made], "made", folder))


@functools.cache  # so that a reload keeps it
def _made_key(secret: str) -> str:
    key = secrets.token_urlsafe(24)
    click.echo(
        f"The file has no Secret {secret!r}. The key for this run:\n  export {KEY_VARIABLE}={key}", err=True
    )
    return key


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
            else {"host": "127.0.0.1", "port": ports.number(ports.reserve(held, "127.0.0.1", 0, ""))}
            for _ in range(pod.settings.initial_replicas)
        ]
        for pod in pods
    }

    def addresses(pod: PodDefinition) -> list[str]:
        return [f"{place['host']}:{place['port']}" for place in own[pod.name]]

    return [
        member_of(
            f"{pod.name}-{index}",
            config_of(service, pod, addresses).model_copy(
                update=shared | place | {"gpus": config.gpus_of(pod)}
            ),
            config.environment(pod),
        )
        for pod in pods
        for index, place in enumerate(own[pod.name])
    ]
