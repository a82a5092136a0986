"""Servers that are busy, failing or gone."""

import asyncio
import contextlib
import logging
import os
import pty
import threading

import pytest
from serving import eventually

from headway.batch import remote, sender


def refusal(status, code, retry_after="0"):
    return status, {"error": {"message": "Not now.", "code": code}}, [("Retry-After", retry_after)]


def test_refused_line_is_sent_again_until_it_is_taken(batch, scripted, monkeypatch):
    monkeypatch.setattr(sender, "RETRY_AFTER_S", (0, 600))
    replies = [refusal(429, "queue_full"), *[refusal(503, "engine_unavailable")] * 5]
    scripted.answer = lambda body: replies.pop(0) if replies else scripted.echo(body)
    batch.write("a")
    batch.run()
    assert batch.outcomes == [("a", "a")]


def test_cancelled_lines_are_counted_apart_and_fail_no_run(batch, scripted, caplog):
    replies = {"b": refusal(410, "request_cancelled"), "c": refusal(400, "hot"), "d": refusal(410, "request_cancelled")}
    scripted.answer = lambda body: replies.get(body["prompt"]) or scripted.echo(body)
    batch.write(*"abcd")
    with caplog.at_level(logging.INFO):
        batch.run(status=0)
    assert caplog.messages[-2:] == ["Line 3: Not now.", "4/4 lines: 1 succeeded, 1 failed, 2 cancelled, 0 missing"]
    assert batch.outcomes[1] == ("b", "request_cancelled")


def test_line_that_limits_its_own_wait_is_not_sent_again(batch, scripted):
    scripted.answer = lambda _: refusal(429, "queue_timeout")
    batch.write("a")
    batch.run()
    assert (batch.outcomes, scripted.prompts) == ([("a", "queue_timeout")], ["a"])


def test_only_so_many_requests_are_open(batch, scripted):
    three_open, seen = threading.Barrier(3, timeout=60), []

    def answer(body):
        if three_open.wait() == 0:
            seen.append(len(scripted.bodies))
        three_open.wait()
        return scripted.echo(body)

    scripted.answer = answer
    batch.write(*"abcdefghi")
    batch.run("--max-concurrency", 3)
    assert seen == [3, 6, 9]


@pytest.mark.parametrize(
    ("reply", "code"), [(None, "no_reply"), ((500, b"oops"), "http_500"), ((200, b"<html>"), "http_200")]
)
def test_line_that_a_live_server_fails_on_gets_an_error_and_a_later_try(batch, scripted, reply, code):
    scripted.answer = lambda body: reply if body["prompt"] == "a" else scripted.echo(body)
    batch.write("a", "b")
    assert "failed on 1 of the lines" in batch.run(status=1)
    assert (batch.outcomes, scripted.prompts.count("a")) == ([("a", code), ("b", "b")], 3)
    scripted.answer = scripted.echo
    batch.run()
    assert batch.outcomes == [("a", "a"), ("b", "b")]


@pytest.mark.parametrize("hangs", [False, True])
def test_lines_stay_missing_when_the_server_goes_away(batch, scripted, monkeypatch, hangs):
    gone, over = threading.Event(), threading.Event()

    @contextlib.asynccontextmanager
    async def timeout_once_gone(delay_s):
        async def expire():
            await eventually(gone.is_set)
            limit.reschedule(0)

        assert delay_s == 77
        async with asyncio.timeout(None) as limit:
            expiring = asyncio.create_task(expire())
            try:
                yield
            finally:
                expiring.cancel()

    def answer(body):
        if body["prompt"] == "a":
            return scripted.echo(body)
        if hangs:
            scripted.probe = lambda: over.wait(60) and (200, {})
            gone.set()
            over.wait(60)
        else:
            scripted.stop()
            gone.set()

    monkeypatch.setattr(remote, "timeout", timeout_once_gone)
    scripted.answer = answer
    batch.write("a", "b", "c")
    assert "Can't reach" in batch.run("--max-concurrency", 1, "--server-timeout-s", 77, status=1)
    over.set()
    assert batch.outcomes == [("a", "a")]


def test_run_outlasts_a_restart_behind_a_proxy(batch, scripted):
    outage = [(502, b"Bad Gateway")] * 10

    def answer(body):
        scripted.probe = lambda: outage.pop() if outage else (200, {})
        return outage[0] if outage else scripted.echo(body)

    scripted.answer = answer
    batch.write("a")
    batch.run()
    assert (batch.outcomes, scripted.prompts) == ([("a", "a")], ["a", "a"])


def test_absent_server_is_reported_at_once_and_changes_nothing(batch, scripted):
    batch.write(b"bad")
    batch.run()
    scripted.stop()
    batch.write("a")
    assert "ConnectionRefusedError" in batch.run(status=1)
    assert batch.outcomes == [(None, "invalid_json")]


def test_key_comes_from_the_flag_or_the_environment(batch, scripted, monkeypatch):
    monkeypatch.setenv("HEADWAY_API_KEY", "one")
    for flags, key in (([], "one"), (["--api-key", "two"], "two")):
        batch.write(key)
        batch.run(*flags)
        assert scripted.headers["Authorization"] == f"Bearer {key}"


def test_servers_words_stay_text_in_the_terminal(batch, scripted, caplog):
    scripted.answer = lambda _: (400, {"error": {"message": "[red]\x1b[2J\n"}})
    batch.write("a")
    batch.run()
    assert r"Line 1: [red]\x1b[2J\n" in caplog.messages


def test_terminal_shows_a_bar(batch):
    batch.write("a", "b", b"bad")
    screen, terminal = pty.openpty()
    process = batch.start(preexec_fn=lambda: os.dup2(terminal, 2), env=os.environ | {"TERM": "xterm"})
    assert process.wait(60) == 0
    shown = os.read(screen, 1 << 16).decode()
    os.close(screen)
    os.close(terminal)
    assert "━" in shown
    assert "3/3" in shown
