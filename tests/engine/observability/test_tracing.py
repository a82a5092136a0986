"""Spans, as OTLP receivers on loopback get them."""

import asyncio
import contextlib
import http.server
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from in_process import STEP_S, stepped_engine, stepped_server
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from headway import EngineConfig, SamplingParams, StartupError
from headway.cli.preflight import check_settings
from headway.engine.observability import otlp

TRACE_ID, PARENT_ID = "ab" * 16, "cd" * 8
PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"


class Receiver(service.TraceServiceServicer):
    def __init__(self):
        self.spans, self.may_answer = [], threading.Event()
        self.may_answer.set()

    def Export(self, request, context):
        self.may_answer.wait()
        self.spans += [span for each in request.resource_spans for scope in each.scope_spans for span in scope.spans]
        return messages.ExportTraceServiceResponse()


@contextlib.contextmanager
def over_grpc(receiver):
    server = grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(receiver, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"grpc://127.0.0.1:{port}"
    server.stop(0).wait()


@contextlib.contextmanager
def over_http(receiver):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["Content-Length"]))
            receiver.Export(messages.ExportTraceServiceRequest.FromString(body), None)
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(params=["grpc", "http/protobuf"])
def receiver(request, monkeypatch):
    monkeypatch.setenv(PROTOCOL, request.param)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    receiver = Receiver()
    with (over_grpc if request.param == "grpc" else over_http)(receiver) as receiver.endpoint:
        yield receiver
        receiver.may_answer.set()


def attributes_of(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


async def test_phases_arrive_as_spans_under_the_callers(tiny_model, receiver, caplog):
    sampled = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01", "tracestate": "vendor=1"}
    unsampled = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-00", "tracestate": "SECRET"}
    config = EngineConfig(tiny_model, max_num_seqs=1, otlp_traces_endpoint=receiver.endpoint)
    async with stepped_server(config) as server:
        victim = server.start(sampled, prompt="SECRET", max_tokens=30)
        await server.has(running=1, waiting=0)
        await asyncio.sleep(3 * STEP_S)
        await server.start(unsampled, max_tokens=5, priority=-1)
        await server.start({"traceparent": "00-SECRET"}, scheduling_params={"max_queue_ms": 1}, priority=1)
        reply = (await victim).json()

    refused, served = (span for span in receiver.spans if span.name == "llm_request")
    assert (served.trace_id.hex(), served.parent_span_id.hex(), served.trace_state) == (TRACE_ID, PARENT_ID, "vendor=1")
    assert attributes_of(served).items() >= {"gen_ai.request.id": reply["id"], "headway.preemptions": 1}.items()
    children = [span for span in receiver.spans if span.parent_span_id == served.span_id]
    assert [span.name for span in children][-4:] == ["prompt", "generating", "preempted", "generating"]
    for phase, ms in reply["scheduling"]["phases_ms"].items():
        lengths_ns = (span.end_time_unix_nano - span.start_time_unix_nano for span in children if span.name == phase)
        assert sum(lengths_ns) / 1e6 == pytest.approx(ms, abs=0.1)
    assert (refused.parent_span_id, attributes_of(refused)["error.type"]) == (b"", "queue_timeout")
    assert refused.status.code == refused.status.STATUS_CODE_ERROR
    assert "SECRET" not in str(receiver.spans) + caplog.text


async def test_collector_that_hangs_holds_up_nothing(tiny_model, receiver, monkeypatch, caplog):
    monkeypatch.setattr(otlp, "FLUSH_S", 0.05)
    monkeypatch.setattr(otlp, "MAX_UNSENT_REQUESTS", 2)
    receiver.may_answer.clear()
    async with stepped_engine(EngineConfig(tiny_model, otlp_traces_endpoint=receiver.endpoint)) as engine:
        for _ in range(10):
            assert [output async for output in engine.generate("Hi", SamplingParams(max_tokens=1))]
    assert (receiver.spans, caplog.text.count("were dropped")) == ([], 1)


@pytest.mark.parametrize(
    ("endpoint", "protocol", "reason"),
    [
        ("", "grpc", "must be a URL"),
        ("ftp://127.0.0.1", "grpc", "must be a URL"),
        ("127.0.0.1:SECRET", "grpc", "must be a URL"),
        ("http://me:SECRET@127.0.0.1", "grpc", "can't hold a password"),
        ("http://127.0.0.1/v1/traces", "grpc", "no path with gRPC"),
        ("127.0.0.1:1", "http/protobuf", "must start with http"),
        ("127.0.0.1:1", "http/json", "grpc or http/protobuf"),
    ],
)
def test_bad_setting_fails_with_its_cause(monkeypatch, endpoint, protocol, reason):
    monkeypatch.setenv(PROTOCOL, protocol)
    with pytest.raises(StartupError, match=reason) as caught:
        check_settings(EngineConfig(otlp_traces_endpoint=endpoint))
    assert "SECRET" not in str(caught.value)


async def test_start_without_opentelemetry_names_the_extra(tiny_model, monkeypatch):
    monkeypatch.delitem(sys.modules, otlp.__name__)
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    with pytest.raises(StartupError, match=r"\.\[otel\]"):
        async with stepped_engine(EngineConfig(tiny_model, otlp_traces_endpoint="127.0.0.1:1")):
            pass
