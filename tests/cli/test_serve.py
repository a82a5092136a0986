"""`headway serve` from start to end."""

import asyncio
import logging
import os
import re
import resource
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import aiohttp
import pytest
from checkpoints import REAL_MODEL
from serving import COMMAND, events, eventually, is_gone, serve, wait_until
from typer.testing import CliRunner

from headway import EngineConfig
from headway import serving as api_server
from headway.api.settings import ApiSettings
from headway.cli import app


@pytest.fixture
def parse(monkeypatch):
    """Runs `headway serve` up to where the server would start, and returns what it would start with."""

    def run(command_line):
        started = SimpleNamespace()

        def run_server(config, host, port, keys, stream_hold_s, settings, tls):
            vars(started).update(config=config, keys=keys, settings=settings)

        monkeypatch.setattr(api_server, "run_server", run_server)
        result = CliRunner().invoke(app, ["serve", *shlex.split(command_line)], catch_exceptions=False)
        started.error = result.stderr.splitlines()[-1] if result.exit_code else None
        return started

    monkeypatch.delenv("HEADWAY_DATA_DIR")
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)  # its handler would outlive the runner's stderr
    return run


@pytest.mark.parametrize(
    ("command_line", "fields"),
    [
        ("", {}),
        ("--model a_b --max_model_len=4k", {"model": "a_b", "max_model_len": 4000}),
        ("--max-model-len 4K m", {"model": "m", "max_model_len": 4096}),
        ("--max-model-len -1", {}),
        ("--max-model-len auto --no-enforce-eager -tp 1", {}),
        ("--max_num_batched_tokens 4.1k", {"max_num_batched_tokens": 4100}),
        ("--dtype half -q int8", {"dtype": "float16", "quantization": "int8"}),
        ("--dtype=float -q=int8", {"dtype": "float32", "quantization": "int8"}),
        ("--no-enable_prefix_caching m", {"model": "m", "enable_prefix_caching": False}),
        ("--served-model-name --a_b --seed -3", {"served_model_name": "--a_b", "seed": -3}),
        ("--buffer-response --tpot-slo-ms 20 -- -m", {"model": "-m", "buffer_response": True, "tpot_slo_ms": 20}),
    ],
)
def test_flags_may_be_spelled_as_for_vllm(parse, command_line, fields):
    assert parse(command_line).config == EngineConfig(**fields)


@pytest.mark.parametrize(
    "command_line",
    ["m --api-key a b", "--api-key a b --model m", "--api-key a --api-key b m", "--model m --api-key a b m"],
)
def test_several_keys_are_told_from_the_model(parse, command_line):
    started = parse(command_line)
    assert started.config.model == "m"
    assert [secret for secret in "abm" if started.keys.find(secret)] == ["a", "b"]


def test_api_flags_fill_the_settings(parse):
    assert parse("").settings == ApiSettings()
    origins = """--allowed-origins '["*", "http://a:3000"]' --allowed-origins https://B.example:443/"""
    started = parse(f"--no-enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3 {origins}")
    assert started.settings == ApiSettings(
        enable_auto_tool_choice=False,
        tool_call_parser="hermes",
        reasoning_parser="qwen3",
        allowed_origins=("*", "http://a:3000", "https://b.example"),
    )


@pytest.mark.parametrize(
    ("command_line", "reason"),
    [
        (
            "m --enable_sleep_mode",
            "'--enable-sleep-mode'. For the flags of vLLM that Headway lacks, see docs/migrating.md",
        ),
        ("m --port.number 1", "No such option: '--port.number'"),
        ("m --model-impl=vllm", "'--model-impl'. For the flags of vLLM"),
        ("m --kv-cache-dtype=fp8_e5m2", "'fp8_e5m2' is not one of 'auto', 'fp8', 'fp8_e4m3'"),
        ("m -pp 2", "'-pp'. For the flags of vLLM"),
        ("m -tp 0", "--tensor-parallel-size must be an integer from 1 up, not 0"),
        ("m --prot 0", "Did you mean --port?"),
        ("m --gpu-mem 0.5", "Did you mean --gpu-memory-utilization?"),
        ("m --revision a b", "--revision takes one value"),
        ("m --model n", "Two models were named"),
        ("m --tool-call-parser herms", "--tool-call-parser 'herms' is unknown"),
        ("m --reasoning-parser r1", "--reasoning-parser 'r1' is unknown"),
        ("m --seed", "requires an argument"),
        ("m --max-model-len long", "--max-model-len must be like 4096"),
        ("m --allowed-origins [*]", "--allowed-origins must be a JSON list"),
        ("m --allowed-origins [1]", "--allowed-origins must be a JSON list"),
        ("m --allowed-origins example.com", "not 'example.com'"),
        ("m --allowed-origins https://example.com/app", "not 'https://example.com/app'"),
    ],
)
def test_bad_command_line_is_refused_with_its_cause(parse, command_line, reason):
    assert reason in parse(command_line).error


