import asyncio
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest

from ensemble_runtime import AsyncClient, Client
from ensemble_runtime.errors import (
    DeadlineError,
    InvalidError,
    ModelError,
    NotFoundError,
    UnauthorizedError,
    UnavailableError,
)
from tests.protocol.zoo import ROWS_A_PASS, zoo
from tests.serving import eventually, serve

KEY = "open sesame"
ROWS = np.arange(20, 20 + 3 * 10, dtype=np.float32).reshape(10, 3)


@pytest.fixture(scope="module")
def served():
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}, "stringData": {"k": KEY}}
    with serve([zoo(auth={"secretName": "keys"}), secret]) as running:
        yield running


@pytest.fixture
def client(served):
    with Client(served.url, key=KEY, concurrency=4) as opened:
        yield opened


def joined(slices):
    assert sorted(piece.row_offset for piece in slices) == list(range(0, len(ROWS), ROWS_A_PASS))
    return np.concatenate([piece["y"] for piece in sorted(slices, key=lambda piece: piece.row_offset)])


def test_importing_the_clients_loads_no_framework_and_nothing_of_the_server():
    code = (
        "import sys, ensemble_runtime; assert not {'numpy', 'aiohttp'} & sys.modules.keys();"
        "from ensemble_runtime import AsyncClient, Client; print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"aiohttp.web", "pydantic", "grpc", "google.protobuf", "torch", "prometheus_client"}


def test_arrays_come_back_writable_with_the_rest_of_the_response(client):
    outputs = client.infer("test", {"x": ROWS[::2].astype(">f4")}, id="r-1")
    outputs["y"] /= 2
    assert np.array_equal(outputs["y"], ROWS[::2])
    assert (outputs.id, list(outputs.parameters), client.models()[0]) == ("r-1", ["revision"], "test")


def test_plain_values_take_the_models_datatypes(client):
    assert client.infer("test", {"x": [1, 2, 3]})["y"].tolist() == [[2, 4, 6]]
    assert client.infer("bytes", {"x": "naïve"})["y"].tolist() == [["naïve".encode()]]
    assert client.infer("bytes", {"x": np.array([["a", "bc"]])})["y"].tolist() == [[b"a", b"bc"]]
    assert client.infer("uint64", {"x": [[1, 2**64 - 1]]})["y"].tolist() == [[1, 2**64 - 1]]
    assert client.infer("bool", {"x": [[]]})["y"].shape == (1, 0)
    outputs = client.infer("pair", {"a": [5.0], "b": [2], "scale": 3}, outputs=["sum"])
    assert {name: array.tolist() for name, array in outputs.items()} == {"sum": [21]}


@pytest.mark.parametrize(
    ("model", "x"),
    [
        ("int8", [[1.9]]),
        ("int8", [[300]]),
        ("uint64", [[-1]]),
        ("int64", [[2**63]]),
        ("int64", [[float("nan")]]),
        ("fp16", [[70000]]),
        ("fp32", [["1.5 m"]]),
        ("int32", [[None]]),
        ("fp32", [[True]]),
        ("fp32", [[True, 2.5]]),
        ("int32", [[True, 2]]),
        ("fp32", [[1, 2], [3]]),
        ("bool", [[2]]),
        ("bytes", [[1]]),
        ("fp32", np.ones((1, 1), np.complex64)),
        ("fp32", np.ones((1, 1), np.float64)),
    ],
)
def test_a_value_that_would_change_is_refused(client, model, x):
    with pytest.raises(InvalidError, match="'x'"):
        client.infer(model, {"x": x})


async def test_metadata_of_an_earlier_revision_is_fetched_again(served, client):
    earlier = {"inputs": [{"name": "old", "datatype": "FP32", "shape": [-1, 3]}]}
    async with AsyncClient(served.url, key=KEY) as other:
        client._transport.known["test"] = other._transport.known["test"] = earlier
        answers = client.infer("test", {"x": [1, 2, 3]}), await other.infer("test", {"x": [1, 2, 3]})
    assert [answer["y"].tolist() for answer in answers] == [[[2, 4, 6]]] * 2


def test_errors_are_typed(served, client, tmp_path):
    with pytest.raises(NotFoundError):
        client.infer("../nobody?", {"x": ROWS})
    with pytest.raises(ModelError, match="unlucky"):
        client.submit("test", {"x": [13, 0, 0]}).result()
    with pytest.raises(DeadlineError, match="deadline passed"):
        client.infer("gate", {"folder": str(tmp_path)}, parameters={"timeout": 1000})
    with (
        Client(served.url, key=KEY, timeout=0.05) as hasty,
        pytest.raises(DeadlineError, match="client's timeout"),
    ):
        hasty.infer("gate", {"folder": np.array([str(tmp_path)])})
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with (
            Client(f"127.0.0.1:{unused.getsockname()[1]}") as lost,
            pytest.raises(UnavailableError, match="nothing is listening"),
        ):
            lost.models()
    with pytest.raises(TypeError, match="output"):
        client.infer("test", {"x": ROWS}, output=["y"])


def test_the_key_comes_from_the_environment_unless_one_is_given(served, monkeypatch):
    monkeypatch.setenv("ENSEMBLE_KEY", f"{KEY}\n")
    with Client(served.url) as right, Client(served.url, key="wrong") as wrong:
        assert right.metadata("test")["name"] == "test"
        with pytest.raises(UnauthorizedError):
            wrong.infer("test", {"x": ROWS})


def test_submit_copies_its_inputs_and_each_future_gets_its_own_answer(client):
    buffer, futures = np.zeros((1, 3), np.float32), []
    for n in range(100, 200):
        buffer[:] = n
        futures.append(client.submit("test", {"x": buffer}))
    assert [future.result()["y"][0, 0] for future in futures] == list(range(200, 400, 2))


def test_submit_keeps_as_many_in_flight_as_asked_and_waits_once_as_many_are_queued(client, tmp_path):
    folders, futures = [tmp_path / str(n) for n in range(9)], []

    def submit_all():
        for folder in folders:
            folder.mkdir()
            futures.append(client.submit("gate", {"folder": str(folder)}))

    (caller := threading.Thread(target=submit_all)).start()
    eventually(lambda: len(list(tmp_path.glob("*/entered"))) == 4 and folders[-1].exists())
    assert len(futures) == 8
    for folder in folders:
        (folder / "open").touch()
    caller.join()
    assert [future.result()["y"][0] for future in futures] == list(map(bytes, folders))


def test_a_queued_request_can_be_cancelled_and_is_never_sent(served, tmp_path):
    (other := tmp_path / "other").mkdir()
    with Client(served.url, key=KEY, concurrency=1) as client:
        first, second = (client.submit("gate", {"folder": str(folder)}) for folder in (tmp_path, other))
        eventually((tmp_path / "entered").exists)
        assert (first.cancel(), second.cancel()) == (False, True)
        (tmp_path / "open").touch()
    assert first.done() and not (other / "entered").exists()


def test_a_callback_may_call_the_client_and_wait_and_close_waits_for_it(served, tmp_path):
    def again(_):
        futures = [client.submit("test", {"x": [n, 0, 0]}) for n in range(5)]  # more than may be queued
        answers.extend([*(future.result() for future in futures), client.infer("test", {"x": [5, 0, 0]})])

    answers = []
    with Client(served.url, key=KEY, concurrency=1) as client:
        client.submit("gate", {"folder": str(tmp_path)}).add_done_callback(again)
        (tmp_path / "open").touch()
    assert [outputs["y"][0, 0] for outputs in answers] == [0, 2, 4, 6, 8, 10]


def test_a_program_that_never_closes_its_client_finishes_what_it_submitted_and_ends(served):
    code = f"""from ensemble_runtime import Client
client = Client({served.url!r}, key={KEY!r})
for n in range(3):
    future = client.submit("test", {{"x": [n, 0, 0]}})
    future.add_done_callback(lambda done: print(end=f"{{done.result()['y'][0, 0]}} "))"""
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (sorted(ended.stdout.split()), ended.stderr) == (["0.0", "2.0", "4.0"], "")


async def test_the_blocking_client_works_inside_a_running_loop(client):
    assert np.array_equal((await asyncio.wrap_future(client.submit("test", {"x": ROWS})))["y"], ROWS * 2)
    assert np.array_equal(joined(list(client.stream("test", {"x": ROWS}))), ROWS * 2)


def test_a_dropped_client_finishes_what_it_submitted_and_leaves_no_thread(served, tmp_path):
    before = set(threading.enumerate())
    future = Client(served.url, key=KEY).submit("gate", {"folder": str(tmp_path)})
    (tmp_path / "open").touch()
    assert future.result()["y"][0] == bytes(tmp_path)
    eventually(lambda: set(threading.enumerate()) <= before)


def test_a_closed_client_refuses_calls(client):
    client.close()
    for call in (client.infer, client.submit):
        with pytest.raises(RuntimeError, match="closed"):
            call("test", {"x": ROWS})


def test_a_stream_yields_slices_and_raises_a_late_error(client):
    assert np.array_equal(joined(list(client.stream("test", {"x": ROWS}))), ROWS * 2)
    stream = client.stream("test", {"x": np.float32([[1, 1, 1]] * 10 * ROWS_A_PASS + [[13, 0, 0]])})
    assert next(stream).row_offset == 0
    with pytest.raises(ModelError, match="unlucky"):
        list(stream)


def test_an_abandoned_stream_does_not_spoil_the_next_call(client):
    stream = client.stream("test", {"x": np.ones((1000, 3), np.float32)})
    next(stream)
    stream.close()
    assert np.array_equal(client.infer("test", {"x": ROWS})["y"], ROWS * 2)


async def test_the_async_client_does_the_same(served):
    async with AsyncClient(served.url, key=KEY, concurrency=4) as client:
        assert (await client.models())[0] == "test"
        answers = await asyncio.gather(*(client.submit("test", {"x": [n, 0, 0]}) for n in range(20, 40)))
        assert [outputs["y"][0, 0] for outputs in answers] == list(range(40, 80, 2))
        assert np.array_equal(joined([piece async for piece in client.stream("test", {"x": ROWS})]), ROWS * 2)
        with pytest.raises(InvalidError, match="missing input"):
            await client.infer("test", {})


async def test_cancelling_an_async_call_stops_its_work(served, tmp_path):
    async with AsyncClient(served.url, key=KEY) as client:
        task = client.submit("gate", {"folder": str(tmp_path)})
        await asyncio.to_thread(eventually, (tmp_path / "entered").exists)
        task.cancel()
        await asyncio.to_thread(eventually, (tmp_path / "cancelled").exists)
        assert np.array_equal((await client.infer("test", {"x": ROWS}))["y"], ROWS * 2)
