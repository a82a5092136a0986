"""`headway bench` from its options to its files, against a mock server."""

import asyncio
import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

PLAIN = ("--class", "plain:in=8,out=2")
ODD_NAME = r"_[/red] $\nope$"


def assert_fails_in_one_line(result, cause):
    assert result.exit_code == 1
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    assert line.startswith("Error: ")
    assert cause in line


def test_it_reports_each_class_and_counts_a_refusal_as_a_miss(mock, run_bench):
    async def refuse_bulk(request, body):
        return mock.error(429, "[/full]") if "priority" in body else await mock.whole_reply(request, body)

    mock.answer = refuse_bulk
    result = run_bench("--class", "chat:share=4,in=8,out=2", "--class", "bulk:in=8,out=2,priority=1")
    rows = {cells[0]: cells[1:] for cells in map(str.split, result.stdout.splitlines()) if cells}
    assert rows["bulk"] == ["2", "0", "2", "0", "-", "-", "-", "-", "0.0%", "0.000"]
    assert rows["overall"][:4] + rows["overall"][-2:] == ["10", "8", "2", "0", "80.0%", "160.000"]
    assert "2 refused: 429: [/full]" in result.stdout
    assert "warm-up request of class 'bulk'" in result.stderr
    assert result.saved["classes"]["chat"]["met_share"] == 1
    assert len(result.saved["requests"]) == 10