def assert_fails_in_one_line(arguments, reason):
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, env=offline)
    assert result.returncode == 1
    (line,) = (line for line in result.stderr.splitlines() if " INFO " not in line)
    assert line.startswith("Error: ")
    assert reason in line


def assert_nothing_outlives(server, engine, number):
    server.process.send_signal(number)
    assert server.process.wait(60) == (-signal.SIGKILL if number == signal.SIGKILL else 0)
    wait_until(lambda: is_gone(engine))
    assert "Traceback" not in server.log


def test_unknown_model_fails_in_one_line():
    assert_fails_in_one_line(["--model", "nobody/nothing", "--port", "0"], "'nobody/nothing' is not a folder")


def test_busy_port_fails_in_one_line(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_fails_in_one_line([tiny_model, "--port", str(taken.getsockname()[1])], "already in use")


@pytest.mark.parametrize(("size", "reason"), [("100000G", "Too little memory"), ("lots", "must be like")])
def test_bad_cache_size_fails_in_one_line(tiny_model, size, reason):
    assert_fails_in_one_line([tiny_model, "--port", "0", "--kv-cache-memory-bytes", size], reason)


@pytest.mark.parametrize("command", ["serve", "run-batch"])
def test_help_does_not_import_torch(command):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "headway", command, "--help"], capture_output=True, text=True
    )
    assert "--scheduling-policy" in result.stdout
    assert "--no-enable-prefix-caching" in result.stdout
    assert "torch" not in result.stderr


def test_it_answers_503_while_loading_serves_as_the_flags_say_and_takes_its_engine_along(tiny_model):
    name = 'tiny "one"\n'
    flags = ["--scheduling-policy", "fcfs", "--served-model-name", name, "--kv-cache-memory-bytes", "64K"]
    flags += ["--kernels", "portable", "--num-threads", "1", "--root-path", "/llm", "--uvicorn-log-level", "trace"]
    variables = os.environ | {"VLLM_API_KEY": "made-up-SECRET", "VLLM_USE_V1": "SECRET"}
    with serve(tiny_model, *flags, ready=False, env=variables) as server:
        assert server.complete().status_code == 401
        server.http.headers["Authorization"] = "Bearer made-up-SECRET"
        for reply in (server.http.get("/health"), server.http.get("/ping"), server.complete()):
            assert (reply.status_code, reply.headers["Retry-After"]) == (503, "5")
        server.wait_until_ready()
        assert server.url.startswith("http://127.0.0.1:")
        assert server.http.get("/health").status_code == 200
        assert f"{server.url}/llm/ui" in server.log
        assert "<title>" in server.http.get("/llm/ui?SECRET").text
        assert "Started server process" in server.log  # uvicorn's
        assert "'VLLM_USE_V1'" in server.log
        assert "SECRET" not in server.log
        assert "CPU kernels (portable), 1 thread" in server.log
        assert "KV cache: 128 tokens" in server.log
        assert r'model_name="tiny \"one\"\n"' in server.http.get("/metrics").text
        assert server.complete(model=name, service_tier="flex").json()["scheduling"]["priority"] == 0
        assert "--scheduling-policy fcfs" in server.complete(priority=1).json()["error"]["message"]

        (engine := server.engine_process).suspend()  # so it can't see to its own end
        assert_nothing_outlives(server, engine, signal.SIGKILL)


def test_cuda_path_serves_a_bare_config_over_http(gpu, tiny_model, tmp_path):
    shutil.copy(f"{tiny_model}/config.json", tmp_path)
    flags = ["--device", "cuda", "--load-format", "dummy", "--max-num-seqs", "2", "--max-num-batched-tokens", "4"]
    with serve(str(tmp_path), *flags, "--swap-space", "0.01", "--gpu-memory-utilization", "0.5") as server:
        assert all(text in server.log for text in ("Triton kernels", "RANDOM weights in float16", "Swap: "))
        reply = server.complete(prompt=[5, 6, 7], max_tokens=3, logit_bias={"9": 100})
        assert reply.json()["choices"][0]["text"] == " 9 9 9"


