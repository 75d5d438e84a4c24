"""The candidate, as a serving router reaches it: over a link to each of its routers."""

import asyncio
import logging
from functools import partial

import msgspec

from ensemble_runtime.canary import wire
from ensemble_runtime.canary.terms import Terms
from ensemble_runtime.canary.work import Outcome, Work
from ensemble_runtime.errors import as_serving_error
from ensemble_runtime.link.discovery import Discovery
from ensemble_runtime.link.pool import Replica
from ensemble_runtime.observability import metrics
from ensemble_runtime.requests.keys import Keys
from ensemble_runtime.servable import Answer, Call
from ensemble_runtime.spec.placement import Link
from ensemble_runtime.spec.split import Split

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


class Candidate:
    def __init__(self, service: str, split: Split, keys: Keys) -> None:
        self.revision = split.revision
        self.addresses = split.addresses
        self.terms: dict[str, Terms] = {}  # by served name, once one of its routers has been met
        self.is_wanted = True
        link = Link(models=[wire.MODEL], revision=split.revision, addresses=split.addresses)
        self._discovery = Discovery(service, link, keys, self._met)
        self._pool = self._discovery.pool
        for metric in (metrics.REPLICAS, metrics.ASLEEP):
            metric.remove(wire.MODEL)  # it is no model, and its absence must raise no alert

    @property
    def refuses_keys(self) -> bool:
        return self._discovery.refuses_keys

    @property
    def mismatch(self) -> str:
        return self._pool.mismatch

    @property
    def routers(self) -> list[Replica]:
        """Those that can take a request now."""
        return [replica for replica in self._pool.active if replica.is_healthy(wire.MODEL)]

    async def run(self) -> None:
        """Keep the links open while it is wanted, and then until it has answered what it was sent."""
        # Not in a task group, because nothing about a candidate may end a serving router.
        linking = asyncio.create_task(self._discovery.run())
        try:
            while self.is_wanted or any(replica.pending for replica in self._pool.replicas):
                done, _ = await asyncio.wait([linking], timeout=_POLL_SECONDS)
                if done:
                    log.error("cannot link to revision %s", self.revision, exc_info=linking.exception())
                    return
        finally:
            linking.cancel()

    def send(self, work: Work) -> asyncio.Future[list[Outcome]]:
        """It must have `routers`. Every failure is an outcome, and cancelling the result drops the work."""
        router = self._pool.least_loaded(wire.MODEL, self.routers)
        assert router
        tensors, call = wire.pack_work(work)
        answer = router.infer(wire.MODEL, tensors, work.requests, call)
        outcomes: asyncio.Future[list[Outcome]] = asyncio.get_running_loop().create_future()
        answer.add_done_callback(partial(_settle, outcomes, call))
        outcomes.add_done_callback(lambda _: answer.cancel())
        return outcomes

    def _met(self) -> None:
        self.terms = {name: msgspec.json.decode(text, type=Terms) for name, text in self._pool.notes.items()}


def _settle(outcomes: asyncio.Future[list[Outcome]], call: Call, answer: Answer) -> None:
    if answer.cancelled():
        return
    try:
        result = wire.unpack_outcomes(answer.result(), call.failures)
    except Exception as error:
        result = [Outcome(range(call.requests), as_serving_error(error))]
    if not outcomes.done():
        outcomes.set_result(result)
