"""Files as people save them, bad lines, and priorities."""

import json
import subprocess

import pytest

PROMPT = "naïve\u2028line\x85\U0001f600"
GOOD = {"custom_id": "x", "method": "POST", "url": "/v1/completions", "body": {"prompt": "x"}}


@pytest.mark.parametrize(
    ("layout", "encoding"),
    [
        ("{}\n{}", "utf-8"),
        ("{}\r\n{}\r\n", "utf-8-sig"),
        ("{}\r{}\r", "utf-8"),
        ("\n \n  {} \t\n\n{}\n\n", "utf-8"),
        ("\ufeff{}\n\ufeff{}\n", "utf-8"),
        ("{}\r\n{}\r\n", "utf-16"),
        ("{}\n{}\n", "utf-16-be"),
    ],
)
def test_every_way_to_save_a_file_gives_the_same_results(batch, layout, encoding):
    lines = (json.dumps(batch.line(name, prompt=PROMPT), ensure_ascii=False) for name in "aé")
    batch.input.write_bytes(layout.format(*lines).encode(encoding))
    batch.run()
    assert batch.outcomes == [("a", PROMPT), ("é", PROMPT)]


def test_half_a_surrogate_pair_survives(batch):
    batch.write("\ud83d")
    batch.run()
    assert batch.outcomes == [("\ud83d", "\ud83d")]


@pytest.mark.parametrize(
    ("line", "custom_id", "code", "cause"),
    [
        (b'{"custom_id": "x",', None, "invalid_json", "column 19"),
        (b"[1, 2]", None, "invalid_json", "Not a JSON object"),
        pytest.param(b"[" * 100_000, None, "invalid_json", "nested too deeply", id="deep"),
        (b'{"custom_id": "x", "body": "caf\xe9"}', "x", "invalid_encoding", "UTF-8 at column 32"),
        (b"\x1f\x8b\x08", None, "invalid_encoding", "UTF-8"),
        ({"body": {}}, None, "missing_custom_id", "missing"),
        (GOOD | {"custom_id": 7}, None, "invalid_custom_id", "not 7"),
        (GOOD | {"custom_id": "a"}, None, "duplicate_custom_id", "'a' is a duplicate of line 1"),
        (GOOD | {"method": "GET"}, "x", "invalid_method", "'GET'"),
        (GOOD | {"url": "/v1/moderations"}, "x", "invalid_url", "'/v1/moderations'"),
        (GOOD | {"url": ["/v1/completions"]}, "x", "invalid_url", "must be one of"),
        (GOOD | {"body": "hi"}, "x", "invalid_body", "JSON object"),
        (GOOD | {"body": {"prompt": "x", "stream": True}}, "x", "invalid_body", "stream"),
    ],
)
def test_bad_line_gets_an_error_line_and_spoils_no_other(batch, scripted, line, custom_id, code, cause):
    batch.write("a", b"", line, "b")
    batch.run()
    assert batch.outcomes == [("a", "a"), (custom_id, code), ("b", "b")]
    failed = batch.results[1]
    assert (failed["response"], failed["error"]["line"]) == (None, 3)
    assert cause in failed["error"]["message"]
    assert sorted(scripted.prompts) == ["a", "b"]


def test_urgent_lines_are_sent_first_and_results_keep_the_files_order(batch, scripted):
    batch.write(
        batch.line("flex", service_tier="flex"),
        batch.line("plain", priority=None, service_tier="auto"),
        batch.line("beside") | {"priority": 2},
        batch.line("zero", priority=0),
        batch.line("nested", scheduling_params={"priority": -3}),
    )
    batch.run("--priority", 5, "--max-concurrency", 1)
    sent = [(body["prompt"], body.get("priority")) for body in scripted.bodies]
    assert sent == [("nested", None), ("zero", 0), ("beside", 2), ("plain", 5), ("flex", None)]
    assert [name for name, _ in batch.outcomes] == ["flex", "plain", "beside", "zero", "nested"]


def test_priority_may_be_a_whole_float(batch, scripted):
    batch.write(
        batch.line("body", priority=5.0),
        batch.line("beside") | {"priority": 2.0},
        batch.line("none"),
        batch.line("nested", scheduling_params={"priority": -3.0}),
    )
    batch.run("--max-concurrency", 1)
    assert scripted.prompts == ["nested", "none", "beside", "body"]
    assert repr(scripted.bodies[2]["priority"]) == "2"


def test_model_flag_fills_in_for_lines_that_name_none(batch, scripted):
    batch.write("a", batch.line("b", model="own"))
    batch.run("--model", "m", "--max_concurrency=1")
    assert scripted.bodies == [{"prompt": "a", "model": "m"}, {"prompt": "b", "model": "own"}]


def test_requests_may_come_by_pipe(batch):
    batch.input = "-"
    process = batch.start(stdin=subprocess.PIPE)
    assert "1/1 lines: 1 succeeded" in process.communicate(json.dumps(GOOD))[1]
    assert batch.outcomes == [("x", "x")]


def test_empty_file_gives_an_empty_file(batch):
    batch.write()
    batch.run()
    assert batch.results == []


def test_damaged_utf16_is_refused(batch):
    batch.input.write_bytes("{}\n".encode("utf-16") + b"x")
    assert "begins as UTF-16" in batch.run(status=1)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--input-file", "nowhere.jsonl"], "Can't read nowhere.jsonl: No such file"),
        (["--output-file", "no/where.jsonl"], "Can't write no/where.jsonl: No such file"),
        (["-o", "."], "not a regular file"),
        (["-i", "s3://bucket/in.jsonl"], "local files, not URLs"),
        (["--url", "localhost"], "must be like http://"),
        (["--max-model-len", "4k"], "--max-model-len can't change the server at --url"),
        (["--api-key", "a\n"], "printable ASCII"),
        (["--server-timeout-s", "0"], "above 0"),
        (["--max-concurrency", 10**12], "open-file limit"),
    ],
)
def test_bad_flag_is_refused_before_anything_is_sent(batch, scripted, flags, reason):
    batch.write("a")
    assert reason in batch.run(*flags, status=1)
    assert not scripted.bodies
    assert not batch.output.exists()
