"""benchmarks/gpu_check.py and host_time.py: rehearsals, and what the check does when a part fails or time runs out."""

import asyncio
import json
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock

import psutil
import pytest
from serving import engine_processes

FOLDER = Path(__file__).parent.parent / "benchmarks"
sys.path.append(str(FOLDER))

from gpu import same_bits, server, throughput, usage  # noqa: E402
from gpu.check import Check  # noqa: E402
from gpu.children import ChildError, find_tests, run_python  # noqa: E402
from gpu.client import Reply  # noqa: E402
from gpu.parts import Served, select  # noqa: E402
from gpu.report import ROWS, report  # noqa: E402
from gpu.results import Results  # noqa: E402
from gpu.scale import MINIATURE, Scale  # noqa: E402
from servers import ServerError, serve  # noqa: E402

IN_PROCESS_ROWS = [row for row in ROWS if row.figure[0] in ("priority", "mixture", "hybrid")]


def gpu_check(*arguments):
    return subprocess.run([sys.executable, FOLDER / "gpu_check.py", *arguments], capture_output=True, text=True)


def test_rehearsal_fills_every_row_over_http(gpu, tmp_path):
    file = tmp_path / "results.json"
    run = gpu_check("--rehearse", "--only", "table", "attention", "--output", file)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count("| rehearsed |") == len(ROWS) - len(IN_PROCESS_ROWS)
    parts = json.loads(file.read_text())["parts"]
    assert parts["same-bits"]["flags"] == "--gpu-preview all --deterministic"
    assert "--quantization fp8" in parts["fp8-prefill"]["flags"]
    assert "--quantization int4" in parts["w4a16-one-stream"]["flags"]
    assert len(parts["attention"]["figures"]) == 4 * len(MINIATURE.attention_cases)
    assert sum("server_start_s" in part["figures"] for part in parts.values()) == 6


def test_in_process_parts_fill_their_rows(gpu, tmp_path, monkeypatch):
    """Here and not as stages, each of which would import torch and transformers again."""
    from gpu import families, in_process, limits

    monkeypatch.setattr("gc.freeze", lambda: None)
    stages = limits.limits, in_process.priority, in_process.fcfs, in_process.transformers
    stages += families.mixture, families.hybrid
    names = [part.name for part in select(["in-process", "families"])]
    results = Results(tmp_path / "results.json", names, is_rehearsal=True)
    for stage in stages:
        for name, figure in stage(MINIATURE, ""):
            results.note(stage.__name__, name, figure)
        results.end(stage.__name__, "ok", 0)
    assert report(results).count("| rehearsed |") == len(IN_PROCESS_ROWS)


