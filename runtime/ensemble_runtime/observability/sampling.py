"""Asks OpenTelemetry's sampler about a request before a span is built for it.

`Tracer.start_span` builds contexts and ids even for a request that it then drops, and at a low sampling rate
that is nearly all the cost of tracing. This module is imported only when tracing is on.
"""

import re
from collections.abc import Mapping

from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import Decision, Sampler

_W3C_HEADERS = {"traceparent", "tracestate", "baggage"}
# The usual form of a W3C header whose `sampled` flag is clear. The propagator reads every other form.
_UNSAMPLED_TRACEPARENT = re.compile(r"00-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-0[02]")
_NO_PARENT = Context()
# The samplers that OTEL_TRACES_SAMPLER can name read a parent's flags and the trace id, which is passed
# apart. So one context can stand for every unsampled parent.
_UNSAMPLED_PARENT = trace.set_span_in_context(
    trace.NonRecordingSpan(trace.SpanContext(trace_id=1, span_id=1, is_remote=True)), _NO_PARENT
)


class TraceIds(RandomIdGenerator):
    """Random ids. A trace's id can be seen before the trace starts, because a sampler decides by it."""

    def __init__(self) -> None:
        self.upcoming = super().generate_trace_id()

    def generate_trace_id(self) -> int:
        trace_id = self.upcoming
        self.upcoming = super().generate_trace_id()
        return trace_id


class EarlySampler:
    def __init__(self, sampler: Sampler, ids: TraceIds) -> None:
        self._sampler = sampler
        self._ids = ids
        # Other propagators, such as B3's, read more headers than they list, so they see every request.
        self._only_w3c = {"traceparent"} <= propagate.get_global_textmap().fields <= _W3C_HEADERS

    def drops(self, name: str, headers: Mapping[str, str]) -> bool:
        """Whether the tracer is certain to drop this request. If not, the tracer decides."""
        if not self._only_w3c:
            return False
        traceparent = headers.get("traceparent")
        if traceparent is None:
            dropped = self._drops(_NO_PARENT, self._ids.upcoming, name)
            if dropped:
                self._ids.generate_trace_id()  # the next request must be judged by another id
            return dropped
        unsampled = _UNSAMPLED_TRACEPARENT.fullmatch(traceparent)
        return unsampled is not None and self._drops(_UNSAMPLED_PARENT, int(unsampled[1], 16), name)

    def _drops(self, parent: Context, trace_id: int, name: str) -> bool:
        return self._sampler.should_sample(parent, trace_id, name).decision is Decision.DROP
