"""The replicas of one model pod, as a router finds them. DNS only proposes one; its handshake admits it."""

import asyncio
import logging
import socket
from collections.abc import Callable

from ensemble_runtime.errors import InvalidError, UnauthorizedError, UnavailableError
from ensemble_runtime.link import frames, upgrade
from ensemble_runtime.link.channel import Channel
from ensemble_runtime.link.replica import Replica
from ensemble_runtime.observability import metrics
from ensemble_runtime.requests.keys import Keys
from ensemble_runtime.servable import Answer, Call
from ensemble_runtime.signature import BATCH
from ensemble_runtime.spec.placement import Link
from ensemble_runtime.tensors import Tensors

log = logging.getLogger(__name__)

_EAGER_SECONDS, _RELAXED_SECONDS = 0.2, 1.0  # between searches, without replicas and with some


class Pool:
    def __init__(self, service: str, link: Link, keys: Keys, changed: Callable[[], None]) -> None:
        self._service, self._link, self._keys, self._changed = service, link, keys, changed
        self.offers: dict[str, frames.Offer] = {}  # those of the replicas in use
        self.notes: dict[str, str] = {}
        self.active: list[Replica] = []
        self._draining: list[Replica] = []
        self._complaints: set[str] = set()
        for model in link.models:
            metrics.REPLICAS.labels(model).set_function(lambda: len(self.active))

    def least_loaded(self, model: str) -> Replica:
        replicas = self.active or self._draining
        if not replicas:
            raise UnavailableError(f"model {model!r} has no replica that is ready")
        if len(replicas) == 1:
            return replicas[0]
        replicas.append(replicas.pop(0))  # so that idle replicas take turns
        return min(replicas, key=lambda replica: replica.load(model))

    async def run(self) -> None:
        links: dict[tuple[str, int], asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                links = {address: task for address, task in links.items() if not task.done()}
                for address in await self._resolve() - links.keys():
                    links[address] = group.create_task(self._connect(*address))
                await asyncio.sleep(_RELAXED_SECONDS if self.active else _EAGER_SECONDS)

    async def _resolve(self) -> set[tuple[str, int]]:
        found: set[tuple[str, int]] = set()
        for address in self._link.addresses:
            host, _, port = address.rpartition(":")
            try:
                answers = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
            except OSError:
                continue  # a headless Service has no name until it has a pod
            # One family only, or each pod of a dual-stack Service would count twice.
            found |= {(str(a[4][0]), int(port)) for a in answers if a[0] == answers[0][0]}
        return found

    async def _connect(self, host: str, port: int) -> None:
        # While keys rotate, the replica may know the old ones or the new.
        for headers in self._keys.credentials():
            try:
                return await self._use(host, port, headers)
            except UnauthorizedError:
                continue
            except UnavailableError:
                return None
        return self._complain(f"{upgrade.address(host, port)} accepts none of this router's keys")

    async def _use(self, host: str, port: int, headers: dict[str, str]) -> None:
        replica: Replica | None = None
        where = upgrade.address(host, port)

        def receive(message: frames.Message, data: memoryview) -> None:
            nonlocal replica
            if replica is None:
                if isinstance(message, frames.Hello):
                    replica = self._admit(channel, message)
                    replica.address = where
                    log.info("linked to %s at %s", self._link.models[0], where)
            elif isinstance(message, frames.Result | frames.Failure):
                replica.receive(message, data)
            elif isinstance(message, frames.Beat):
                replica.stuck = message.stuck
            elif isinstance(message, frames.Drain) and replica in self.active:
                self.active.remove(replica)
                self._draining.append(replica)

        channel, reason = Channel(receive, self._beat), "the router is stopping"
        try:
            async with upgrade.dial(host, port, headers, channel):
                reason = await channel.run()
            if replica is None:
                self._complain(f"not using {where} for {self._link.models[0]}: {reason}")
            elif replica in self.active:
                log.warning("lost %s at %s: %s", self._link.models[0], where, reason)
        finally:
            if replica is not None:
                self.active = [other for other in self.active if other is not replica]
                self._draining = [other for other in self._draining if other is not replica]
                replica.close(reason)

    def _beat(self) -> frames.Beat:
        values = (value for headers in self._keys.credentials() for value in headers.values())
        return frames.Beat(authorizations=tuple(values))

    def _admit(self, channel: Channel, hello: frames.Hello) -> Replica:
        expected = (frames.PROTOCOL, self._service, self._link.revision, set(self._link.models))
        if (hello.protocol, hello.service, hello.revision, set(hello.offers)) != expected:
            raise InvalidError(
                f"it serves revision {hello.revision} of {hello.service}, link {hello.protocol}"
            )
        different = hello.offers != self.offers
        if different and self.active:
            raise InvalidError(
                "its artifact differs from that of the replicas in use, and they are never mixed"
            )
        replica = Replica(channel, hello.offers)
        self.active.append(replica)
        if different:
            self.offers, self._draining = hello.offers, []
            self.notes = hello.notes
            self._changed()
        return replica

    def _complain(self, complaint: str) -> None:
        if complaint not in self._complaints and len(self._complaints) < 1000:
            self._complaints.add(complaint)
            log.warning("%s", complaint)


class LinkedModel:
    """A model in other pods, as a servable. Each call goes to the replica with the fewest rows in flight."""

    def __init__(self, name: str, pool: Pool) -> None:
        self._name, self._pool, self._offer = name, pool, pool.offers[name]
        self.signature, self.max_rows = self._offer.signature, self._offer.max_rows
        self._rows = next(
            ((t.name, t.shape.index(BATCH)) for t in self.signature.inputs if BATCH in t.shape), None
        )

    @property
    def max_in_flight(self) -> int:
        """Two for each instance, so that its next batch crosses the network while it computes."""
        return 2 * self._offer.instances * max(1, len(self._pool.active))

    def infer(self, inputs: Tensors, call: Call) -> Answer:
        rows = inputs[self._rows[0]].shape[self._rows[1]] if self._rows else 1
        if call.suspect:
            return asyncio.create_task(self._try_suspect(inputs, rows, call))
        return self._replica().infer(self._name, inputs, rows, call)

    def _replica(self) -> Replica:
        if self._pool.offers[self._name].digest != self._offer.digest:
            raise UnavailableError(f"model {self._name!r} was replaced while the request waited")
        return self._pool.least_loaded(self._name)

    async def _try_suspect(self, inputs: Tensors, rows: int, call: Call) -> Tensors:
        """One suspect at a time on a replica: if it kills this one too, no innocent has spent its retry."""
        while True:
            replica = self._replica()
            async with replica.suspects_turn:
                if not replica.closed:
                    return await replica.infer(self._name, inputs, rows, call)
