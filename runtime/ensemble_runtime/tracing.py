"""OpenTelemetry spans. With tracing off no span is ever made: callers test `call.span is not None`."""

import asyncio
import os
from collections.abc import Iterable, Mapping
from typing import Any

from ensemble_runtime.errors import LoadError

_provider: Any = None
_tracer: Any = None


def configure(service: str, pod: str) -> None:
    """Switch tracing on if the standard variables name a collector."""
    global _provider, _tracer
    if not (os.getenv("OTEL_EXPORTER_OTLP_ENDPOINT") or os.getenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")):
        return
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise LoadError("tracing needs the otel extra: pip install 'ensemble-serving[otel]'") from None
    ours = Resource.create({"service.name": f"{service}-{pod}"})
    _provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()))
    _provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    _tracer = _provider.get_tracer("ensemble-serving")


def shutdown() -> None:
    if _provider is not None:
        _provider.shutdown()


def accept(name: str, headers: Mapping[str, str]) -> Any:
    """A span for work that came from another process; None if tracing is off or it is not sampled."""
    if _tracer is None:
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
        error = None if answer.cancelled() else answer.exception()
        end(span, "cancelled" if answer.cancelled() else getattr(error, "kind", "ok"))

    answer.add_done_callback(finish)
