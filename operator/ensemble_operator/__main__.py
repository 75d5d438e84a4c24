"""The operator's program: `python -m ensemble_operator`. The chart sets its options."""

import asyncio
import contextlib
import json
import logging
import resource
import signal
import socket
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import click
import uvloop
from aiohttp import web
from kubernetes.aio.config import ConfigException
from prometheus_client.aiohttp import make_aiohttp_handler

from ensemble_operator import metrics
from ensemble_operator.api import TRANSIENT, Api
from ensemble_operator.autoscaler import Autoscaler
from ensemble_operator.lease import Lease, LeaseLostError
from ensemble_operator.reconcile import Reconciler
from ensemble_operator.settings import Settings
from ensemble_operator.watches import Watches
from ensemble_operator.workqueue import WorkQueue
from ensemble_runtime.spec.fields import seconds

log = logging.getLogger("ensemble_operator")

_WORKERS = 8


class ProcessOptions(NamedTuple):
    namespaces: tuple[str, ...]
    lease: str
    identity: str
    lease_duration: float
    watch_silence: float
    poll_interval: float
    scale_down_delay: float
    host: str | None
    port: int


@click.command(context_settings={"show_default": True})
@click.option("--image", default=Settings().image, help="The routers' image.")
@click.option("--runtime-image", default=Settings().runtime_image, help="The models' image.")
@click.option("--network-policy", type=bool, default=True, help="Whether a service gets a NetworkPolicy.")
@click.option("--scrapers", type=json.loads, metavar="JSON", default="[]", help="Its peers for metrics.")
@click.option("--operator", type=json.loads, metavar="JSON", default="[]", help="Its peers for every port.")
@click.option("--assigned-users", is_flag=True, help="Leave every pod's user id to the cluster.")
@click.option("--download-storage", help="The ephemeral-storage request of a pod that downloads.")
@click.option("--namespace", "namespaces", multiple=True, help="Watch only this one; may be repeated.")
@click.option("--lease", default="default/ensemble-operator", help="NAMESPACE/NAME of the Lease.")
@click.option("--identity", default=socket.gethostname(), help="This replica's name in the Lease.")
@click.option("--lease-duration", type=seconds, metavar="DURATION", default="15s")
@click.option(
    "--watch-silence",
    type=seconds,
    metavar="DURATION",
    default="70s",
    help="Reopen a watch this long silent.",
)
@click.option(
    "--poll-interval", type=seconds, metavar="DURATION", default="5s", help="How often autoscaling measures."
)
@click.option("--scale-down-delay", type=seconds, metavar="DURATION", default="5m")
@click.option("--host", help="The address of /healthz and /metrics; by default, every one.")
@click.option("--port", default=8080)
def main(**options: Any) -> None:
    """Keep the cluster's EnsembleServices running."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    log.setLevel(logging.INFO)
    # It keeps a connection to each router of a model that may sleep, and the soft limit may be 1,024.
    with contextlib.suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    settings = Settings(**{name: options.pop(name) for name in Settings._fields})
    try:
        uvloop.run(_run(settings, ProcessOptions(**options)))
    except ConfigException as error:
        raise click.ClickException(f"{error} Run this in a pod, or set KUBECONFIG.") from None
    except LeaseLostError as error:
        raise click.ClickException(str(error)) from None


async def _run(settings: Settings, options: ProcessOptions) -> None:
    queue = WorkQueue()
    watches = Watches(queue.add, options.namespaces, options.watch_silence)
    async with contextlib.AsyncExitStack() as stack:
        api = await Api.connect()
        stack.push_async_callback(api.close)
        try:
            await watches.listed(api)  # kopf would only warn, and then watch nothing
        except TRANSIENT as error:
            message = f"cannot list EnsembleServices: {error}. Is the CRD installed, and the role bound?"
            raise click.ClickException(message) from None
        await stack.enter_async_context(_probes(watches, options))
        namespace, _, name = options.lease.partition("/")
        lease = Lease(api, namespace, name, options.identity, options.lease_duration)
        stack.push_async_callback(lease.release)
        standby = asyncio.create_task(lease.acquire())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, standby.cancel)
        await asyncio.wait([standby])
        if standby.cancelled():
            return
        standby.result()
        log.info("leading as %s", options.identity)
        metrics.LEADER.set(1)

        autoscaler = Autoscaler(queue.add, options.poll_interval, options.scale_down_delay)
        reconcile = Reconciler(api, autoscaler, settings)
        jobs = [queue.work(reconcile) for _ in range(_WORKERS)]
        jobs += [lease.hold(), autoscaler.run(), watches.audit(api), watches.run()]
        tasks = [asyncio.create_task(job) for job in jobs]
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        for task in ended:
            task.result()


@contextlib.asynccontextmanager
async def _probes(watches: Watches, options: ProcessOptions) -> AsyncIterator[None]:
    async def health(_: web.Request) -> web.Response:
        return (
            web.Response(text="ok") if watches.alive else web.Response(status=500, text="the watch is dead")
        )

    application = web.Application()
    application.add_routes([web.get("/healthz", health), web.get("/metrics", make_aiohttp_handler())])
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    await web.TCPSite(runner, options.host, options.port).start()
    try:
        yield
    finally:
        await runner.cleanup()


if __name__ == "__main__":
    main()
