import json
import subprocess
import time

import pytest

from tests.cluster.space import model
from tests.kubectl import ensemble, eventually

pytestmark = pytest.mark.cluster

# Prints when it began, how long the answers took, and each of them.
BURST = """
import asyncio, json, time, aiohttp
URL = "http://rare:8000/v2/models/rare"

async def call(session, x):
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [x]}]}
    async with session.post(f"{URL}/infer", json=body) as response:
        answer = await response.json()
        return answer["outputs"][0]["data"][0] if response.ok else answer

async def main():
    async with aiohttp.ClientSession() as session:
        began = time.time()
        answers = await asyncio.gather(*(call(session, x) for x in range(50)))
        print(json.dumps([began, time.time() - began, answers]))

asyncio.run(main())
"""
METADATA = """
import httpx, time
for _ in range(100):  # kube-proxy may not know the new router yet
    try:
        print(httpx.get("http://rare:8000/v2/models/rare").json()["inputs"][0]["name"])
        break
    except httpx.TransportError:
        time.sleep(0.2)
"""


def test_a_model_sleeps_and_fifty_requests_at_once_wake_it_and_are_all_answered(space):
    scale = {"minReplicas": 0, "maxReplicas": 1, "scaleToZeroAfter": "2s"}
    loaded = "import time; print('loaded at', time.time(), flush=True)"
    space.start_client()
    space.serve(ensemble("rare", models=[model("big", "x * 2", loaded, autoscaling=scale)]))
    status = space.status_when("rare", "Asleep", 60)
    assert (status["Ready"]["status"], status["Available"]["status"]) == ("True", "True")

    (router,) = space.pods("router")
    space("delete", "pod", router["metadata"]["name"], "--grace-period=1")
    eventually(lambda: space.pods("router")[0]["status"]["containerStatuses"][0]["ready"], 60)
    assert space.python(METADATA) == "x\n"
    eventually(lambda: not space.pods("big"), 60)

    (deployment,) = space.get("deployments", "--selector=ensembleserving.io/model=big")
    assert deployment["spec"]["replicas"] == 0
    watch = ("get", "deployment", deployment["metadata"]["name"], "--watch", "--request-timeout=60s")
    command = space.command(*watch, "--output=jsonpath={.spec.replicas}{'\\n'}")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watching:
        assert watching.stdout.readline() == "0\n"
        with subprocess.Popen(space.command(*space._python(BURST)), stdout=subprocess.PIPE) as burst:
            asked_at = next(time.time() for line in watching.stdout if line == "1\n")
            watching.terminate()
            began, seconds, answers = json.load(burst.stdout)
    log = space("logs", space.pods("big")[0]["metadata"]["name"])
    loaded_at = float(log.partition("loaded at")[2].split()[0])
    print(f"asked after {asked_at - began:.2f}s, loaded {loaded_at - began:.2f}s, answered {seconds:.2f}s")
    assert answers == [2 * x for x in range(50)]
    assert asked_at - began < 1
    space.status_when("rare", "Asleep", 60)
