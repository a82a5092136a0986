"""What every route logs and counts, faults of ours included."""

import json
import logging
import re

import pytest
from guarded_app import TOO_LARGE, begin_upload, client_without_a_model, counted_since, messages, metrics, refusals
from serving import events, wait_until

from headway.api.generation.adapter import ServedModel
from headway.api.http.request_log import MAX_PATH_CHARACTERS
from headway.api.openai.completions import CompletionAdapter

ENDLESS = {"prompt": "hi", "max_tokens": 400, "ignore_eos": True, "stream": True}
HELD_BACK = {"buffer_response": True, "ttft_slo_ms": 60_000}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_answer_has_one_line_with_its_facts(server, lines, stream):
    label = 'é"\t\u2028\x85 INFO forged'
    reply = server.complete({"X-Request-Id": label.encode()}, prompt="SECRET", priority=3, stream=stream, min_tokens=8)
    last = events(reply)[-1] if stream else reply.json()
    (line,) = lines()
    assert line.getMessage().startswith(f"{last['id']} (key 'api-key-1') (X-Request-Id {label!a}): priority 3, ")
    expected = {"id": last["id"], "request_id": label, "key": "api-key-1", "method": "POST", "status": 200}
    expected |= {"route": "/v1/completions", "outcome": "ok", "completion_tokens": 8, **last["scheduling"]}
    assert json.loads(json.dumps(line.fields)).items() >= expected.items()
    assert line.fields["duration_ms"] >= line.fields["ttft_ms"]


@pytest.mark.parametrize(
    ("body", "status", "priority", "reason"),
    [
        ({"logit_bias": {"SECRET": "SECRET"}}, 400, "none", "invalid_request"),
        ({"top_p": 2, "priority": 1}, 400, "1", "invalid_request"),
        ({"guided_regex": "(SECRET", "stream": True}, 400, "0", "invalid_request"),
        ({"suffix": "SECRET"}, 400, "none", "unsupported_parameter"),
        ({"prompt": "SECRET" * 500}, 400, "0", "context_length_exceeded"),
        ({"model": "SECRET"}, 404, "none", "model_not_found"),
        ({"prompt": "a" * TOO_LARGE}, 413, "none", "body_too_large"),
        ({"scheduling_params": {"max_queue_ms": 1e-6}}, 429, "0", "queue_timeout"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_refusal_has_one_line_and_counts_once(server, lines, body, status, priority, reason):
    before = refusals(server)
    assert server.complete(**body).status_code == status
    assert [(each.fields["status"], each.fields["outcome"]) for each in lines()] == [(status, reason)]
    assert counted_since(before, server) == {(priority, reason): 1}


async def test_before_the_model_is_loaded_a_request_is_logged_but_a_probe_is_not(lines):
    async with client_without_a_model() as http:
        replies = [await http.get("/ready"), await http.post("/v1/completions", json={"prompt": "a"})]
        assert [reply.status_code for reply in replies] == [503, 503]
        assert 'reason="engine_unavailable"} 1.0' in (await http.get("/metrics")).text
    assert messages(lines()) == ["POST /v1/completions: 503 engine_unavailable"]


def test_other_routes_are_logged_by_our_own_names_and_polls_are_not(server, lines):
    before = refusals(server)
    for path in ("/health", "/ready", "/load", "/version?SECRET", "/v1/models/a", "/b?SECRET", "/load?priority=a"):
        server.http.get(path)
    server.http.request("SECRET", "/version")
    server.http.get("/version", headers={"Authorization": ""})
    assert messages(lines()) == [
        "GET /version: 200",
        "GET /v1/models/{name:path}: 404 model_not_found, parameter 'model', path '/v1/models/a'",
        "GET (no route): 404 not_found, path '/b'",
        "GET /load: 400 invalid_request, parameter 'priority'",
        "OTHER /version: 405 invalid_request",
        "GET /version: 401 invalid_api_key",
    ]
    assert not counted_since(before, server)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"top_p": 2}, "top_p"),
        ({"messages": [{"role": "SECRET", "content": "a"}]}, "messages[0].role"),
        ({"scheduling_params": {"max_queue_ms": "SECRET"}}, "scheduling_params.max_queue_ms"),
        ({"scheduling_params": {"SECRET": 1}}, "scheduling_params"),
        ({"logit_bias": {"my\nSECRET.role": "a"}}, "logit_bias"),
    ],
)
def test_line_of_a_400_has_the_parameter_up_to_the_first_name_that_the_client_chose(server, lines, body, param):
    assert server.chat(**body).status_code == 400
    assert messages(lines()) == [f"POST /v1/chat/completions: 400 invalid_request, parameter {param!r}"]
    assert lines()[0].fields["param"] == param


