"""A step on another server, here a small one that speaks only the protocol's JSON."""

import asyncio
from dataclasses import asdict

import aiohttp
import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from ensemble_runtime import errors, load
from ensemble_runtime.graph.remote import reach
from ensemble_runtime.protocol.metadata import tensor_metadata
from ensemble_runtime.servable import Call
from ensemble_runtime.spec.parse import parse_written
from ensemble_runtime.spec.step import Remote
from tests.graph.graphs import now, tensor
from tests.serving import python_model, serve, service

X = {"x": np.float32([[1, 2]])}


def described(name, datatype="FP32"):
    return {"name": name, "datatype": datatype, "shape": [-1, 2]}


class Peer:
    def __init__(self):
        self.loading, self.bodies, self.outputs = 0, [], [described("y")]
        self.inputs = [described("x")]
        self.status, self.answer = 200, {"outputs": [{**described("y"), "shape": [1, 2], "data": [3, 4]}]}

    async def server(self, _):
        return web.json_response({"name": "peer", "extensions": None})

    async def metadata(self, _):
        self.loading -= 1
        body = {"name": "m", "inputs": self.inputs, "outputs": self.outputs}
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
        peer.url = url = f"http://user:secret@127.0.0.1:{server.port}/under/"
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


def calling(url, model="test"):
    return parse_written(service({"steps": [{"name": "far", "remote": {"url": url, "model": model}}]}))


def shifting(name, default):
    model = python_model(name, "def predict(x, by): return x + by", {"x": "FP32 batch 2", "by": "FP32"})
    model["inputs"][1]["default"] = default
    return model


def test_each_model_of_another_service_keeps_its_own_default():
    spec = {"models": [shifting("a", 10), shifting("b", 20)], "combine": {"method": "mean"}}
    with serve(service(spec)) as far, load(calling(far.url)) as near:
        assert near.infer("test", X)["y"].tolist() == [[16, 17]]
        assert near.infer("test", X | {"by": np.float32(1)})["y"].tolist() == [[2, 3]]


@pytest.mark.parametrize(
    "given",
    [
        tensor("x BYTES batch", is_text=True),
        tensor("x BYTES batch", media="image"),
        tensor("x FP32 batch 2", optional=True),
        tensor("x FP32 batch 2", lenient="rank"),
        tensor("x FP64 rows", nullable=True, takes_numbers=True, keeps_numbers=True),
    ],
)
async def test_all_that_another_service_says_of_a_tensor_comes_along_but_its_rows(peer, given):
    peer.inputs = [tensor_metadata(given)]
    (found,) = (await peer.reach()).signature.inputs
    assert asdict(found) == asdict(given) | {"shape": tuple(given.wire_shape)}


async def test_a_column_whose_defaults_differ_may_be_left_out(peer):
    column = tensor("z FP32 batch", nullable=True, takes_numbers=True, default=1.0, defaults_differ=True)
    peer.inputs.append(tensor_metadata(column))
    near = await asyncio.to_thread(load, calling(peer.url, "m"))
    with near:
        await asyncio.to_thread(near.infer, "test", X)
    assert [each["name"] for each in peer.bodies[0][1]["inputs"]] == ["x"]
