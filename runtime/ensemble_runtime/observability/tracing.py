"""OpenTelemetry spans. With tracing off no span is ever made: callers test `call.span is not None`."""

import asyncio
import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any

log = logging.getLogger(__name__)

enabled = False  # read it as `tracing.enabled`, since `configure` sets it

_provider: Any = None
_tracer: Any = None
_early_sampler: Any = None


def configure(service: str, pod: str) -> None:
    """Switch tracing on if the standard variables name a collector. Serving never fails for its sake."""
    global enabled, _provider, _tracer, _early_sampler
    if not (os.getenv("OTEL_EXPORTER_OTLP_ENDPOINT") or os.getenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")):
        return
    if os.getenv("OTEL_SDK_DISABLED", "").lower() == "true" or os.getenv("OTEL_TRACES_EXPORTER") == "none":
        return
    if os.getenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", os.getenv("OTEL_EXPORTER_OTLP_PROTOCOL")) == "grpc":
        log.warning("tracing is off: spans are sent as http/protobuf, usually to port 4318, and not by gRPC")
        return
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        log.warning("tracing is off: it needs the `otel` extra of ensemble-serving")
        return
    from ensemble_runtime.observability.sampling import EarlySampler, TraceIds

    ids = TraceIds()
    ours = Resource.create({"service.name": f"{service}-{pod}"})
    _provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()), id_generator=ids)
    _provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    _tracer = _provider.get_tracer("ensemble-serving")
    _early_sampler = EarlySampler(_provider.sampler, ids)
    enabled = True


def shutdown() -> None:
    if _provider is not None:
        _provider.shutdown()


def accept(name: str, headers: Mapping[str, str]) -> Any:
    """A span for work that came from another process; None if tracing is off or it is not sampled."""
    if not enabled or _early_sampler.drops(name, headers):
        return None
    from opentelemetry import propagate, trace

    span = _tracer.start_span(name, propagate.extract(headers), trace.SpanKind.SERVER)
    return span if span.is_recording() else None


def headers_of(span: Any) -> dict[str, str]:
    """What `accept` needs in the next process."""
    from opentelemetry import propagate, trace

    headers: dict[str, str] = {}
    propagate.inject(headers, trace.set_span_in_context(span))
    return headers


def log_fields(span: Any) -> dict[str, str]:
    return {} if span is None else {"trace_id": f"{span.get_span_context().trace_id:032x}"}


def child(name: str, parent: Any, others: Iterable[Any] = ()) -> Any:
    """A span under `parent`. A shared batch has one parent, and links both ways with the `others`."""
    from opentelemetry import trace

    span = _tracer.start_span(name, trace.set_span_in_context(parent))
    for other in others:
        span.add_link(other.get_span_context())
        other.add_link(span.get_span_context())
    return span


def end(span: Any, outcome: str) -> None:
    """An error's text may quote the caller's data, so only its kind is kept."""
    from opentelemetry import trace

    if outcome != "ok":
        span.set_status(trace.StatusCode.ERROR, outcome)
    span.end()


def end_with(span: Any, answer: asyncio.Future[Any]) -> None:
    def finish(_: object) -> None:
        if answer.cancelled():
            end(span, "cancelled")
        else:
            end(span, getattr(error, "kind", "internal") if (error := answer.exception()) else "ok")

    answer.add_done_callback(finish)
