"""The server as a cluster runs it: it logs JSON, and a router speaks only for itself in /metrics."""

import contextlib
import json
import subprocess
import sys

import httpx
import psutil
import pytest

from ensemble_runtime.spec.placement import config_of, pods_of
from ensemble_runtime.spec.service import EnsembleService
from tests.control_plane import free_port
from tests.serving import eventually, python_model, service

PICKY = "def predict(x):\n    assert x.min() >= 0, f'the secret {x}'\n    return x"


def request(value, **fields):
    return {"inputs": [{"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [value] * 4}], **fields}


@pytest.fixture(scope="module")
def monitoring_ports():
    return {"m": free_port(), "router": free_port()}


@pytest.fixture(scope="module")
def pods(tmp_path_factory, monitoring_ports):
    """A client of the router, and a function that gives a pod's log."""
    folder, ports = tmp_path_factory.mktemp("pods"), {}
    whole = EnsembleService.model_validate(service({"models": [python_model("m", PICKY)]}))
    with contextlib.ExitStack() as stack:
        for pod in pods_of(whole):
            config = config_of(whole, pod, lambda linked: [f"127.0.0.1:{ports[linked.name]}"])
            file = folder / f"{pod.name}.json"
            ports[pod.name] = free_port()
            place = {"port": ports[pod.name], "grpcPort": None, "monitoringPort": monitoring_ports[pod.name]}
            file.write_text(json.dumps(config.written() | {"host": "127.0.0.1", **place}))
            log = stack.enter_context((folder / pod.name).open("w"))
            command = [sys.executable, "-m", "ensemble_runtime.server", file]
            process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(process.kill)
            sockets = psutil.Process(process.pid).net_connections
            eventually(lambda s=sockets: sum(c.status == "LISTEN" for c in s()) == 2)
        http = stack.enter_context(
            httpx.Client(base_url=f"http://127.0.0.1:{ports['router']}", trust_env=False)
        )
        eventually(lambda: http.get("/v2/health/ready").is_success)
        yield http, lambda name: (folder / name).read_text()


def test_a_failed_request_is_one_json_line_with_its_id_and_none_of_its_data(pods):
    http, log = pods
    request_id = 'order "7"\nlevel=forged'
    assert http.post("/v2/models/test/infer", json=request(-12345, id=request_id)).status_code == 500
    router, model = ([json.loads(line) for line in log(name).splitlines()] for name in ("router", "m"))
    [failure] = [line for line in router if "request_id" in line]
    wanted = {"request_id": request_id, "outcome": "model", "level": "warning", "service": "test"}
    assert wanted.items() <= failure.items() and failure["pod"] == "router"
    assert any("AssertionError" in line["message"] for line in model)
    assert "12345." not in log("router") + log("m")


def test_the_page_shows_a_model_pods_batches_and_metrics_does_not_count_them_twice(pods):
    http, _ = pods

    def batch():
        http.post("/v2/models/test/infer", json=request(1)).raise_for_status()
        return http.get("/page/live").json()["boxes"][1]["batch"]

    assert eventually(batch) == pytest.approx(2)
    assert http.get("/page/live").json()["boxes"][1]["mostRows"] == 32
    assert "ensemble_batch_rows_sum" not in http.get("/metrics").text


@pytest.mark.parametrize(("name", "model"), [("m", "m"), ("router", "test")])
def test_the_monitoring_port_has_probes_and_metrics_and_no_way_to_a_model(
    pods, monitoring_ports, name, model
):
    with httpx.Client(base_url=f"http://127.0.0.1:{monitoring_ports[name]}", trust_env=False) as http:
        assert http.get("/v2/health/live").is_success and http.get("/v2/health/ready").is_success
        assert "process_cpu_seconds_total" in http.get("/metrics").text
        refused = [
            http.post(f"/v2/models/{model}/infer", json=request(1)),
            http.post("/predict", json={"x": [1, 2]}),
            http.get("/link", headers={"Connection": "Upgrade", "Upgrade": "ensemble-link"}),
            http.get("/page/live"),
        ]
    assert [(r.status_code, "only probes and /metrics" in r.text) for r in refused] == [(404, True)] * 4


def test_explain_is_refused_unless_the_spec_allows_it(pods):
    http, _ = pods
    reply = http.post("/predict?explain=true", json={"x": [1, 2]})
    assert reply.status_code == 400 and "spec.explain: true" in reply.json()["error"]
