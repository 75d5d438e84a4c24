"""The candidate's end: its graph, offered over a link to the serving routers.

These requests take no ticket here, because the serving router has bounded and counted them. They go straight
into this revision's graph, so none is forwarded twice.
"""

import asyncio
import hashlib
from collections.abc import Mapping

import msgspec

from ensemble_runtime.canary import wire
from ensemble_runtime.canary.terms import terms_of
from ensemble_runtime.canary.work import Outcome, ReportingEndpoint
from ensemble_runtime.link import frames
from ensemble_runtime.requests.endpoint import Endpoint, Pending
from ensemble_runtime.servable import Answer, Call
from ensemble_runtime.signature import Signature
from ensemble_runtime.spec.placement import LINK_PROTOCOL, PodConfig
from ensemble_runtime.tensors import Tensors


class CandidateGraph:
    """A servable. Each call names the endpoint that it is for, so it has no signature of its own."""

    signature = Signature((), ())
    max_rows = 1
    max_in_flight = 1

    def __init__(self, config: PodConfig, endpoints: Mapping[str, Endpoint], timeout: float) -> None:
        self._config = config
        self._endpoints = endpoints  # which the pod replaces when a model changes
        self._timeout = timeout
        self._reporting: dict[str, ReportingEndpoint] = {}

    def hello(self) -> frames.Hello:
        """Its notes are the terms of each served name."""
        config = self._config
        assert config.spec
        terms = {name: terms_of(endpoint, config.spec) for name, endpoint in self._endpoints.items()}
        notes = {name: msgspec.json.encode(own).decode() for name, own in terms.items()}
        digest = hashlib.sha256(msgspec.json.encode(terms, order="sorted")).hexdigest()
        offer = frames.Offer(digest, self.signature, self.max_rows, self.max_in_flight)
        return frames.Hello(LINK_PROTOCOL, config.service, config.revision, {wire.MODEL: offer}, notes)

    def infer(self, inputs: Tensors, call: Call) -> Answer:
        work = wire.unpack_work(inputs, call)
        endpoint = self._endpoint(work.name)
        answer: Answer = asyncio.get_running_loop().create_future()
        outcomes: list[Outcome] = []
        left = work.requests

        def ended(outcome: Outcome) -> None:
            nonlocal left
            outcomes.append(outcome)
            left -= len(outcome.places)
            if not left and not answer.done():
                answer.set_result(wire.pack_outcomes(outcomes, call))

        def forget(_: Answer) -> None:
            outcomes.clear()
            for stand_in in stand_ins:
                stand_in.leave()

        stand_ins: list[Pending] = endpoint.attempt(endpoint.within_timeout(work), ended)
        answer.add_done_callback(forget)
        return answer

    def _endpoint(self, name: str) -> ReportingEndpoint:
        plain = self._endpoints[name]
        if name not in self._reporting or self._reporting[name].plain is not plain:
            self._reporting[name] = ReportingEndpoint(plain, self._config.revision, self._timeout)
        return self._reporting[name]
