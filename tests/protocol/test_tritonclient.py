"""Triton's Python clients from PyPI, as their users call them."""

import asyncio
import queue

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.grpc.aio
import tritonclient.http
import tritonclient.http.aio
from tritonclient.utils import InferenceServerException

from tests.protocol.zoo import ROWS_A_PASS

X = np.float32([[0.25, 0.5, 0.125], [3, 1, 3]])


def inputs(module, x=X, **keywords):
    return [module.InferInput("x", list(x.shape), "FP32").set_data_from_numpy(x, **keywords)]


def address(served, module):
    return served.grpc if "grpc" in module.__name__ else served.url.removeprefix("http://")


@pytest.fixture(params=[tritonclient.http, tritonclient.grpc], ids=["http", "grpc"])
def module(request):
    return request.param


@pytest.fixture
def client(served, module):
    with module.InferenceServerClient(address(served, module)) as opened:
        yield opened


def test_probes_and_descriptions(client, module):
    plain = {"as_json": True} if module is tritonclient.grpc else {}
    assert (client.is_server_live(), client.is_server_ready(), client.is_model_ready("test", "1")) == (
        True,
    ) * 3
    assert "binary_tensor_data" in client.get_server_metadata(**plain)["extensions"]
    assert [int(n) for n in client.get_model_metadata("test", **plain)["inputs"][0]["shape"]] == [-1, 3]
    config = client.get_model_config("test", **plain)
    assert config.get("config", config)["max_batch_size"] == ROWS_A_PASS
    assert client.get_inference_statistics("test", **plain)["model_stats"][0]["version"] == "1"
    index = client.get_model_repository_index(**plain)
    assert (index["models"] if plain else index)[0] == {"name": "test", "version": "1", "state": "READY"}


def test_a_default_call_gives_the_right_tensors(client, module):
    assert np.array_equal(client.infer("test", inputs(module)).as_numpy("y"), X * 2)


def test_the_schedule_policy_a_version_and_an_id_are_accepted(client, module):
    result = client.infer("test", inputs(module), "1", request_id="r-7", priority=1, timeout=30_000_000)
    response = result.get_response()
    assert (response["id"] if module is tritonclient.http else response.id) == "r-7"


def test_classification_gives_the_top_classes_of_each_row_with_labels(client, module):
    result = client.infer("test", inputs(module), outputs=[module.InferRequestedOutput("y", class_count=2)])
    assert result.as_numpy("y").tolist() == [
        [b"1.000000:1:dog", b"0.500000:0:cat"],
        [b"6.000000:0:cat", b"6.000000:2:owl"],
    ]


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
def test_compression(client, module, coding):
    x = np.ones((4, 50_000), np.float32)
    both = ["request_compression_algorithm", "response_compression_algorithm"]
    keywords = dict.fromkeys(both if module is tritonclient.http else ["compression_algorithm"], coding)
    assert np.array_equal(client.infer("fp32", inputs(module, x), **keywords).as_numpy("y"), x)


def test_an_error_reaches_the_caller(client, module):
    with pytest.raises(
        InferenceServerException, match=r"'x': expected FP32 \[batch, 3\], but got FP32 \[2, 2\]"
    ):
        client.infer("test", inputs(module, X[:, :2]))


def test_json_inputs_and_outputs(served):
    http = tritonclient.http
    with http.InferenceServerClient(address(served, http)) as client:
        wanted = [http.InferRequestedOutput("y", binary_data=False)]
        result = client.infer("test", inputs(http, binary_data=False), outputs=wanted)
    assert result.get_output("y")["data"] == (X * 2).ravel().tolist()


def test_async_infer_over_http(served):
    http = tritonclient.http
    with http.InferenceServerClient(address(served, http), concurrency=4) as client:
        calls = [client.async_infer("test", inputs(http, X + n)) for n in range(8)]
        assert all(np.array_equal(c.get_result().as_numpy("y"), (X + n) * 2) for n, c in enumerate(calls))


def test_async_infer_and_a_stream_over_grpc(served):
    results, rpc = queue.Queue(), tritonclient.grpc

    def done(result, error):
        results.put(error or result.as_numpy("y"))

    with rpc.InferenceServerClient(served.grpc) as client:
        client.async_infer("test", inputs(rpc), done)
        assert np.array_equal(results.get(timeout=30), X * 2)
        client.start_stream(done)
        for n in range(300):
            client.async_stream_infer("test", inputs(rpc, X + 20 + n))
        assert all(np.array_equal(results.get(timeout=30), (X + 20 + n) * 2) for n in range(300))
        client.stop_stream()
    assert results.empty()


@pytest.mark.parametrize("aio", [tritonclient.http.aio, tritonclient.grpc.aio], ids=["http", "grpc"])
async def test_the_asyncio_clients(served, aio):
    async with aio.InferenceServerClient(address(served, aio)) as client:
        assert await client.is_model_ready("test")
        results = await asyncio.gather(*(client.infer("test", inputs(aio, X + n)) for n in range(8)))
    assert all(np.array_equal(result.as_numpy("y"), (X + n) * 2) for n, result in enumerate(results))


async def test_the_asyncio_stream(served):
    aio = tritonclient.grpc.aio

    async def requests():
        for n in range(3):
            yield {"model_name": "test", "inputs": inputs(aio, X + n)}

    async with aio.InferenceServerClient(served.grpc) as client:
        answers = [result.as_numpy("y") async for result, _ in client.stream_infer(requests())]
    assert np.array_equal(answers, [(X + n) * 2 for n in range(3)])
