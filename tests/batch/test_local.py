"""With a real engine."""

import json

import psutil
import pytest
from serving import serve, wait_until

from headway.api.http.bodies import MAX_BODY_BYTES

GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}


def test_results_are_the_same_in_process_and_from_a_server(batch, tiny_model):
    messages = [{"role": "user", "content": "hello"}]
    batch.write(
        batch.line("text", **GREEDY, priority=-1),
        batch.line("chat") | {"url": "/v1/chat/completions", "body": GREEDY | {"messages": messages}},
        batch.line("hot", temperature="hot"),
        batch.line("other", model="other"),
        batch.line("response") | {"url": "/v1/responses", "body": {"input": "hello", "max_output_tokens": 2}},
    )
    batch.url = None
    process = batch.start("--model", tiny_model, "--priority", 2, "--max-num-seqs", 2)
    assert "3 succeeded, 2 failed, 0 missing" in process.communicate()[1]
    assert process.returncode == 0
    local = batch.results
    batch.output.unlink()
    with serve(tiny_model, "--api-key", "secret") as server:
        batch.url = f"{server.url}/v1/"
        assert "See --api-key" in batch.run(status=1)
        batch.run("--api-key", "secret", "--priority", 2)

    assert [result["response"]["status_code"] for result in local] == [200, 200, 400, 404, 200]
    assert local[2:4] == batch.results[2:4]
    for here, there, priority in zip(local, batch.results, (-1, 2), strict=False):
        assert here["response"]["body"]["choices"] == there["response"]["body"]["choices"]
        assert [result["response"]["body"]["scheduling"]["priority"] for result in (here, there)] == [priority] * 2


def test_in_process_a_line_meets_the_limits_of_a_server_and_is_logged_if_asked_for(batch, tiny_model):
    batch.write(
        batch.line("fine", **GREEDY),
        batch.line("hot", top_p=2),
        batch.line("huge", prompt="a" * MAX_BODY_BYTES),
    )
    batch.url = None
    log = batch.start(tiny_model, "--enable-log-requests", "--log-format", "json").communicate()[1]
    entries = [entry for entry in map(json.loads, log.splitlines()) if entry["logger"] == "headway.api.request_log"]
    by_line = {entry["request_id"]: (entry["status"], entry["outcome"]) for entry in entries}
    assert [result["response"]["status_code"] for result in batch.results] == [200, 400, 413]
    assert [by_line[result["id"]] for result in batch.results] == [
        (200, "ok"),
        (400, "invalid_request"),
        (413, "body_too_large"),
    ]


def test_nothing_listens_and_no_line_is_lost_when_the_engine_dies(batch, tiny_model):
    batch.write(*(batch.line(str(number), **GREEDY | {"max_tokens": 200}) for number in range(20)))
    batch.url = None
    process = batch.start(tiny_model, "--max-num-seqs", 1)
    wait_until(lambda: batch.has_results(1))
    assert not psutil.Process(process.pid).net_connections("inet")
    psutil.Process(process.pid).children()[0].kill()
    assert "The engine is back" in process.communicate()[1]
    assert process.returncode == 0
    assert [result["error"] for result in batch.results] == [None] * 20


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--priority", 1, "--scheduling-policy", "fcfs"], "priority must be 0"),
        (["--api-key", "k"], "need --url"),
        (["--tool-call-parser", "herms"], "'herms' is unknown"),
    ],
)
def test_flags_that_cannot_work_fail_before_the_model_loads(batch, flags, reason):
    batch.write("a")
    batch.url = None
    assert reason in batch.run(*flags, status=1)
