"""A router and its model pods in one event loop. The pods start and stop when the test says so."""

import asyncio
import contextlib
import json

import httpx
import numpy as np

from ensemble_runtime.protocol.messages import Request
from ensemble_runtime.server.http import routes
from ensemble_runtime.server.pod import Pod
from ensemble_runtime.spec.parse import parse_service
from ensemble_runtime.spec.placement import config_of, pods_of
from ensemble_runtime.spec.sleep import NOTICES_FILE
from tests.control_plane import free_port
from tests.link.pair import until
from tests.serving import python_model

# A pod listens here. Its name resolves to 127.0.0.1, as if DNS had a stale record, so a router reaches it
# only by the operator's notice.
HOST = "127.0.0.2"


def sleeper(name, returns="x * 2", **fields):
    scale = {"autoscaling": {"minReplicas": 0, "maxReplicas": 3}}
    return python_model(name, f"def predict(x):\n    return {returns}", **{**scale, **fields})


class Pods(contextlib.AsyncExitStack):
    def __init__(self, item, folder):
        super().__init__()
        self.folder = folder
        self.service = parse_service(item)
        self.monitoring_port = free_port()
        self.running = {}
        self._definitions = {pod.name: pod for pod in pods_of(self.service)}
        self._ports = {name: free_port() for name in self._definitions}
        self._stacks = {}
        self._notices = {}

    @property
    def router(self):
        return self.running["router"]

    def sleep_of(self, name):
        return next(sleep for sleep in self.router.sleeps if sleep.name == name)

    async def start(self, name):
        config = config_of(
            self.service, self._definitions[name], lambda pod: [f"127.0.0.1:{self._ports[pod.name]}"]
        )
        place = {"host": HOST, "port": self._ports[name]}
        if name == "router":
            place = {"host": "127.0.0.1", "sleep": str(self.folder)}
        pod = self.running[name] = Pod(config.model_copy(update=place))
        stack = self._stacks[name] = await self.enter_async_context(contextlib.AsyncExitStack())
        task = asyncio.create_task(pod.run())
        stack.push_async_callback(_stop, pod, task)
        if name == "router":
            await stack.enter_async_context(routes.monitoring(pod, self.monitoring_port))
            await until(lambda: pod.sleeps)
        else:
            await pod.started.wait()
            await stack.enter_async_context(routes.listening(pod))

    async def stop(self, name):
        await self._stacks.pop(name).aclose()

    def tell(self, name, state):
        """As the operator and the kubelet do between them."""
        self._notices[name] = {"state": state, "hosts": [HOST] * (state in ("Waking", "Awake"))}
        (self.folder / NOTICES_FILE).write_text(json.dumps({"pods": self._notices}))

    async def get(self, path, **query):
        async with httpx.AsyncClient(trust_env=False, verify=False, timeout=60) as http:
            return await http.get(f"http://127.0.0.1:{self.monitoring_port}{path}", params=query)

    def call(self, value=1, seconds=60):
        """Gives a task, whose result is the first number of the answer and the missing members."""

        async def call():
            request = Request({"x": np.float32([[value, 0]])}, {"timeout": int(seconds * 1e6)})
            response = await self.router.endpoint(self.service.metadata.name).infer(request)
            return response.outputs["y"][0, 0], response.parameters.get("missing_members")

        return asyncio.create_task(call())


async def _stop(pod, task):
    links = list(pod.link_server._tasks) if pod.link_server else []
    for each in (task, *links):
        each.cancel()
    await asyncio.wait([task, *links])
    pod.close()
