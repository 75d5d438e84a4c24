"""The tabular ensemble on BentoML."""

import asyncio
from typing import Annotated, Any

import bentoml
import numpy as np
from bentoml.validators import DType

from benchmarks.sides.inside import CONFIG, WORK

SETTINGS = {
    "logging": {"access": {"enabled": False}},
    "metrics": {"enabled": False},
    "traffic": {"timeout": 60},
    # By default the client between services reconnects every 100 calls, and fails those in flight.
    "runner_connection": {"max_requests": 10**9, "max_age": 86400.0},
}

Rows = Annotated[np.ndarray, DType("float32")]


def member(index: int) -> Any:
    class Member:
        def __init__(self) -> None:
            self.run = WORK.forward(index)

        @bentoml.api(batchable=True, max_batch_size=CONFIG["batch"], max_latency_ms=60_000)
        async def predict(self, x: Rows) -> np.ndarray:
            return self.run(x)

    Member.__name__ = Member.__qualname__ = f"Member{index}"
    return bentoml.service(workers=1, **SETTINGS)(Member)


Member0, Member1, Member2 = map(member, range(3))


@bentoml.service(workers=CONFIG["workers"], **SETTINGS)
class Ensemble:
    member0 = bentoml.depends(Member0)
    member1 = bentoml.depends(Member1)
    member2 = bentoml.depends(Member2)

    @bentoml.api
    async def predict(self, x: Rows) -> np.ndarray:
        members = self.member0, self.member1, self.member2
        return WORK.post(await asyncio.gather(*(member.to_async.predict(x) for member in members)))
