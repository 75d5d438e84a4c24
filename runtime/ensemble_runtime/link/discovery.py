"""Finds the replicas of one model pod, and keeps a link open to each.

DNS gives their addresses, and so does the operator for a pod that may sleep. A replica joins the pool only if
its handshake shows the right revision and the same artifact as the others. A pod may have several workers,
and each of them is a replica.
"""

import asyncio
import logging
import socket
from collections.abc import Callable
from functools import partial

from ensemble_runtime.errors import InvalidError, UnauthorizedError, UnavailableError
from ensemble_runtime.link import frames, rescue, upgrade
from ensemble_runtime.link.channel import Channel
from ensemble_runtime.link.failures import Failures
from ensemble_runtime.link.pool import Pool, Replica
from ensemble_runtime.link.sleep import Sleep, hello_in
from ensemble_runtime.requests.keys import Keys
from ensemble_runtime.spec.placement import LINK_PROTOCOL, Link

log = logging.getLogger(__name__)

_SEARCH_SECONDS = 1.0
_URGENT_SEARCH_SECONDS = 0.2  # while the pool has no replica
_RAREST_SEARCH_SECONDS = 5.0
_WAKING_DIAL_SECONDS = 0.05


class Discovery:
    def __init__(
        self, service: str, link: Link, keys: Keys, changed: Callable[[], None], is_local: bool = False
    ) -> None:
        """`changed` is called when the pool's offers change."""
        self.pool = Pool(link.models)
        self.sleep = Sleep(link.models, self.pool)
        self._service = service
        self._link = link
        self._keys = keys
        self.refuses_keys = False  # the last replica to answer a dial accepted none of this router's
        self._changed = changed
        self._warnings: set[str] = set()
        self._workers: dict[tuple[str, int], int] = {}  # how many each pod has said that it has
        self._failures = Failures(link.models[0], is_quiet=is_local)  # `run` shows how its models load
        self._pause = 0.0
        self._resolved: set[tuple[str, int]] = set()
        self._links: dict[tuple[str, int, int], asyncio.Task[None]] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(rescue.watch(self.pool))
            group.create_task(self._dial_announced(group))
            while True:
                if self.sleep.is_asleep:
                    self._resolved = set()
                    self._failures.keep_only(())
                    await self.sleep.until(lambda: not self.sleep.is_asleep)
                self._resolved = await self._resolve()
                self._dial(group)
                await self._wait(has_record=bool(self._resolved))

    def assume(self, offer: bytes) -> None:
        """Go by a stored offer until a replica has made its own."""
        if self.pool.offers:
            return
        try:
            hello = hello_in(offer)
            self._check(hello)
        except InvalidError as error:
            self._warn_once(f"not using the stored offer of {self.sleep.name}: {error}")
            self.sleep.want()
            return
        self.pool.offers = hello.offers
        self.pool.notes = hello.notes
        self._changed()

    def _announced(self) -> set[tuple[str, int]]:
        hosts = self.sleep.notice.hosts if self.sleep.notice else []
        return {(host, int(self._link.addresses[0].rpartition(":")[2])) for host in hosts}

    async def _dial_announced(self, group: asyncio.TaskGroup) -> None:
        """Requests are waiting for a pod that wakes, so its dials wait for no lookup."""
        while True:
            await self.sleep.until(lambda: self._announced() and self.sleep.is_waking)
            self._dial(group)
            await asyncio.sleep(_WAKING_DIAL_SECONDS)

    def _dial(self, group: asyncio.TaskGroup) -> None:
        self._links = {address: task for address, task in self._links.items() if not task.done()}
        self._workers = {pod: self._workers.get(pod, 1) for pod in self._resolved | self._announced()}
        addresses = {(*pod, worker) for pod, count in self._workers.items() for worker in range(count)}
        self.pool.addresses = len(addresses)
        for address in addresses - self._links.keys():
            self._links[address] = group.create_task(self._connect(*address))

    async def _wait(self, has_record: bool) -> None:
        """A name with no record costs a query for each search domain, and some of them leave the cluster."""
        usual = _SEARCH_SECONDS if self.pool.active else _URGENT_SEARCH_SECONDS
        self._pause = usual if has_record else min(max(2 * self._pause, usual), _RAREST_SEARCH_SECONDS)
        await asyncio.sleep(self._pause)

    async def _resolve(self) -> set[tuple[str, int]]:
        found: set[tuple[str, int]] = set()
        for address in self._link.addresses:
            host, _, port = address.rpartition(":")
            try:
                answers = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
            except OSError as error:
                self._failures.add(
                    address, f"{error.strerror}; the name exists only while a pod has an address"
                )
                continue
            # Use one address family only, or each pod of a dual-stack Service would count twice.
            found |= {(str(a[4][0]), int(port)) for a in answers if a[0] == answers[0][0]}
        self._failures.keep_only(
            {upgrade.address(*pod) for pod in found | self._announced()} or self._link.addresses
        )
        return found

    async def _connect(self, host: str, port: int, worker: int) -> None:
        # While keys rotate, the replica may know the old ones or the new.
        for headers in self._keys.credentials():
            try:
                return await self._run_link(host, port, headers | {upgrade.WORKER: str(worker)})
            except UnauthorizedError:
                continue
            except UnavailableError as error:
                return self._failures.add(upgrade.address(host, port), str(error))
        self.refuses_keys = True
        return self._warn_once(f"{upgrade.address(host, port)} accepts none of this router's keys")

    async def _run_link(self, host: str, port: int, headers: dict[str, str]) -> None:
        address = upgrade.address(host, port)
        model = self._link.models[0]
        replica: Replica | None = None

        def handshake(message: frames.Message, data: memoryview) -> None:
            nonlocal replica
            if isinstance(message, frames.Hello):
                self.refuses_keys = False
                self._check(message)
                replica = Replica(channel, address)
                channel.receive = replica.receive
                self._add(replica, message)
                self.sleep.linked(message)
                self._failures.end(address)
                log.info("linked to %s at %s", model, address)

        channel = Channel(handshake, self._beat)
        reason = "the router is stopping"
        try:
            async with upgrade.dial(host, port, headers, channel, partial(self._count, host, port)):
                reason = await channel.run(lambda: replica is not None and rescue.is_awaited(replica))
            if replica is None:
                self._warn_once(f"not using {address} for {model}: {reason}")
            elif not replica.draining:
                log.warning("lost %s at %s: %s", model, address, reason)
        finally:
            if replica is not None:
                rescue.remove(self.pool, replica, reason)

    def _count(self, host: str, port: int, workers: int) -> None:
        self._workers[host, port] = workers

    def _beat(self) -> frames.Beat:
        values = (value for headers in self._keys.credentials() for value in headers.values())
        return frames.Beat(authorizations=tuple(values))

    def _check(self, hello: frames.Hello) -> None:
        expected = (self._service, self._link.revision, set(self._link.models))
        if (hello.service, hello.revision, set(hello.offers)) != expected:
            raise InvalidError(f"it serves revision {hello.revision} of {hello.service}")
        if hello.protocol != LINK_PROTOCOL:
            self.pool.mismatch = (
                f"model {self._link.models[0]!r} speaks link protocol {hello.protocol} and this router "
                f"{LINK_PROTOCOL}; build each `image` of the service on the operator's release"
            )
            if not self.pool.offers:
                self._changed()
            raise InvalidError(self.pool.mismatch)
        if hello.offers != self.pool.offers and self.pool.active:
            raise InvalidError(
                "its artifact differs from that of the replicas in use, and they are never mixed"
            )

    def _add(self, replica: Replica, hello: frames.Hello) -> None:
        if hello.offers == self.pool.offers:
            self.pool.replicas.append(replica)
            return
        # Any replicas that are left are draining. They have the old artifact, so they get no more calls.
        self.pool.replicas = [replica]
        self.pool.offers = hello.offers
        self.pool.notes = hello.notes
        self._changed()

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warnings and len(self._warnings) < 1000:
            self._warnings.add(warning)
            log.warning("%s", warning)
