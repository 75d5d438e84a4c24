"""Leader election on a Lease, so that of several replicas one works and the others stand by.

No clocks are compared: a standby takes over once it has itself seen the Lease unchanged for its whole
duration, and the leader gives up sooner than that after its last renewal began.
"""

import asyncio
import contextlib
import logging
import math

from ensemble_operator.api import TRANSIENT, Api, timestamp
from ensemble_operator.objects import LEASE, Object

log = logging.getLogger(__name__)


class LeaseLostError(Exception):
    pass


class Lease:
    def __init__(self, api: Api, namespace: str, name: str, identity: str, seconds: float) -> None:
        self._api = api
        self._namespace = namespace
        self._name = name
        self._identity = identity
        self._seconds = seconds
        self._retry = seconds / 7
        self._patience = seconds * 2 / 3
        self._seen: tuple[Object | None, float] = (None, 0)  # the Lease's spec, and since when
        self._claimed_at = -math.inf

    async def acquire(self) -> None:
        while not await self._claim():
            await asyncio.sleep(self._retry)

    async def hold(self) -> None:
        """Renew until cancelled."""
        try:
            async with asyncio.timeout_at(self._claimed_at + self._patience) as deadline:
                while True:
                    await asyncio.sleep(self._retry)
                    if await self._claim():
                        deadline.reschedule(self._claimed_at + self._patience)
        except TimeoutError:
            raise LeaseLostError(f"could not renew the Lease {self._namespace}/{self._name}") from None

    async def release(self) -> None:
        """Let a standby take over at once."""
        with contextlib.suppress(*TRANSIENT):
            async with asyncio.timeout(self._retry):
                lease = await self._api.get(LEASE, self._namespace, self._name)
                if lease and lease["spec"].get("holderIdentity") == self._identity:
                    await self._api.replace({**lease, "spec": {}})

    async def _claim(self) -> bool:
        now = asyncio.get_running_loop().time
        began = now()
        claim = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": math.ceil(self._seconds),
            "renewTime": timestamp("microseconds"),
        }
        try:
            async with asyncio.timeout(self._patience / 2):
                lease = await self._api.get(LEASE, self._namespace, self._name)
                if lease is None:
                    metadata = {"namespace": self._namespace, "name": self._name}
                    await self._api.create(LEASE.object(metadata, spec=claim))
                else:
                    spec = lease["spec"]
                    if spec != self._seen[0]:
                        self._seen = (spec, now())
                    expired = now() - self._seen[1] > spec.get("leaseDurationSeconds", 0)
                    if spec.get("holderIdentity", self._identity) != self._identity and not expired:
                        return False
                    await self._api.replace({**lease, "spec": claim})
        except TRANSIENT as error:
            log.warning("could not claim the Lease: %r", error)
            return False
        self._claimed_at = began
        return True
