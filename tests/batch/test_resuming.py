"""What a run does with an output file that is there already."""

import json
import signal
import threading

import pytest
from serving import wait_until

DONE = [("a", "a"), ("b", "b"), ("c", "c")]


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_interrupted_run_is_completed_by_the_next_but_not_joined_by_it(batch, scripted, number, status):
    interrupted = threading.Event()
    scripted.answer = lambda body: (body["prompt"] != "a" or interrupted.wait(60)) and scripted.echo(body)
    batch.write("a", "b", "c", b"bad")
    process = batch.start(preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    wait_until(lambda: batch.has_results(3) and len(scripted.bodies) == 3)
    assert "Another run is writing" in batch.run(status=1)
    process.send_signal(number)
    log = process.communicate()[1]
    assert process.returncode == status
    assert "Traceback" not in log
    assert number == signal.SIGKILL or "2 succeeded, 1 failed, 1 missing" in log

    interrupted.set()
    batch.run()
    assert scripted.prompts[3:] == ["a"]
    assert batch.outcomes == [*DONE, (None, "invalid_json")]


def test_output_stays_locked_after_it_was_rewritten(batch, scripted):
    batch.write(b"bad")
    batch.run()
    batch.write("a")
    finished = threading.Event()
    scripted.answer = lambda body: finished.wait(60) and scripted.echo(body)
    batch.start()
    wait_until(lambda: scripted.bodies)
    assert "Another run is writing" in batch.run(status=1)
    finished.set()


@pytest.mark.parametrize(("size", "redone"), [(1, "abc"), (60, "abc"), (-30, "c"), (-2, "c"), (-1, "")])
def test_torn_last_line_is_redone(batch, scripted, size, redone):
    batch.write("a", "b", "c")
    batch.run()
    whole = batch.output.read_bytes()
    batch.output.write_bytes(whole[:size])
    batch.run()
    assert sorted(scripted.prompts[3:]) == list(redone)
    assert batch.output.read_bytes() == whole


def test_finished_run_needs_no_server(batch, scripted):
    batch.write("a", b"bad", "a")
    batch.run()
    whole = batch.output.read_bytes()
    scripted.stop()
    batch.run()
    assert batch.output.read_bytes() == whole


def test_error_lines_are_not_repeated_and_give_way_to_corrected_lines(batch, scripted):
    refusal = 400, {"error": {"message": "Too hot.", "code": "hot"}}
    scripted.answer = lambda body: refusal if "temperature" in body else scripted.echo(body)
    batch.write("a", b"bad", batch.line("c", temperature=9))
    for _ in range(2):
        batch.run()
        assert batch.outcomes == [("a", "a"), (None, "invalid_json"), ("c", "hot")]
    assert batch.results[2]["response"]["status_code"] == 400
    batch.write("a", "b", "c")
    batch.run()
    assert batch.outcomes == DONE
    assert scripted.prompts.count("a") == 1


def test_changed_line_is_redone_and_no_result_is_lost(batch, scripted):
    batch.write("a", "b", "c")
    batch.run()
    old = batch.results[1]
    batch.write(batch.line("b", prompt="new"), batch.line("a", priority=3))
    batch.run("--priority", 1)
    assert scripted.prompts[3:] == ["new"]
    assert batch.outcomes == [("c", "c"), ("b", "new"), ("a", "a")]
    assert json.loads(batch.output.with_suffix(".jsonl.replaced").read_text()) == old


def test_results_of_another_program_count_by_their_custom_id(batch, scripted):
    results = [
        {"id": "vllm-1", "custom_id": "b", "response": {"status_code": 200, "body": {"text": "b"}}, "error": None},
        {"id": "vllm-2", "custom_id": "c", "response": {"status_code": 400, "body": None}, "error": "Too long"},
    ]
    batch.output.write_text("\r\n\r\n".join(map(json.dumps, results)), encoding="utf-8-sig")
    batch.write("a", "b", "c")
    batch.run()
    assert sorted(scripted.prompts) == ["a", "c"]
    assert batch.outcomes == DONE


@pytest.mark.parametrize(
    "content",
    [
        b"my notes",
        b'{"a": ',
        b"\x89PNG\r\n\x00",
        b'{"custom_id": "a", "response": "mine"}\n',
        b'{"custom_id": "a", "url": "/v1/completions", "body": {}}',
        b'{"custom_id": "a", "response": {"status_code": 200}}\nmy notes\n',
    ],
)
def test_file_that_holds_anything_else_is_left_alone(batch, content):
    batch.write("a")
    batch.output.write_bytes(content)
    assert "is not a batch result" in batch.run(status=1)
    assert batch.output.read_bytes() == content


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_input_is_never_the_output(batch, link):
    batch.write("a")
    getattr(batch.output, link)(batch.input)
    assert "is the input too" in batch.run(status=1)
    assert json.loads(batch.input.read_text()) == batch.line("a")


def test_rewriting_keeps_a_link_and_the_permissions_and_leaves_no_other_file(batch, tmp_path):
    (target := tmp_path / "private").touch(0o600)
    batch.output.symlink_to(target)
    batch.write("a", b"bad")
    batch.run()
    assert batch.outcomes == [("a", "a"), (None, "invalid_json")]
    assert (batch.output.is_symlink(), target.stat().st_mode & 0o777) == (True, 0o600)
    assert set(tmp_path.iterdir()) == {batch.input, batch.output, target}
