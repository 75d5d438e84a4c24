"""A request is traced exactly when OpenTelemetry's own tracer would trace it."""

import random

import pytest
from opentelemetry import propagate
from opentelemetry.exporter.otlp.proto.http import trace_exporter
from opentelemetry.propagators.composite import CompositePropagator
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ensemble_runtime.observability import tracing

SAMPLERS = [
    f"{base}{kind}" for base in ("", "parentbased_") for kind in ("always_on", "always_off", "traceidratio")
]
TRACE, SPAN = "ab" * 16, "cd" * 8
MALFORMED = [
    "",
    "-00",
    f"00-{'0' * 32}-{SPAN}-00",
    f"00-{TRACE}-{'0' * 16}-00",
    f"00-{TRACE.upper()}-{SPAN}-00",
    f"ff-{TRACE}-{SPAN}-00",
    f"00-{TRACE}-{SPAN}-00-00",
]


class OtherHeader(TraceContextTextMapPropagator):
    _TRACEPARENT_HEADER_NAME = "other"


@pytest.fixture
def configure(monkeypatch):
    def configure(sampler, propagator=None):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1")
        monkeypatch.setenv("OTEL_TRACES_SAMPLER", sampler)
        monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.25")
        propagate.set_global_textmap(propagator or default)
        tracing.configure("s", "p")
        return TracerProvider(shutdown_on_exit=False)

    default = propagate.get_global_textmap()
    monkeypatch.setattr(trace_exporter, "OTLPSpanExporter", InMemorySpanExporter)
    for name in ("enabled", "_provider", "_tracer", "_early_sampler"):  # to have them put back afterwards
        monkeypatch.setattr(tracing, name, getattr(tracing, name))
    random.seed(0)
    yield configure
    tracing.shutdown()
    propagate.set_global_textmap(default)


def traceparent(flags):
    return f"00-{random.getrandbits(128):032x}-{random.getrandbits(64):016x}-{flags:02x}"


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_request_with_a_parent_is_traced_when_the_sdk_would_trace_it(configure, sampler):
    reference = configure(sampler).get_tracer("reference")
    for flags in [0, 1, 2, 3, 8, 9] * 20:
        headers = {"traceparent": traceparent(flags), "tracestate": "a=b"}
        wanted = reference.start_span("s", propagate.extract(headers))
        span = tracing.accept("s", headers)
        assert (span is not None) == wanted.is_recording()
        if span is not None:
            assert span.parent == wanted.parent


@pytest.mark.parametrize("headers", [{}, *({"traceparent": value} for value in MALFORMED)])
def test_requests_without_a_valid_parent_are_traced_at_the_rate_and_with_ids_that_others_sample_too(
    configure, headers
):
    sampler = configure("parentbased_traceidratio").sampler
    spans = [tracing.accept("s", headers) for _ in range(1000)]
    ids = [span.get_span_context().trace_id for span in spans if span is not None]
    assert 200 < len(ids) < 300
    assert len(set(ids)) == len(ids)
    assert all(sampler.should_sample(None, trace_id, "s").decision.is_sampled() for trace_id in ids)


def test_another_propagator_decides_by_its_own_header(configure):
    configure("parentbased_always_off", OtherHeader())
    assert tracing.accept("s", {"other": traceparent(1), "traceparent": traceparent(0)}) is not None
    assert tracing.accept("s", {"other": traceparent(1)}) is not None
    assert tracing.accept("s", {"traceparent": traceparent(1)}) is None


def test_without_a_propagator_a_traceparent_is_ignored(configure):
    configure("parentbased_always_on", CompositePropagator([]))
    assert tracing.accept("s", {"traceparent": traceparent(0)}) is not None


def test_no_span_is_started_for_a_request_that_is_not_sampled(configure, monkeypatch):
    configure("parentbased_always_off")
    monkeypatch.setattr(tracing._tracer, "start_span", lambda *_: pytest.fail("a span was started"))
    assert tracing.enabled
    assert tracing.accept("s", {}) is None
    assert tracing.accept("s", {"traceparent": traceparent(0)}) is None
