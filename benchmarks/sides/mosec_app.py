"""The tabular ensemble on mosec."""

from typing import Any

import mosec
import orjson

from benchmarks.harness.workloads import Array, Request
from benchmarks.sides.inside import CONFIG, WORK


class Model(mosec.Worker):
    def __init__(self) -> None:
        super().__init__()
        self.run = WORK.fused()

    def deserialize(self, data: bytes) -> Request:
        return WORK.from_json(orjson.loads(data))

    def forward(self, data: Any) -> Array | list[Array]:
        return self.run(data) if CONFIG["batch"] > 1 else self.run([data])[0]

    def serialize(self, data: Array) -> bytes:
        return orjson.dumps(data.tolist())


if __name__ == "__main__":
    server = mosec.Server()
    batching = {"max_batch_size": CONFIG["batch"], "max_wait_time": CONFIG["delay_ms"]}
    server.append_worker(Model, num=CONFIG["workers"], route="/predict", **batching)
    server.run()
