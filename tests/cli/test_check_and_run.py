import socket
import subprocess
import sys

import httpx
import numpy as np
import pytest
import yaml

from ensemble_runtime.errors import InvalidError
from tests.serving import ensemblectl, python_model, serve, service

DOUBLE = "def predict(x): return x * 2"
ONES = np.ones((1, 2), np.float32)


def written(tmp_path, *documents):
    (tmp_path / "m.yaml").write_text(yaml.safe_dump_all(documents, default_style='"', sort_keys=False))
    return tmp_path / "m.yaml"


def test_check_reports_every_problem_of_every_file_and_exits_1(tmp_path):
    good = written(tmp_path, service({"models": [python_model("a", DOUBLE)]}))
    bad = tmp_path / "bad.yaml"
    bad.write_text(good.read_text() + '  timeout: 5\n  "rolout": Recreate\n')
    assert ensemblectl("check", good).returncode == 0
    result, lines = ensemblectl("check", good, bad), len(bad.read_text().splitlines())
    assert (result.returncode, result.stdout) == (1, f"{good}: test is valid\n")
    assert f"{bad}:{lines - 1}: spec.timeout: a duration needs a unit" in result.stderr
    assert f"{bad}:{lines}: spec.rolout: unknown field; did you mean 'rollout'?" in result.stderr


@pytest.mark.parametrize("split", [[], ["--split"]])
def test_a_model_that_cannot_load_ends_the_run_with_its_own_error(tmp_path, split):
    file = written(tmp_path, service({"models": [python_model("a", "import no_such_module")]}))
    result = ensemblectl("run", file, "--port", 0, *split)
    assert result.returncode == 1
    assert "model 'a'" in result.stderr and "no_such_module" in result.stderr
    assert "Traceback" not in result.stderr and "--verbose shows the traceback" in result.stderr


@pytest.mark.parametrize(
    ("code", "split"),
    [("import no_such_module\npredict = abs", ["--split"]), ("def predict(x): import no_such_module", [])],
    ids=["at import", "in the warm-up"],
)
def test_verbose_shows_the_line_at_which_a_load_failed(tmp_path, code, split):
    file = written(tmp_path, service({"models": [python_model("a", code)]}))
    result = ensemblectl("run", file, "--port", 0, "--verbose", *split)
    assert result.returncode == 1
    assert 'File "code of a", line 1' in result.stderr


def test_a_port_in_use_is_refused_even_if_its_owner_would_share_it(tmp_path):
    file = written(tmp_path, service({"models": [python_model("a", DOUBLE)]}))
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        result = ensemblectl("run", file, "--port", taken.getsockname()[1], "--grpc-port", 0)
    assert result.returncode == 1 and "already in use" in result.stderr and "--port" in result.stderr


def test_a_file_with_several_services_needs_a_name(tmp_path):
    spec = {"models": [python_model("a", DOUBLE)]}
    file = written(tmp_path, service(spec, "first"), service(spec, "second"))
    assert "'first', 'second'; choose one with --name" in ensemblectl("run", file, "--port", 0).stderr
    with serve(file, arguments=["--name", "second"]) as served:
        assert served.name == "second"


@pytest.mark.parametrize("split", [False, True])
def test_config_maps_and_env_of_the_file_reach_the_models_and_a_wrong_request_harms_nothing(split):
    code = "import os\ndef predict(x): return x * int(os.environ['FACTOR'])"
    stored = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "code"}, "data": {"m.py": code}}
    model = python_model("a", None, uri="configmap://code/m.py", env=[{"name": "FACTOR", "value": "3"}])
    with serve([stored, service({"models": [model]})], split) as served:
        with pytest.raises(InvalidError, match=r"input 'x': expected FP32 \[batch, 2\], but got FP32 \[2\]"):
            served.infer({"x": ONES[0]})
        assert served.infer({"x": ONES})["y"].tolist() == [[3, 3]]


def test_one_process_refuses_two_values_of_a_variable_and_says_what_it_ignores(tmp_path):
    secret = {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}
    models = [python_model(name, DOUBLE, env=[{"name": "MODE", "value": name}, secret]) for name in "ab"]
    file = written(tmp_path, service({"models": models, "combine": {"method": "mean"}}))
    result = ensemblectl("run", file, "--port", 0)
    assert result.returncode == 1
    assert "'a' and 'b' set MODE to different values" in result.stderr and "--split" in result.stderr
    assert "a: ignoring `valueFrom` of TOKEN" in result.stderr


def test_under_split_colocated_models_share_a_process_and_router_replicas_share_the_port():
    def reporter(name, **fields):
        code = "import os, numpy\ndef predict(x): return numpy.full(len(x), os.getpid())"
        return python_model(name, code, outputs={"pid": "INT64 batch"}, **fields)

    models = [reporter("a"), reporter("b", colocateWith="a"), reporter("c", colocateWith="router")]
    with serve(
        service({"models": models, "combine": {"method": "all"}, "router": {"replicas": 2}}), True
    ) as served:
        body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 1]}]}
        with httpx.Client(headers={"Connection": "close"}, trust_env=False) as http:
            replies = [http.post(f"{served.model_url}/infer", json=body).json() for _ in range(40)]
        seen = {tuple(output["data"][0] for output in reply["outputs"]) for reply in replies}
        host = served.member("a-0").pid
        assert seen == {(host, host, served.member(f"router-{index}").pid) for index in range(2)}


def test_the_server_imports_no_framework():
    code = (
        "import sys, ensemble_runtime.server.main; print({'torch', 'onnxruntime', 'kopf'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
