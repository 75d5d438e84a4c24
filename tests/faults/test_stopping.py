"""SIGTERM and Ctrl-C: nothing in flight is lost, and no process is left."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from benchmarks.chaos import faults
from benchmarks.chaos.load import ask, model, steady
from benchmarks.chaos.subject import Order
from tests.faults.sockets import LARGE, asking_for, read_to_end, start_request
from tests.serving import eventually, serve, service


def family(served):
    return psutil.Process(served.process.pid).children(recursive=True)


def gone(processes):
    """A zombie has ended too; it only waits for whoever has adopted it."""
    running = {p.pid for p in psutil.process_iter(["status"]) if p.info["status"] != psutil.STATUS_ZOMBIE}
    return running.isdisjoint(process.pid for process in processes)


@pytest.mark.parametrize("split", [False, True])
def test_after_sigterm_traffic_that_keeps_coming_is_answered_and_the_exit_is_clean(split):
    with serve(service({"models": [model(replicas=2, options={"seconds": 0.005})]}), split) as served:
        with steady(served.model_url) as caller:
            eventually(lambda: caller.outcomes["right"])
            if split:  # first a model's replica, as in a rollout
                faults.wait_for_replicas(served, 2)
                served.member("victim-0").terminate()
                eventually(lambda: "victim-0 ended with status 0" in served.log)
            children, before = family(served), caller.outcomes["right"]
            served.process.terminate()
            eventually(lambda: served.http.get(f"{served.url}/v2/health/ready").status_code == 503)
            time.sleep(2)
        assert (list(caller.outcomes), caller.outcomes["right"] > before) == (["right"], True)
        assert served.process.wait(60) == 0
        assert gone(children)


@pytest.mark.parametrize("split", [False, True])
def test_ctrl_c_finishes_what_is_in_flight_and_leaves_no_child(split, tmp_path):
    models = [model(options={"folder": str(tmp_path)}), LARGE | {"colocateWith": "router"}]
    spec = {"models": models, "steps": [{"name": "double", "model": "victim"}]}
    with serve(service(spec), split) as served, ThreadPoolExecutor() as pool:
        assert ask(served.model_url, Order.START_CHILD) == "right"
        children = family(served)
        assert "sleep" in [child.name() for child in children]
        (tmp_path / "computed").write_text("")
        waiting = pool.submit(ask, served.model_url, Order.WAIT)
        eventually((tmp_path / "computed").read_text)
        unread = start_request(served, asking_for(20_000_000), model="large", headers="Connection: close\r\n")
        assert unread.recv(12) == b"HTTP/1.1 200"

        served.process.send_signal(signal.SIGINT)
        eventually(lambda: "draining" in served.log)
        (tmp_path / "open").touch()
        assert waiting.result() == "right"
        time.sleep(0.3)  # it would have left by now, if it did not wait for the answer to be read
        assert read_to_end(unread).endswith(b"\1" * 20_000_000)
        assert served.process.wait(60) == 0
        eventually(lambda: gone(children), 10)


def test_members_and_their_children_end_when_the_supervisor_is_killed():
    with serve(service({"models": [model()]}), split=True) as served:
        assert ask(served.model_url, Order.START_CHILD) == "right"
        children = family(served)
        served.process.kill()
        assert len(children) == 3
        eventually(lambda: gone(children), 20)
