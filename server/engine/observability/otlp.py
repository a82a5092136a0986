"""Sends requests' spans to an OTLP collector, from a thread of its own. Only this module needs OpenTelemetry.

The SDK's `BatchSpanProcessor` isn't used: it has spans built on the event loop, drops parts of traces in a flood, and
waits 30 s for a dead collector at shutdown.
"""

import logging
import math
import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from urllib.parse import SplitResult, urlsplit

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from headway.engine.observability.tracing import RequestTrace
from headway.errors import StartupError

logger = logging.getLogger(__name__)

FLAG = "--otlp-traces-endpoint"
SCHEMES = ("grpc", "http", "https")
PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
INSECURE_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_INSECURE", "OTEL_EXPORTER_OTLP_INSECURE")
MAX_UNSENT_REQUESTS = 16_384
BATCH_SPANS = 64  # few, because encoding them keeps the interpreter from the event loop
SEND_EVERY_S = 1
FLUSH_S = 3  # how long a shutdown waits for the collector
WARN_EVERY_S = 60


class SpanSender:
    """Queues traces, and sends them from its thread. When the collector can't keep up, it drops whole requests."""

    def __init__(self, endpoint: str) -> None:
        """Raises `StartupError` for bad settings. It doesn't connect, so the collector may start later."""
        self._ended = _EndedSpans()
        _library_log.install()
        with _library_log.muted(), _blaming_variables():
            self._exporter = _exporter_for(endpoint)
            resource = Resource.create()
            if str(resource.attributes["service.name"]).startswith("unknown_service"):
                resource = resource.merge(Resource({"service.name": "headway"}))
            provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        provider.add_span_processor(self._ended)
        self._tracer = provider.get_tracer("headway")
        self._unsent: deque[RequestTrace] = deque()
        self._closing = threading.Event()
        self._warned_s = -math.inf
        self._thread = threading.Thread(target=self._run, name="otlp", daemon=True)
        self._thread.start()

    def put(self, request: RequestTrace) -> None:
        if len(self._unsent) < MAX_UNSENT_REQUESTS:
            self._unsent.append(request)
        else:
            self._warn(f"{MAX_UNSENT_REQUESTS} requests are waiting for the collector already")

    def close(self) -> None:
        """Sends what is left, for at most `FLUSH_S`."""
        self._closing.set()
        self._thread.join(FLUSH_S)
        if self._thread.is_alive():
            self._unsent.clear()
            self._warn(f"the collector didn't take the last ones within {FLUSH_S} s")
        with _library_log.muted():
            self._exporter.shutdown()

    def _run(self) -> None:
        is_last_round = False
        while not is_last_round:
            is_last_round = self._closing.wait(SEND_EVERY_S)
            while self._unsent:
                try:
                    with _library_log.muted():
                        self._send_batch()
                except Exception as error:  # its text may quote the collector's password
                    self._warn(f"sending them raised {type(error).__name__}")

    def _send_batch(self) -> None:
        spans = self._ended.spans = []
        while self._unsent and len(spans) < BATCH_SPANS:
            self._make_spans(self._unsent.popleft())
            time.sleep(0)  # lets the event loop have the interpreter
        if spans and self._exporter.export(spans) is not SpanExportResult.SUCCESS:
            self._warn(f"the collector didn't take them ({_library_log.cause or 'no answer'})")

    def _make_spans(self, request: RequestTrace) -> None:
        def nanoseconds(moment_s: float) -> int:
            return round(1e9 * request.epoch_s) + round(1e9 * moment_s)

        caller = TraceContextTextMapPropagator().extract(request.headers, Context())
        start_ns, end_ns = nanoseconds(request.stretches[0].start_s), nanoseconds(request.stretches[-1].end_s)
        span = self._tracer.start_span(
            "llm_request", caller, trace.SpanKind.SERVER, request.attributes, start_time=start_ns
        )
        if not span.is_recording():  # it wasn't sampled
            return
        parent = trace.set_span_in_context(span, Context())
        for phase, start_s, end_s, is_merged in request.stretches:
            attributes = {"headway.merged": True} if is_merged else None
            child = self._tracer.start_span(phase.value, parent, attributes=attributes, start_time=nanoseconds(start_s))
            child.end(nanoseconds(end_s))
        if request.is_error:
            span.set_status(trace.StatusCode.ERROR)
        span.end(end_ns)

    def _warn(self, reason: str) -> None:
        if time.monotonic() - self._warned_s >= WARN_EVERY_S:
            self._warned_s = time.monotonic()
            logger.warning("Spans for %s were dropped: %s", FLAG, reason)


