"""The tabular ensemble on Ray Serve."""

import asyncio
import signal
from typing import Any

import orjson
import ray
from ray import serve
from starlette.responses import Response

from benchmarks.harness.workloads import Array, Request
from benchmarks.sides.inside import CONFIG, WORK

QUIET = {"enable_access_log": False, "log_level": "WARNING"}
deployment = serve.deployment(
    max_ongoing_requests=256, ray_actor_options={"num_cpus": 0}, logging_config=QUIET
)


class Member:
    def __init__(self, index: int) -> None:
        self.run = WORK.member(index)

    @serve.batch(max_batch_size=CONFIG["batch"], batch_wait_timeout_s=CONFIG["delay_ms"] / 1000)
    async def __call__(self, requests: list[Request]) -> list[Array]:
        return self.run(requests)


class Ensemble:
    def __init__(self, members: list[Any]) -> None:
        self.members = members

    async def __call__(self, http: Any) -> Any:
        request = WORK.from_json(orjson.loads(await http.body()))
        answer = WORK.post(await asyncio.gather(*(member.remote(request) for member in self.members)))
        return Response(orjson.dumps(answer.tolist()))


if __name__ == "__main__":
    ray.init(address="local", include_dashboard=False, num_gpus=0, object_store_memory=300 * 2**20)
    serve.start(http_options={"host": "127.0.0.1", "port": CONFIG["port"] - 1}, logging_config=QUIET)
    members = [deployment(Member).options(name=f"member{i}").bind(i) for i in range(WORK.members)]
    serve.run(deployment(Ensemble).bind(members))
    signal.pause()
