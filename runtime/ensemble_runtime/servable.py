"""The one abstraction: a thing with a signature that turns named tensors into named tensors.

A loaded model, a batcher around it, a link to its replicas and a whole graph are all servables.
Placement only decides how they nest; `server/pod.py` does the nesting.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from ensemble_runtime.signature import Signature
from ensemble_runtime.tensors import Tensors

Answer: TypeAlias = asyncio.Future[Tensors]
Emit: TypeAlias = Callable[[int, Tensors], Awaitable[None]]  # row offset, rows; waits for a slow reader


@dataclass(slots=True)
class Call:
    """What travels with the tensors of one request, or of one batch of them."""

    deadline: float  # on the event loop's clock
    priority: int = 0  # 1 is the most urgent; 0 is the default, and the least
    outputs: tuple[str, ...] | None = None  # None asks for all
    retry: bool = True  # False where a batcher further out owns the one retry
    suspect: bool = False  # a second try, alone: the first may have ended a replica
    emit: Emit | None = None  # set for a streaming request
    span: Any = None  # the parent of its OpenTelemetry spans; None when tracing is off
    regrouped: bool = False  # its rows are not exactly one request's: they were merged or sliced
    callers: int = 1  # more in a bundle, whose maker retries each of them alone

    # Filled in on the way.
    missing: Collection[str] = ()  # members that a quorum went without
    steps: Collection[str] = ()  # those running now, for a timeout to name
    late_step: str = ""  # the last one whose own timeout was too short
    begun: bool = False  # by the time of a refusal, part of it may have been computed
    batch: "Call | None" = None
    seconds: float = 0.0  # how long the model itself took, without queues and the network


class Servable(Protocol):
    @property
    def signature(self) -> Signature: ...

    @property
    def max_rows(self) -> int:
        """The most rows that one pass takes."""

    @property
    def max_in_flight(self) -> int:
        """How many calls must be in flight to keep it busy."""

    def infer(self, inputs: Tensors, call: Call) -> Answer:
        """Start the work. A ServingError is raised here or by the answer; cancelling that abandons it.

        The arrays may be shared with other steps, so nothing may write to them.
        """
