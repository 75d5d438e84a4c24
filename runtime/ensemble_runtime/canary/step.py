"""One step of a canary in a serving router: what all of its endpoints share."""

from collections import defaultdict
from collections.abc import Mapping

from ensemble_runtime.canary.candidate import Candidate
from ensemble_runtime.canary.record import Record
from ensemble_runtime.canary.share import Share
from ensemble_runtime.canary.terms import difference
from ensemble_runtime.errors import listed
from ensemble_runtime.requests.endpoint import Endpoint
from ensemble_runtime.spec.split import Evidence, Obstacle, Split

_COLD_SECONDS = 0.002  # what a process that is seldom called loses to waking up, and to cold caches
_LEAST_PATIENCE = 1.0


class CanaryStep:
    def __init__(self, service: str, split: Split, candidate: Candidate) -> None:
        self.split = split
        self.candidate = candidate
        self.record = Record(service)
        self.weight = Share(split.weight)
        self.shadow = Share(split.shadow)
        self.is_over = False
        self.side_effects: list[str] = []  # the candidate's steps that may have them
        # By served name, the outputs in which the serving revision has given -inf, so that it is no fault.
        self.masked: defaultdict[str, set[str]] = defaultdict(set)
        self._fits = False
        self._difference = ""
        self._reviewed: object = None

    def review(self, endpoints: Mapping[str, Endpoint]) -> None:
        """Compare the revisions' signatures, if either has changed."""
        terms = self.candidate.terms
        current = (terms, *endpoints.values())
        if terms and current != self._reviewed:
            self._reviewed = current
            self._difference = difference(endpoints, terms)
            self._fits = not self._difference
            served = [terms[name] for name in endpoints if name in terms]
            self.side_effects = sorted({step for own in served for step in own.side_effects})

    def may_repeat(self, name: str) -> bool:
        """Whether a request to this served name may go to both revisions."""
        terms = self.candidate.terms.get(name)
        return not (terms and terms.side_effects)

    @property
    def can_send(self) -> bool:
        return self._fits and not self.is_over and bool(self.candidate.routers)

    @property
    def slack(self) -> float:
        return _COLD_SECONDS + max((terms.delay for terms in self.candidate.terms.values()), default=0)

    @property
    def slowest_allowed(self) -> float:
        """The seconds beyond which the candidate is too slow, going by the serving revision's answers."""
        return self.split.max_latency_ratio * self.record.serving.longest + self.slack

    @property
    def patience(self) -> float:
        """The seconds after which the candidate may have hung.

        Its own answers count too, because at `weight: 100` the serving revision gives none to go by.
        """
        return max(2 * self.slowest_allowed, 2 * self.record.candidate.longest, _LEAST_PATIENCE)

    def evidence(self) -> Evidence:
        return self.record.evidence(self.split, self.slack, *self._obstacle())

    def _obstacle(self) -> tuple[Obstacle | None, str]:
        candidate = self.candidate
        if self._difference:
            return "signature", self._difference
        if not candidate.routers and candidate.refuses_keys:
            return "keys", "the candidate accepts none of the serving revision's keys"
        if not self.can_send:
            where = listed(candidate.addresses)
            return "unreachable", candidate.mismatch or f"no router with all of its models answers at {where}"
        if self.split.shadow and self.side_effects:
            return "side-effects", (
                f"no request is copied, because step {listed(self.side_effects)} may have side effects; "
                "if it has none, give its model or its `remote` the field `sideEffects: false`"
            )
        return None, ""
