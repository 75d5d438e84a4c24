import contextlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import numpy as np
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from ensemble_runtime.errors import ModelError
from tests.faults.sockets import connect, start_request
from tests.observing.load import paused
from tests.serving import eventually, python_model, serve, service

PICKY = "def predict(x):\n    assert x.min() >= 0, f'the secret {x}'\n    return x"
IMPORTED = """
import sys
import numpy as np
def predict(x):
    return np.array([any(name.startswith("opentelemetry") for name in sys.modules)])
"""
X = {"x": np.float32([[1, 2]])}


class Span(NamedTuple):
    process: str
    name: str
    trace: str
    id: str
    parent: str
    links: list[str]
    attributes: dict
    error: str


@contextlib.contextmanager
def collector():
    """Speaks OTLP over HTTP, and gives its address and the spans that have come."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for sender in ExportTraceServiceRequest.FromString(body).resource_spans:
                process = values(sender.resource.attributes)["service.name"]
                for s in (span for scope in sender.scope_spans for span in scope.spans):
                    ids = s.trace_id.hex(), s.span_id.hex(), s.parent_span_id.hex()
                    links = [link.span_id.hex() for link in s.links]
                    spans.append(Span(process, s.name, *ids, links, values(s.attributes), s.status.message))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


def values(attributes):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in attributes}


@pytest.fixture(scope="module")
def traced():
    pairs = {"maxBatchSize": 2, "maxQueueDelay": "30s"}
    models = [python_model("near", PICKY, colocateWith="router"), python_model("far", PICKY, batching=pairs)]
    steps = [{"name": "one", "model": "near"}, {"name": "two", "model": "far", "inputs": {"x": "one"}}]
    with collector() as (url, spans):
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_BSP_SCHEDULE_DELAY": "20"}
        with serve(service({"models": models, "steps": steps}), True, env) as served:
            served.tracing = env
            yield served, spans


def context(digit, sampled=True):
    return {"traceparent": f"00-{digit * 32}-{digit * 16}-{sampled:02d}"}


def way(spans, trace_digit, last):
    """The spans from a caller down to the one called `last`, by parents and by links to shared work."""
    path = [span for span in spans if span.parent == trace_digit * 16]
    while path and (path[-1].process, path[-1].name) != last:
        below = [s for s in spans if s.parent == path[-1].id or s.id in path[-1].links]
        # Of the first step and the second, follow the second.
        below = [s for s in below if s not in path and not s.name.endswith((" one", " near"))]
        if not below:
            return None
        path.append(min(below, key=lambda span: span.parent != path[-1].id))
    return path


def start(served, digit, connection=None):
    body = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}]})
    headers = f"traceparent: {context(digit)['traceparent']}\r\n"
    return start_request(served, body.encode(), headers=headers, connection=connection)


@pytest.mark.parametrize(("digits", "grouped"), [("ab", False), ("12", True)], ids=["apart", "in one group"])
def test_two_requests_can_each_be_followed_into_the_batch_that_they_share_in_another_process(
    traced, digits, grouped
):
    served, spans = traced
    if grouped:
        connections = [connect(served) for _ in digits]
        for connection in connections:  # an answer shows that the router has accepted it
            assert start_request(served, b"{}", connection=connection).recv(2**16).startswith(b"HTTP/1.1 400")
        with paused(served.member("router-0").pid):  # so that it finds both at once
            for digit, connection in zip(digits, connections, strict=True):
                start(served, digit, connection)
    else:
        connections = [start(served, digits[0])]
        eventually(lambda: served.metric("ensemble_queued_rows", model="far"))
        connections.append(start(served, digits[1]))
    for connection in connections:
        with connection:
            assert connection.recv(2**16).startswith(b"HTTP/1.1 200")
    ways = [eventually(lambda d=digit: way(spans, d, ("test-far", "batch far")), 10) for digit in digits]
    for digit, path in zip(digits, ways, strict=True):
        assert [(span.process, span.name) for span in path] == [
            ("test-router", "test"),
            ("test-router", "step two"),
            ("test-router", "queue far"),
            ("test-router", "batch far"),
            ("test-far", "model far"),
            ("test-far", "queue far"),
            ("test-far", "batch far"),
        ]
        request = path[0]
        assert request.trace == digit * 32
        steps = [span for span in spans if span.parent == request.id or span.id in request.links]
        assert sorted(step.name for step in steps) == ["step one", "step two"]
        assert all(step.parent == request.id or request.id in step.links for step in steps)
    first_shared = [ours == theirs for ours, theirs in zip(*ways, strict=True)].index(True)
    assert ways[0][first_shared].name == ("step two" if grouped else "batch far")
    assert ways[0][first_shared:] == ways[1][first_shared:]
    assert ways[0][-1].attributes == {"ensemble.batch.rows": 2}


def test_a_remote_step_has_a_queue_of_its_own_and_passes_the_trace_on(traced):
    served, spans = traced
    steps = [{"name": "other", "remote": {"url": served.url, "model": "test"}}]
    with serve(service({"steps": steps}, "front"), env=served.tracing) as front:
        front.infer({"x": np.float32([[1, 2], [3, 4]])}, headers=context("7"))
        path = eventually(lambda: way(spans, "7", ("test-router", "test")), 10)
        assert front.metric("ensemble_queue_duration_seconds_count", model="remote/other") == 1
    names = ["front", "step other", "queue remote/other", "batch remote/other", "test"]
    assert [span.name for span in path] == names


def test_a_failure_gives_its_kind_to_the_trace_and_the_trace_to_the_log_but_no_data_to_either(traced):
    served, spans = traced
    with pytest.raises(ModelError, match="the secret"):
        served.infer({"x": np.float32([[-1, 12345]])}, headers=context("c"))
    [root] = eventually(lambda: [span for span in spans if span.parent == "c" * 16])
    assert root.error == "model"
    assert f"trace_id='{'c' * 32}'" in served.log
    assert "12345." not in str(spans) + served.log


def test_a_request_that_its_caller_did_not_sample_leaves_no_span_in_any_process(traced):
    served, spans = traced
    pair = {"x": np.ones((2, 2), np.float32)}
    served.infer(pair, headers=context("d", sampled=False))
    served.infer(pair, headers=context("e"))
    eventually(lambda: way(spans, "e", ("test-far", "batch far")))
    assert {span.trace for span in spans} <= {digit * 32 for digit in "abce127"}


def test_with_tracing_off_nothing_of_it_is_imported():
    model = python_model("m", IMPORTED, {"x": "FP32 n 2"}, {"imported": "BOOL 1"})
    with serve(service({"models": [model]})) as served:
        assert served.infer(X, headers=context("a"))["imported"].tolist() == [False]


@pytest.mark.parametrize(
    ("setting", "prelude", "said"),
    [
        ({"OTEL_SDK_DISABLED": "true"}, "", ""),
        ({"OTEL_TRACES_EXPORTER": "none"}, "", ""),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "", "not by gRPC"),
        ({}, "sys.modules['opentelemetry'] = None", "needs the `otel` extra"),
    ],
)
def test_tracing_stays_off_where_it_is_disabled_or_cannot_work(setting, prelude, said):
    script = f"""import sys; {prelude}
from ensemble_runtime.observability import tracing
tracing.configure("s", "p")
assert tracing.accept("s", {{}}) is None and not sys.modules.get("opentelemetry")"""
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1", **setting}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0 and said in done.stderr, done.stderr
