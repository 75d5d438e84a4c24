"""A step on another server, here a small one that speaks only the protocol's JSON."""

import asyncio

import aiohttp
import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from ensemble_runtime import errors
from ensemble_runtime.graph.remote import reach
from ensemble_runtime.servable import Call
from ensemble_runtime.spec.step import Remote
from tests.graph.graphs import now, tensor

X = {"x": np.float32([[1, 2]])}


def described(name, datatype="FP32"):
    return {"name": name, "datatype": datatype, "shape": [-1, 2]}


class Peer:
    def __init__(self):
        self.loading, self.bodies, self.outputs = 0, [], [described("y")]
        self.status, self.answer = 200, {"outputs": [{**described("y"), "shape": [1, 2], "data": [3, 4]}]}

    async def server(self, _):
        return web.json_response({"name": "peer", "extensions": None})

    async def metadata(self, _):
        self.loading -= 1
        body = {"name": "m", "inputs": [described("x")], "outputs": self.outputs}
        return web.json_response(body, status=503 if self.loading >= 0 else 200)

    async def infer(self, request):
        self.bodies.append((request.content_type, await request.json()))
        return web.json_response(self.answer, status=self.status)


@pytest.fixture
async def peer():
    peer, app = Peer(), web.Application()
    app.router.add_get("/under/v2", peer.server)
    app.router.add_get("/under/v2/models/m", peer.metadata)
    app.router.add_post("/under/v2/models/m/infer", peer.infer)
    async with TestServer(app) as server, aiohttp.ClientSession() as session:
        url = f"http://user:secret@127.0.0.1:{server.port}/under/"
        peer.close = server.close
        peer.reach = lambda: asyncio.wait_for(reach(session, Remote(url=url, model="m")), 30)
        yield peer


async def test_a_server_without_the_binary_extension_is_waited_for_and_sent_plain_json(peer):
    peer.loading = 1
    remote = await peer.reach()
    assert remote.signature.inputs == (tensor("x FP32 -1 2"),)
    assert (await remote.infer(X, Call(now() + 30)))["y"].tolist() == [[3, 4]]
    sent = {"parameters": {}, "inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}]}
    assert peer.bodies == [("application/json", sent)]


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (400, errors.InvalidError),
        (429, errors.OverloadedError),
        (500, errors.ModelError),
        (503, errors.UnavailableError),
        (504, errors.DeadlineError),
    ],
)
async def test_its_errors_keep_their_kind_and_the_call_is_not_repeated(peer, status, error):
    peer.status, peer.answer = status, {"error": "its own words"}
    with pytest.raises(error, match=f"remote model 'm' answered {status}: .*its own words"):
        await (await peer.reach()).infer(X, Call(now() + 30))
    assert len(peer.bodies) == 1


@pytest.mark.parametrize("outputs", [None, [], [{**described("y"), "shape": [2], "data": [3, 4]}]])
async def test_an_answer_that_breaks_its_metadata_is_a_model_error(peer, outputs):
    peer.answer = {"outputs": outputs}
    with pytest.raises(errors.ModelError, match="remote model 'm'"):
        await (await peer.reach()).infer(X, Call(now() + 30))


async def test_a_server_that_has_gone_is_unavailable_and_its_address_is_not_shown(peer):
    remote = await peer.reach()
    await peer.close()
    with pytest.raises(errors.UnavailableError, match="cannot be reached") as caught:
        await remote.infer(X, Call(now() + 30))
    assert "secret" not in str(caught.value) and "127.0.0.1" not in str(caught.value)


@pytest.mark.parametrize("outputs", [[], [described("y", "FLOAT")]])
async def test_metadata_that_says_too_little_fails_at_load(peer, outputs):
    peer.outputs = outputs
    with pytest.raises(errors.LoadError, match="must list its inputs and outputs"):
        await peer.reach()