async def test_drain_lets_started_requests_finish_until_a_second_signal():
    with serve(REAL_MODEL, "--max-num-seqs", "3", "--shutdown-timeout", "600") as server:
        engine = server.engine_process
        _, stalled_upload = await asyncio.open_connection("127.0.0.1", server.http.base_url.port)
        stalled_upload.write(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{")
        short, streamed, whole = server.start(max_tokens=150), server.start(stream=True), server.start()
        await eventually(lambda: server.metric("time_to_first_token_seconds_count") == 3)
        waiting = server.start(stream=True)
        await server.has(running=3, waiting=1)
        assert server.http.get("/ready").status_code == 200
        server.process.terminate()
        assert (await waiting).status_code == 503
        replies = server.http.get("/health"), server.http.get("/ready"), server.complete()
        assert [reply.status_code for reply in replies] == [200, 503, 503]
        assert (await short).json()["usage"]["completion_tokens"] == 150
        server.process.terminate()
        assert events(await streamed)[-1]["error"]["code"] == "engine_unavailable"
        assert (await whole).status_code == 503
        assert await asyncio.to_thread(server.process.wait, 60) == 0
        stalled_upload.close()
        assert is_gone(engine)
        assert "Traceback" not in server.log


async def test_server_exits_when_its_engine_cannot_come_back(tiny_model, tmp_path):
    with serve(str(shutil.copytree(tiny_model, tmp_path / "model"))) as server:
        (tmp_path / "model" / "config.json").unlink()
        server.engine_process.kill()
        await eventually(lambda: server.http.get("/ready").status_code == 503)
        request = server.start()
        await server.has(running=0, waiting=1)
        assert server.http.get("/health").status_code == 200
        assert [entry["reason"] for entry in server.http.get("/scheduler/requests").json()["data"]] == ["restart"]
        assert server.http.get("/load", params={"priority": -1}).json()["expected_wait_ms"] > 0
        assert (await request).status_code == 503
        assert await asyncio.to_thread(server.process.wait, 60) == 1
        assert re.search(r"^Error: The engine can't be brought back.*has no config\.json", server.log, re.MULTILINE)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_nothing_outlives_a_server_that_is_loading(tiny_model, number):
    with serve(tiny_model, ready=False) as server:
        engine = server.engine_process
        wait_until(lambda: "headway.engine.core.main" in engine.cmdline())
        assert_nothing_outlives(server, engine, number)


async def test_burst_beyond_the_open_file_limit_gets_an_answer_each_and_a_drain_ends_at_its_time_limit(tiny_model):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (160, 160))

    async def send(http, **body):
        async with http.post("/v1/completions", json={"prompt": "hi", "max_tokens": 2} | body) as reply:
            await reply.read()
            return reply.status

    flags = "--max-num-seqs", "2", "--stream-hold-s", "0", "--shutdown-timeout", "0.3"
    with serve(tiny_model, *flags, preexec_fn=limit_files) as server:
        async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as http:
            server.engine_process.suspend()  # until the queue has overflowed
            burst = [asyncio.create_task(send(http)) for _ in range(180)]  # each further 96 would wait for idle ones
            await asyncio.wait(burst, return_when=asyncio.FIRST_COMPLETED)
            server.engine_process.resume()
            assert set(await asyncio.gather(*burst)) == {200, 429}
        async with aiohttp.ClientSession(server.url) as http:  # the server may be closing the idle ones just now
            assert await send(http, stream=True, prompt="hi " * 2000) == 400
        assert "bounds the queue at 82 requests" in server.log

        request = server.start(n=64, max_tokens=400)
        await eventually(lambda: server.metric("num_requests_running"))
        server.engine_process.suspend()
        server.process.terminate()
        assert (await request).status_code == 503
        assert await asyncio.to_thread(server.process.wait, 60) == 0


def test_empty_api_key_does_not_turn_keys_off(monkeypatch):
    monkeypatch.setenv("HEADWAY_API_KEY", "")
    assert_fails_in_one_line(["--port", "0"], "HEADWAY_API_KEY is empty")