@pytest.mark.parametrize(
    ("path", "logged"),
    [
        ("/v1/v1/models", "/v1/v1/models"),
        ("/a%0A%1B[0m%E2%80%A8 INFO forged", "/a\n\x1b[0m\u2028 INFO forged"),
        ("/v1sk-SECRET/models", "/v1[key]/models"),
        ("/other-SECRET/v1/models&key=other-SECRET", "/[key]/v1/models&key=[key]"),
        ("/v1%3Fkey=SECRET/models", "/v1"),
        ("/" * (MAX_PATH_CHARACTERS - 9) + "other-SECRET/and-more", "/" * (MAX_PATH_CHARACTERS - 9) + "[key]/and"),
    ],
    ids=["doubled", "control characters", "own key", "another key", "escaped query", "long"],
)
async def test_line_of_a_404_has_the_path_as_text_without_keys(lines, path, logged):
    async with client_without_a_model(["sk-SECRET", "other-SECRET"]) as http:
        assert (await http.get(f"http://localhost{path}")).status_code == 404
    assert messages(lines()) == [f"GET (no route): 404 not_found, path {logged!a}"]
    assert lines()[0].fields["path"] == logged


def test_reply_to_a_request_without_an_id_has_one_that_finds_its_line(server, lines):
    replies = [server.complete(), server.complete(stream=True), server.complete(top_p=2), server.http.get("/nothing")]
    replies += [server.complete({"Authorization": ""}), server.complete({"X-Request-Id": ""}, top_p=2)]
    ids = [reply.headers["X-Request-Id"] for reply in replies]
    assert ids[:2] == [replies[0].json()["id"], events(replies[1])[0]["id"]]
    assert [each.fields["request_id"] for each in lines()] == ids
    assert [[each.getMessage().count(one) for each in lines() if one in each.getMessage()] for one in ids] == [[1]] * 6


async def test_replies_that_are_not_logged_have_an_id_too():
    async with client_without_a_model(allowed_origins=("*",)) as http:
        asking = {"Origin": "http://page", "Access-Control-Request-Method": "POST"}
        replies = [await http.options("/v1/completions", headers=asking), await http.get("/metrics")]
    assert len({reply.headers["X-Request-Id"] for reply in replies}) == 2


def test_ping_answers_as_health_does_and_is_not_logged(server, lines):
    replies = [server.http.request(method, "/ping", headers={"Authorization": ""}) for method in ("GET", "POST")]
    assert [(reply.status_code, reply.json()) for reply in replies] == [(200, {"status": "ok"})] * 2
    assert not lines()


@pytest.mark.parametrize(
    ("settings", "routes"),
    [
        ({"enable_log_requests": False}, []),
        ({"disable_uvicorn_access_log": True}, []),
        ({"uvicorn_log_level": "warning"}, []),
        ({"uvicorn_log_level": "info"}, ["/version", "/v1/completions"]),
        ({"uvicorn_log_level": "warning", "enable_log_requests": True}, ["/version", "/v1/completions"]),
        ({"disable_access_log_for_endpoints": ("/version",), "root_path": "/llm"}, ["/v1/completions"]),
    ],
    ids=str,
)
async def test_flags_turn_requests_lines_off_but_not_their_metrics(lines, settings, routes):
    async with client_without_a_model(**settings) as http:
        await http.get("/version")
        await http.post("/v1/completions", json={"prompt": "a"})
        assert 'reason="engine_unavailable"} 1.0' in (await http.get("/metrics")).text
    assert [each.fields["route"] for each in lines()] == routes


