"""What the operator and the serving routers tell each other during a canary.

The operator writes a `Split` as JSON to the file `SPLIT_FILE`, in the folder `PodConfig.admitted` of each
serving router. A file that is missing, empty or unreadable means no split. The candidate is a router that
has started and is not admitted. It needs no file, and ignores a split that names its own revision. The
serving routers link to its HTTP port.

The operator reads each serving router's `Evidence` from `EVIDENCE_PATH` on the monitoring port. The answer is
404 while the router has no split, and from a release that cannot split. Counts start from zero whenever the
`Split` changes in any field, and when the router restarts; either gives a new `epoch`.

Side effects
    A step may have them if it is `remote` or its model has no `batch`, unless it says `sideEffects: false`,
    and whenever it says `sideEffects: true`. The candidate's entries decide. If it has such a step, nothing
    is copied, and a request that it has begun is never sent to the serving revision as well.

`weight`
    The serving revision answers a request that the candidate fails, refuses, or answers with NaN or an
    infinity; -inf is accepted once the serving revision has given it too. It also starts on one that the
    candidate has not answered after a second (longer if its own answers take long, and at most half of the
    time left), and the caller gets the first answer. A stream that goes to the candidate is computed whole
    before its first slice is sent, so that this holds for it too. A request with `explain` always stays with
    the serving revision.

`shadow`
    A copy is sent once the serving revision has answered. Copies run at background priority, and are shed
    when too many are in flight, when the router or its models are over half busy, or when they wait too
    long. Up to ten times a second, the copies of one group run at their requests' own priority. So a busy
    service still gathers evidence, and only these groups are timed, each as one sample.

Comparison
    - Class scores agree if the top class is the same. They are floats with `labels` or an `activation`,
      those known or named to be logits or probabilities, and rows that sum to one. A lone probability agrees
      if it is on the same side of 0.5, unless it is named `score`, as a reranker's is. Probabilities that
      do not sum to one must each be on the same side of 0.5 as well.
    - Integers, booleans and strings must be equal.
    - Other floats agree if they are within `tolerance` times the size of the serving revision's value, or
      of its typical value if that is larger. A vector, such as an embedding, is compared whole, by length of
      the difference; 0.1 is a cosine of 0.995 between unit vectors.
    - JSON must be equal, except that a float may move by `tolerance` times its size, or times 1 if larger.
    - Another shape disagrees, and so does a NaN or +inf that only one revision gives.
    A request counts as the share of its rows that disagree, in the output where that share is largest. A row
    with a fixed number of columns disagrees if any of them does, and each has its own typical value. In any
    other row with several classes, numbers or vectors, such as one for each token, each counts by itself.

A request that waits for one of the candidate's own models to wake would count against it, so the operator
keeps those awake during a canary.
"""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from ensemble_runtime.spec.fields import Section

SPLIT_FILE = "split"
EVIDENCE_PATH = "/canary"
# The upper bounds of `Tally.latencies`: from 0.1 ms to half an hour, four to each doubling.
LATENCY_BOUNDS = tuple(0.0001 * 2 ** (index / 4) for index in range(97))

# For dashboards, the serving routers also export these, which do not start again at each step:
#   ensemble_canary_percent{mode="shadow"|"weight"}
#   ensemble_canary_requests_total{side="serving"|"candidate", outcome="ok"|"error"}
#   ensemble_canary_duration_seconds{side}, a histogram
#   ensemble_canary_compared_total, ensemble_canary_disagreed_total
#   ensemble_canary_shed_total, ensemble_canary_unsent_total, ensemble_canary_fallbacks_total
# `ensemble_requests_total` counts each request once, at the serving router, as its caller saw it.

Percent = Annotated[float, Field(ge=0, le=100)]
Obstacle = Literal["unreachable", "keys", "signature", "side-effects"]


class _Message(Section):
    """The operator and a router may be of different releases, so an unknown field is ignored."""

    model_config = ConfigDict(extra="ignore", validate_by_name=True)

    def dumps(self) -> str:
        return self.model_dump_json()


class Split(_Message):
    step: Annotated[str, Field(max_length=128)]
    """Names this step, such as `2/3`. The page shows it, and the evidence repeats it."""
    revision: Annotated[str, Field(min_length=1, max_length=63)]
    """The candidate's."""
    addresses: list[Annotated[str, Field(pattern=r"^\S+:[0-9]{1,5}$")]]
    """`host:port`; every address that a host resolves to is one of the candidate's routers."""
    weight: Percent = 0
    """Of the requests, how many the candidate answers."""
    shadow: Percent = 0
    """Of the other requests, how many are copied to it."""
    tolerance: Annotated[float, Field(ge=0)] = 0.1
    """How far apart two floats that are not class scores may be, as a share of their size."""
    max_latency_ratio: Annotated[float, Field(gt=0)] = 2
    """The canary's own limit. A router never counts an answer as missing while it is within this."""


class Tally(_Message):
    """How one revision did. Its requests include copies, but not those that were shed or that the caller
    left, nor those that the serving revision refuses as invalid."""

    requests: int = 0
    errors: int = 0
    """Of `requests`: those that it failed, answered without a member of a quorum, or did not answer in
    time, and those that only the candidate refused. Where side effects rule out asking both revisions, a
    model's refusal, or an output without any finite value, is an error of whichever revision was asked."""
    overloads: int = 0
    """Of `errors`: those that load can explain, which are a full queue, a deadline and no replica."""
    latencies: list[int] = []
    """For each of `LATENCY_BOUNDS`, and last for all beyond, how many timed answers took that long: the
    counts are not cumulative. Each revision is timed inside its own router, so without the hop between them.
    Not every copy is timed, so the sum may be far below `requests`."""


class Evidence(_Message):
    """What one serving router has seen of one step."""

    step: str
    revision: str
    """The candidate's."""
    epoch: str
    """Counts only grow while this stays the same."""
    serving: Tally = Tally()
    candidate: Tally = Tally()
    latency_slack: float = 0
    """Seconds to take off the candidate's latency before comparing. A smaller share of the traffic meets
    colder caches, and waits out a `maxQueueDelay` that a larger share would cut short."""
    compared: int = 0
    """Copies that both revisions answered."""
    disagreed: float = 0
    """Of `compared`. Each adds between 0 and 1: the share of its rows that disagree."""
    shed: int = 0
    """Copies dropped because of load."""
    unsent: int = 0
    """Requests and copies that were due to the candidate while there was an `obstacle`."""
    fallbacks: int = 0
    """Requests that went to the candidate, and that the serving revision answered after all."""
    last_error: str = ""
    """The kind of the candidate's latest error. Never its text, which may quote a caller's data."""
    obstacle: Obstacle | None = None
    """Why the candidate gets nothing now. `unreachable`: no link is open, as in a step's first moments.
    `keys`: it accepts none of this router's keys, as when the revisions' `auth` differ. `signature`: it
    lacks one of the served names, or has other inputs, outputs or labels there, or its inputs in another
    order. `side-effects`: the step has `shadow`, and nothing may be copied; its `weight` still applies."""
    message: str = ""
    """The obstacle in words, for the status."""