def test_active_weights_are_those_that_the_models_names_give(tmp_path):
    from gpu import families

    from headway.engine.models.loader import read_spec

    def billions(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return families.active_weight_bytes(read_spec(tmp_path / "config.json")) / 2e9

    assert billions(families.MIXTURE | {"num_hidden_layers": 48}) == pytest.approx(3, abs=0.05)  # A3B
    assert billions(families.HYBRID) == pytest.approx(0.8, abs=0.05)


def test_host_time_is_measured_on_full_decode_steps():
    options = "--requests", "8", "--lengths", "20", "40", "--steps", "16"
    table = subprocess.check_output([sys.executable, FOLDER / "engine/host_time.py", *options], text=True)
    assert [row.split(" | ")[0] for row in table.splitlines()[2:]] == ["| 20", "| 40"]


def test_misspelt_preview_is_refused_before_anything_runs():
    run = gpu_check("--gpu-preview", "peices")
    assert (run.returncode, run.stdout, "'peices'" in run.stderr) == (2, "", True)


def test_a_row_brings_its_baseline():
    assert [part.name for part in select(["long-context", "sampled"])] == [
        "limits",
        "decode",
        "sampled",
        "long-context",
    ]


def test_new_gpu_tests_are_found_by_their_names(tmp_path):
    wanted = ["tests/engine/runner/test_cuda_pieces.py", "tests/kernels/test_cuda.py"]
    for name in (*wanted, "tests/kernels/test_cuda_compiles.py", "tests/kernels/test_cpu.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert find_tests(tmp_path) == wanted


@pytest.fixture
def starts(monkeypatch):
    """Servers that are two sleeping processes. It lists each start's previews, and `broken` ones don't start."""
    previews_of_starts = []

    @asynccontextmanager
    async def fake_serve(_, *flags, stop_s):
        previews_of_starts.append(flags[flags.index("--gpu-preview") + 1] if "--gpu-preview" in flags else None)
        if "broken" in flags:
            raise ServerError("RuntimeError: no such kernel")
        engine = await asyncio.create_subprocess_exec("sh", "-c", "read line", server.ENGINE_MODULE, stdin=-1)
        frontend = psutil.Process()
        frontend.children = lambda: [SimpleEngine(engine.pid)]
        try:
            yield SimpleNamespace(process=frontend, port=0, last_words=lambda: "RuntimeError: illegal memory access")
        finally:
            engine.stdin.close()
            await engine.wait()

    class SimpleEngine(psutil.Process):
        def cmdline(self):  # the system may not have filled it in yet
            return [server.ENGINE_MODULE]

    @asynccontextmanager
    async def fake_connect(*_):
        yield AsyncMock(new_prompt=range)

    monkeypatch.setattr(server, "serve", fake_serve)
    monkeypatch.setattr(server, "connect", fake_connect)
    for name in ("EXPECTED_START_S", "LAST_WORDS_S", "WATCH_S"):
        monkeypatch.setattr(server, name, 0)
    return previews_of_starts


async def measures(client, scale, note):
    note("tokens_per_s", 1)


async def run_parts(tmp_path, workloads, previews="all", serve_flags=(), limit_s=100, expected_s=()):
    """The saved results. The parts are named 0, 1 and so on."""
    parts = [
        Served(str(number), dict(expected_s).get(number, 0), workload=workload)
        for number, workload in enumerate(workloads)
    ]
    results = Results(tmp_path / "results.json", [part.name for part in parts], is_rehearsal=True)
    await Check(MINIATURE, results, previews, serve_flags, limit_s).run(parts)
    saved = json.loads((tmp_path / "results.json").read_text())
    outcomes = [(part["status"], part["flags"]) for part in saved["parts"].values()]
    return SimpleNamespace(outcomes=outcomes, all_ok=results.all_ok, report=report(results), **saved)


async def test_rows_go_on_without_previews_that_dont_start(starts, tmp_path):
    saved = await run_parts(tmp_path, [measures, measures], previews="broken")
    assert (starts, saved.outcomes, saved.all_ok) == (["broken", None], [("ok", "")] * 2, False)
    assert "0 with --gpu-preview broken: RuntimeError: no such kernel" in saved.report


async def test_row_whose_engine_dies_is_measured_again_without_previews(starts, tmp_path):
    async def crashes_once(client, scale, note):
        if len(starts) == 1:
            note("from_the_crash", 1)
            (engine,) = engine_processes()
            engine.kill()
            await asyncio.Event().wait()  # as a client does, while the frontend restarts its engine

    saved = await run_parts(tmp_path, [measures, crashes_once, measures])
    assert (starts, saved.outcomes) == (["all", None], [("ok", "--gpu-preview all"), ("ok", ""), ("ok", "")])
    assert "from_the_crash" not in saved.parts["1"]["figures"]
    assert "The engine process died" in saved.preview_failures[0]["error"]
    assert "illegal memory access" in saved.report


async def test_server_that_never_starts_isnt_tried_for_every_row(starts, tmp_path):
    saved = await run_parts(tmp_path, [measures] * 3, serve_flags=("broken",))
    assert (starts, [status for status, _ in saved.outcomes]) == (["all", None], ["FAILED"] * 3)


async def test_fault_in_a_rows_own_code_costs_no_other_row_and_no_start(starts, tmp_path):
    async def divides_by_zero(client, scale, note):
        note("ratio", 1 / 0)

    saved = await run_parts(tmp_path, [divides_by_zero, measures])
    assert (starts, [status for status, _ in saved.outcomes], saved.all_ok) == (["all"], ["FAILED", "ok"], False)
    assert "ZeroDivisionError" in saved.report


async def test_rows_say_when_time_is_short_and_keep_what_they_measured(starts, tmp_path):
    async def never_ends(client, scale, note):
        note("tokens_per_s", 7)
        await asyncio.Event().wait()

    saved = await run_parts(tmp_path, [measures, never_ends, measures], limit_s=2, expected_s={0: 3})
    assert [status for status, _ in saved.outcomes] == ["skipped: no time", "out of time", "skipped: no time"]
    assert saved.parts["1"]["figures"]["tokens_per_s"] == 7


async def test_server_that_doesnt_start_gives_its_reason():
    with pytest.raises(ServerError, match="--block-size must be a multiple of 16"):
        async with serve("unused", "--block-size", "17"):
            pass


async def test_failed_stage_keeps_its_figures_and_gives_its_error(tmp_path):
    figures, script = {}, """print('{"figure": "a", "value": 2}'); 1 / 0"""
    with pytest.raises(ChildError, match="ZeroDivisionError"):
        await run_python(["-c", script], tmp_path, figures.__setitem__)
    assert figures == {"a": 2}


async def test_stage_that_ignores_the_interrupt_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr("gpu.children.INTERRUPT_S", 0.01)
    script = """import os, signal; signal.signal(2, signal.SIG_IGN)
print('{"figure": "pid", "value": %d}' % os.getpid()); signal.pause()"""
    pid = asyncio.Future()
    stage = asyncio.create_task(run_python(["-c", script], tmp_path, lambda _, value: pid.set_result(value)))
    await pid
    stage.cancel()
    await asyncio.wait([stage])
    assert not psutil.pid_exists(pid.result())


def test_verdicts_follow_the_aims_and_name_a_baselines_other_flags(tmp_path):
    measured = {
        "one-stream": ("--gpu-preview all", {"tokens_per_s": 169}),
        "decode": ("--gpu-preview all", {"tokens_per_s": 7000}),
        "sampled": ("", {"tokens_per_s": 6300}),
        "long-context": ("", {"gb_per_s": 2500}),
        "urgent": ("", {"idle_ttft_ms": 10, "median_ttft_ms": 19, "worst_ttft_ms": 31}),
        "hybrid": ("", {"batch_tokens_per_s": 9000}),
    }
    results = Results(tmp_path / "results.json", [*measured, "prefill"], is_rehearsal=False)
    for part, (flags, figures) in measured.items():
        results.begin(part, flags)
        for name, figure in figures.items():
            results.note(part, name, figure)
        results.end(part, "ok", 1)
    rows = [line.split(" | ") for line in report(results).splitlines()[-11:]]
    assert [row[5] for row in rows[:7]] == ["MISSED", "not reached", "met", "MISSED", "no baseline", "met", "MISSED"]
    assert rows[-1][4:6] == ["-", "measured"]
    assert (rows[3][3], rows[3][7]) == ("0.900", "none (baseline: --gpu-preview all) |")


async def test_usage_has_the_visible_gpus_mean_load(monkeypatch):
    readings, figures, done = [90, 70], {}, asyncio.Event()
    loop = asyncio.get_running_loop()

    def read(handle):
        assert handle == 3
        if not readings:
            loop.call_soon_threadsafe(done.set)
            raise OSError
        return SimpleNamespace(gpu=readings.pop())

    calls = {"nvmlInit": list, "nvmlDeviceGetHandleByIndex": int, "nvmlDeviceGetUtilizationRates": read}
    monkeypatch.setitem(sys.modules, "pynvml", SimpleNamespace(NVMLError=OSError, **calls))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    monkeypatch.setattr(usage, "GPU_POLL_S", 0)
    async with usage.noting_usage({}, figures.__setitem__):
        await asyncio.wait_for(done.wait(), 30)
    assert figures == {"gpu_busy_percent": 80}


async def test_long_context_counts_the_weights_and_the_kv():
    client, figures = AsyncMock(new_prompt=range), {}
    client.complete.return_value = Reply(sent_s=0, first_token_s=2, last_token_s=4.55)
    await throughput.long_context(client, Scale(), figures.__setitem__)
    # Llama-3.1-8B has 7.505 billion weights besides its embeddings, and 128 KiB of KV for each token.
    assert figures["gb_per_s"] == pytest.approx(100 * (2 * 7.505 + 32896 * 2**17 / 1e9), rel=1e-4)


@pytest.mark.parametrize(
    ("loaded_logprob", "evictions", "complaint"),
    [(-0.5000001, 1, "answers changed under load"), (-0.5, 0, "no compared request lost its KV")],
)
async def test_same_bits_fails_on_any_difference_and_without_preemptions(
    monkeypatch, loaded_logprob, evictions, complaint
):
    def reply_with(logprob):
        logprobs = {"tokens": ["token_id:1"], "token_logprobs": [logprob], "top_logprobs": [{}]}
        return Reply(bytearray(f"data: {json.dumps({'choices': [{'logprobs': logprobs}]})}\n\n".encode()))

    client = AsyncMock(new_prompt=range)
    client.complete.return_value, client.metric.return_value = reply_with(-0.5), evictions
    monkeypatch.setattr(same_bits, "_under_load", AsyncMock(return_value=[reply_with(loaded_logprob)] * 2))
    with pytest.raises(AssertionError, match=complaint):
        await same_bits.same_bits(client, MINIATURE, lambda *_: None)


@pytest.mark.parametrize(
    "stream",
    [
        b'data: {"usage": {"completion_tokens": 2}}\n\ndata: [DONE]\n\n',
        b'data: {"usage": {"completion_tokens": 3}}\n\n',
        b'data: {"error": {"message": "fault"}}\n\ndata: [DONE]\n\n',
    ],
)
def test_reply_that_lacks_tokens_counts_for_nothing(stream):
    with pytest.raises(ServerError):
        Reply(bytearray(stream)).require_tokens(3)