@pytest.mark.parametrize(("enabled", "count"), [(True, 1), (None, 0)])
async def test_lines_can_be_asked_for_where_the_log_is_turned_down_as_in_run_batch(lines, caplog, enabled, count):
    caplog.set_level(logging.WARNING, "headway.api")
    caplog.handler.setLevel(logging.INFO)
    async with client_without_a_model(enable_log_requests=enabled) as http:
        await http.get("/version")
    assert len(lines()) == count


async def test_fault_of_ours_is_logged_though_requests_are_not(lines, monkeypatch):
    monkeypatch.setattr(ServedModel, "resolve", fail)
    async with client_without_a_model(enable_log_requests=False) as http:
        await http.post("/v1/completions", json={"prompt": "a"})
    assert [each.fields["outcome"] for each in lines()] == ["internal_error"]


def test_text_in_the_place_of_a_field_s_name_is_not_logged(server, lines):
    assert server.complete(**{"my SECRET prompt": 1, "sk-SECRET": 1, "top_a": "SECRET"}).status_code == 200
    assert "unknown request field 'top_a'" in lines()[-2].getMessage()


@pytest.mark.parametrize("missing_bytes", [0, 1], ids=["waiting", "uploading"])
def test_hang_up_has_one_line_and_is_no_refusal(server, lines, missing_bytes):
    before, body = refusals(server), json.dumps(ENDLESS | {"n": 100, "scheduling_params": HELD_BACK}).encode()
    with begin_upload(server, len(body) + missing_bytes, body):
        wait_until(lambda: missing_bytes or server.http.get("/load").json()["running"])
    wait_until(lines)
    assert not counted_since(before, server)
    assert [(each.fields["status"], each.fields["outcome"]) for each in lines()] == [(None, "hung_up")]


def fail(*_):
    raise KeyError("SECRET")


@pytest.mark.parametrize(
    ("owner", "method", "stream"),
    [(CompletionAdapter, "__init__", False), (CompletionAdapter, "whole", False), (CompletionAdapter, "events", True)],
)
def test_fault_of_ours_is_a_500_for_that_client_alone(server, lines, monkeypatch, owner, method, stream):
    before = refusals(server)
    with monkeypatch.context() as patch:
        patch.setattr(owner, method, fail)
        reply = server.complete({"X-Request-Id": "a"}, stream=stream)
    assert (reply.status_code, reply.json()["error"]["type"], reply.headers["X-Request-Id"]) == (
        500,
        "server_error",
        "a",
    )
    (line,) = lines()
    assert re.search(r"500 internal_error\. Traceback: KeyError at \S+:\d+ in fail < ", line.getMessage())
    assert (line.levelname, counted_since(before, server)) == ("ERROR", {("0", "internal_error"): 1})
    assert server.complete().status_code == 200


def test_fault_in_mid_stream_is_an_error_event_and_frees_the_slot(server, lines, monkeypatch):
    with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"n": 100}) as reply:
        monkeypatch.setattr(CompletionAdapter, "encode", fail)
        reply.read()
    first, *_, last = events(reply)
    assert (bool(first["choices"]), last["error"]["type"]) == (True, "server_error")
    (line,) = lines()
    assert (line.fields["status"], line.fields["outcome"]) == (200, "internal_error")
    assert "500 internal_error, in mid-stream" in line.getMessage()
    assert server.http.get("/scheduler/requests").json()["total"] == 0


def test_clients_can_t_add_labels_at_will(server):
    def send(numbers):
        for number in numbers:
            server.complete(priority=number, top_p=2)
            server.complete(priority=-number, prompt="")
            server.complete(model=f"model-{number}")
            server.post(f"/v1/{number}", {})
        return {line.rpartition(" ")[0] for line in metrics(server).splitlines()}

    assert send([1000]) == send(range(1001, 1006))
