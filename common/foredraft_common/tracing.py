"""OpenTelemetry spans, linked by W3C trace context. Nothing is loaded unless it is configured."""

import os
from typing import Any

_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_MAX_TRACEPARENT = 256
_tracer: Any = None


def configure(role: str) -> None:
    global _tracer
    if not any(map(os.environ.get, _ENDPOINT_VARIABLES)):
        return
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    name = f"{os.environ.get('OTEL_SERVICE_NAME') or 'foredraft'}-{role}"
    provider = TracerProvider(resource=Resource.create({"service.name": name}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    _tracer = provider.get_tracer("foredraft")


class Span:
    """`traceparent` is for its children. A process that does not trace passes its parent's on."""

    def __init__(self, name: str, parent: str) -> None:
        self.traceparent = parent if len(parent) <= _MAX_TRACEPARENT and parent.isascii() else ""
        self._span: Any = None
        if _tracer:
            from opentelemetry import trace
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

            propagator, carrier = TraceContextTextMapPropagator(), {"traceparent": self.traceparent}
            self._span = _tracer.start_span(name, propagator.extract(carrier), trace.SpanKind.SERVER)
            propagator.inject(carrier, trace.set_span_in_context(self._span))
            self.traceparent = carrier["traceparent"]

    def end(self, **facts: str | int) -> None:
        """No fact may hold a user's text."""
        if self._span:
            self._span.set_attributes({f"foredraft.{name}": value for name, value in facts.items()})
            self._span.end()
