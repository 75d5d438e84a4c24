"""Turns tracing on in this process, and counts the spans that have not ended."""

from collections import Counter

from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

from ensemble_runtime.observability import tracing


class OpenSpans(SpanProcessor):
    """A span that is ended twice is not seen here: OpenTelemetry logs a warning for it."""

    def __init__(self, monkeypatch):
        self._counts = Counter()
        provider = TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(self)
        self.tracer = provider.get_tracer("test")
        monkeypatch.setattr(tracing, "enabled", True)
        monkeypatch.setattr(tracing, "_tracer", self.tracer)

    @property
    def names(self):
        return sorted(self._counts.elements())

    def on_start(self, span, parent_context=None):
        self._counts[span.name] += 1

    def on_end(self, span):
        self._counts[span.name] -= 1