def test_default_requests_carry_exact_lengths_priorities_and_targets(mock, run_bench):
    run_bench("--buffer-response", url=f"{mock.url}/v1/")
    interactive, bulk = mock.bodies[:2]
    shared = {
        "model": "first",
        "temperature": 0,
        "ignore_eos": True,
        "logit_bias": {"1000": 100},
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    params = {"ttft_slo_ms": 500, "tpot_slo_ms": 100, "buffer_response": True}
    assert (len(interactive.pop("prompt")), len(bulk.pop("prompt"))) == (64, 768)
    assert interactive == shared | {"max_tokens": 32, "scheduling_params": params}
    assert bulk == shared | {"max_tokens": 128, "priority": 10}


@pytest.mark.parametrize(
    ("flag", "left"),
    [
        ("--no-priorities", {"scheduling_params", "logit_bias"}),
        ("--no-scheduling-fields", {"logit_bias"}),
        ("--no-logit-bias", {"priority", "scheduling_params"}),
    ],
)
def test_flags_leave_fields_out_but_targets_are_still_judged(mock, run_bench, flag, left):
    result = run_bench(flag, "--class", "a:in=1,out=1,priority=1,ttft_ms=0.0001")
    assert mock.bodies[-1].keys() & {"priority", "scheduling_params", "logit_bias"} == left
    assert (result.saved["overall"]["completed"], result.saved["overall"]["met"]) == (10, 0)


def test_chat_sends_text_to_the_named_model(mock, run_bench):
    result = run_bench(*PLAIN, "--api", "chat", "--model", "mine")
    seen = mock.requests[-1]
    assert (seen.path, seen.body["model"]) == ("/v1/chat/completions", "mine")
    assert len(seen.body["messages"][0]["content"].split()) == 8
    assert result.saved["overall"]["met"] == 10


def test_same_seed_repeats_the_arrivals_but_no_prompt(mock, run_bench):
    first, second = ([each["arrival_s"] for each in run_bench(*PLAIN).saved["requests"]] for _ in range(2))
    assert first == second
    assert len({tuple(body["prompt"]) for body in mock.bodies}) == 22


def test_only_headways_key_is_sent_and_it_is_not_saved(mock, run_bench, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-theirs")
    run_bench(*PLAIN)
    assert "Authorization" not in mock.requests[-1].headers
    monkeypatch.setenv("HEADWAY_API_KEY", "made-up-ours")
    result = run_bench(*PLAIN)
    assert mock.requests[-1].headers["Authorization"] == "Bearer made-up-ours"
    assert "made-up" not in f"{result.saved}{result.output}"


def test_every_request_is_sent_before_any_is_answered(mock, run_bench):
    all_arrived = asyncio.Event()

    async def hold(request, body):
        if len(mock.requests) == 1 + 150:
            all_arrived.set()
        if len(mock.requests) > 1:
            await all_arrived.wait()
        return await mock.whole_reply(request, body)

    mock.answer = hold
    assert run_bench(*PLAIN, "--rate", 3000, "--timeout-s", 30).saved["overall"]["completed"] == 150


@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [
        (503, "refused", "503: No."),
        (500, "failed", "500: No."),
        ("hang", "failed", "timed out"),
        ("drop", "failed", "the connection broke"),
        ("short", "failed", "fewer than the 2 tokens"),
    ],
)
def test_fault_is_a_miss_with_a_reason(mock, run_bench, fault, status, reason):
    async def misbehave(request, body):
        if isinstance(fault, int):
            return mock.error(fault, "No.")
        reply = await mock.stream(request, [{"choices": [{"text": "a", "finish_reason": "stop"}]}])
        if fault == "drop":
            request.transport.close()
        if fault != "short":
            await asyncio.Event().wait()
        return reply

    mock.answer = misbehave
    result = run_bench(*PLAIN, "--timeout-s", 0.05 if fault == "hang" else 30)
    assert (result.exit_code, result.saved["overall"][status], result.saved["overall"]["missed"]) == (0, 10, 10)
    assert reason in result.stdout


@pytest.mark.parametrize(("status", "good_requests"), [(400, 0), (401, 0), (404, 0), (400, 4)])
def test_rejected_request_is_an_error_in_the_servers_words(mock, run_bench, status, good_requests):
    async def reject(request, body):
        if len(mock.requests) > good_requests:
            return mock.error(status, "Not [/this]\nway.")
        return await mock.whole_reply(request, body)

    mock.answer = reject
    result = run_bench(*PLAIN)
    assert_fails_in_one_line(result, f"{status}: Not [/this] way.")
    assert result.saved is None


@pytest.mark.parametrize("options", [(), ("--model", "mine")])
def test_unreachable_server_is_an_error(run_bench, options):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert_fails_in_one_line(run_bench(*options, url=f"http://127.0.0.1:{deaf.getsockname()[1]}"), "Can't reach")


def test_server_without_models_is_an_error(mock, run_bench):
    mock.models = {"data": []}
    assert_fails_in_one_line(run_bench(), "--model")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--rate", "0"], "--rate must be"),
        (["--duration-s", "nan"], "--duration-s must be"),
        (["--settle-s", "-1"], "--settle-s must be"),
        (["--rate", "1e12"], "A trial may have"),
        (["--class", "a:in=1"], "out is missing"),
        (["--api-key", "made-up\n"], "API key"),
        (["--buffer-response", "--no-scheduling-fields"], "--no-scheduling-fields"),
        (["--buffer-response", *PLAIN], "needs a class with"),
        (["--json", "missing/a.json"], "Can't write missing/a.json"),
        (["--json", "."], "Can't write ."),
        (["--plot", "a.txt"], "--plot must end in"),
        (["--plot", "a.png", "--json", "a.png"], "the same file"),
    ],
)
def test_bad_option_is_an_error_before_any_request(mock, run_bench, tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    assert_fails_in_one_line(run_bench(*options), cause)
    assert not mock.requests
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("form", ["{}", "ftp://{}", "http://{}x", "http://{}?a=1", "http://me:made-up@{}"])
def test_bad_url_is_an_error(mock, run_bench, form):
    assert_fails_in_one_line(run_bench(url=form.format(mock.url.removeprefix("http://"))), "The URL must")


def test_search_reports_the_best_trial_that_passed(mock, run_bench):
    async def refuse_after_two_trials(request, body):
        return mock.error(429, "Full.") if len(mock.requests) > 22 else await mock.whole_reply(request, body)

    mock.answer = refuse_after_two_trials
    result = run_bench(*PLAIN, "--find-capacity", "--min-requests", 10, "--duration-s", 0.001, "--precision", 0.5)
    verdicts = [(round(trial["rate_per_s"]), trial["passed"]) for trial in result.saved["trials"]]
    assert verdicts == [(200, True), (400, True), (800, False), (566, False)]
    assert (result.saved["capacity_per_s"], result.saved["is_precise"]) == (400, True)
    assert "200 req/s: pass, 10 of 10 met targets (plain 100.0%), drained in" in result.stdout
    assert [trial["failures"] for trial in result.saved["trials"]] == [[], [], ["targets"], ["targets"]]
    assert "At 565.7 req/s, under 90% met their targets." in result.stdout
    assert "Capacity: 400 req/s (565.7 failed)." in result.stdout


def test_rate_fails_for_its_backlog_although_every_request_meets_its_targets(mock, run_bench, tmp_path):
    one_at_a_time = asyncio.Lock()

    async def serve_twenty_a_second(request, body):
        async with one_at_a_time:
            await asyncio.sleep(0.05)
        return await mock.whole_reply(request, body)

    mock.answer = serve_twenty_a_second
    result = run_bench(*PLAIN, "--find-capacity", "--max-trials", 1, "--plot", tmp_path / "plot.svg")
    (trial,) = result.saved["trials"]
    assert (trial["passed"], trial["failures"], trial["overall"]["missed"]) == (False, ["backlog"], 0)
    assert "200 req/s: fail (the backlog" in result.stdout
    assert "backlog grew" in (tmp_path / "plot.svg").read_text()


def test_search_says_so_when_no_rate_passes(run_bench):
    result = run_bench("--class", "a:in=1,out=1,ttft_ms=0.0001", "--find-capacity", "--min-rate", 100)
    assert "No capacity found: even at 100 req/s" in result.stdout
    assert result.saved["capacity_per_s"] is None


def test_search_keeps_its_finished_trials_when_the_server_goes_away(mock, run_bench):
    async def stop_listening_after_one_trial(request, body):
        if len(mock.requests) == 12:
            await mock.site.stop()
        return await mock.whole_reply(request, body)

    mock.answer = stop_listening_after_one_trial
    result = run_bench(*PLAIN, "--find-capacity", "--min-requests", 10)
    assert result.exit_code == 1
    assert "Error: Can't reach" in result.stderr
    assert (len(result.saved["trials"]), result.saved["is_precise"]) == (1, False)


@pytest.mark.parametrize("options", [(), ("--find-capacity", "--max-trials", 1)])
def test_class_name_is_shown_as_typed_in_table_and_plot(run_bench, tmp_path, options):
    classes = ("--class", f"{ODD_NAME}:in=1,out=1", "--class", "never sent:share=0.0001,in=1,out=1")
    result = run_bench(*classes, "--plot", tmp_path / "plot.svg", *options)
    assert any(line.strip().startswith(ODD_NAME) for line in result.stdout.splitlines())
    assert ODD_NAME in (tmp_path / "plot.svg").read_text()


def test_capacity_script_skips_hopeless_rates_and_goes_on_from_its_file(mock, tmp_path):
    async def refuse_buffering(request, body):
        is_buffered = "buffer_response" in body.get("scheduling_params", {})
        return mock.error(429, "No.") if is_buffered else await mock.whole_reply(request, body)

    def run(*options):
        script = Path(__file__).parents[2] / "benchmarks/capacity.py"
        servers = ["--server", f"plain={mock.url}", "--server", f"paced={mock.url} --buffer-response"]
        sizes = ["--duration-s", "0.01", "--min-requests", "4", "--burst-requests", "4", "--rounds", "1"]
        mix = ["--mix", "tiny", "--class", "a:in=1,out=1,ttft_ms=60000"]
        return subprocess.check_output([sys.executable, script, file, *servers, *sizes, *mix, *options], text=True)

    mock.answer, file = refuse_buffering, tmp_path / "capacity.json"
    run("--rates", "100")
    table = run("--rates", "100", "200", "--plot", tmp_path / "plot.svg")
    trials = json.loads(file.read_text())["mixes"]["tiny"]["trials"]
    assert [(each["server"], each["rate_per_s"]) for each in trials] == [("plain", 100), ("paced", 100), ("plain", 200)]
    assert [row.split(" | ")[-1] for row in table.splitlines()[-2:]] == ["≥ 200 |", "< 100 |"]
    assert "paced" in (tmp_path / "plot.svg").read_text()


def test_importing_the_command_loads_no_heavy_library():
    code = "import sys, headway.bench.command; print({'aiohttp', 'matplotlib', 'torch'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