class _EndedSpans(SpanProcessor):
    def __init__(self) -> None:
        self.spans: list[ReadableSpan] = []

    def on_end(self, span: ReadableSpan) -> None:
        self.spans.append(span)


class _LibraryLog(threading.local):
    """Drops what OpenTelemetry logs during our calls. It has a line for each retry, and quotes headers."""

    cause: str | None = None  # the last status code or type of error that it named
    _is_muted = False

    def install(self) -> None:
        """A filter sees only its own logger's records, so each of the library's gets it."""
        for name in list(logging.root.manager.loggerDict):
            if name.startswith("opentelemetry."):
                logging.getLogger(name).addFilter(self)

    @contextmanager
    def muted(self) -> Iterator[None]:
        self.cause, self._is_muted = None, True
        try:
            yield
        finally:
            self._is_muted = False

    def filter(self, record: logging.LogRecord) -> bool:
        for value in record.args or ():
            if isinstance(value, Enum):
                self.cause = value.name
            elif isinstance(value, Exception):
                self.cause = type(value).__name__
            elif isinstance(value, int) and 400 <= value < 600:
                self.cause = f"status {value}"
        return not self._is_muted


_library_log = _LibraryLog()


@contextmanager
def _blaming_variables() -> Iterator[None]:
    """Names only the type of the library's error, whose text may quote a header."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(f"{FLAG} can't be used with these OTEL_* variables: {type(error).__name__}.") from None


def _exporter_for(endpoint: str) -> SpanExporter:
    """The protocol is chosen as in vLLM. The exporters read their other variables themselves."""
    url, protocol = _parse(endpoint), _first_set(PROTOCOL_VARIABLES) or "grpc"
    if protocol == "grpc":
        if url.path.strip("/"):
            raise StartupError(f"{FLAG} has no path with gRPC. For HTTP, set {PROTOCOL_VARIABLES[0]}=http/protobuf.")
        has_tls = url.scheme == "https" or (url.scheme != "http" and _first_set(INSECURE_VARIABLES) == "false")
        return GrpcExporter(url.netloc, insecure=not has_tls)
    if protocol == "http/protobuf":
        if url.scheme not in ("http", "https"):
            raise StartupError(f"{FLAG} must start with http:// or https:// for the protocol http/protobuf.")
        return HttpExporter(url._replace(path=url.path if url.path.strip("/") else "/v1/traces").geturl())
    raise StartupError(f"{' or '.join(PROTOCOL_VARIABLES)} must be grpc or http/protobuf, not {protocol!r:.80}.")


def _parse(endpoint: str) -> SplitResult:
    """An error never quotes the endpoint, which may hold a password."""
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"grpc://{endpoint}")
        has_address = bool((url.hostname or "").encode("idna")) and url.port != 0
        is_sound = has_address and url.scheme in SCHEMES and endpoint.isprintable() and " " not in endpoint
    except ValueError:
        is_sound = False
    if not is_sound:
        raise StartupError(f"{FLAG} must be a URL such as grpc://localhost:4317 or https://collector:4318/v1/traces.")
    if "@" in url.netloc or url.query or url.fragment:
        raise StartupError(f"{FLAG} can't hold a password or a query. Use OTEL_EXPORTER_OTLP_TRACES_HEADERS.")
    return url


def _first_set(variables: Sequence[str]) -> str | None:
    return next(filter(None, (os.environ.get(name, "").strip().lower() for name in variables)), None)
