"""`headway serve` from start to end."""

import asyncio
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys

import aiohttp
import psutil
import pytest
from checkpoints import REAL_MODEL
from serving import COMMAND, events, eventually, is_gone, serve, wait_until


def assert_fails_in_one_line(arguments, reason):
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, env=offline)
    assert result.returncode == 1
    (line,) = (line for line in result.stderr.splitlines() if " INFO " not in line)
    assert line.startswith("Error: ")
    assert reason in line


def test_unknown_model_fails_in_one_line():
    assert_fails_in_one_line(["--model", "nobody/nothing", "--port", "0"], "'nobody/nothing' is not a folder")


def test_busy_port_fails_in_one_line(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_fails_in_one_line([tiny_model, "--port", str(taken.getsockname()[1])], "already in use")


@pytest.mark.parametrize(("size", "reason"), [("100000G", "Too little memory"), ("lots", "must be like")])
def test_bad_cache_size_fails_in_one_line(tiny_model, size, reason):
    assert_fails_in_one_line([tiny_model, "--port", "0", "--kv-cache-memory-bytes", size], reason)


def test_help_does_not_import_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True
    )
    assert "--scheduling-policy" in result.stdout
    assert "--no-enable-prefix-caching" in result.stdout
    assert "torch" not in result.stderr


def test_it_answers_503_while_loading_and_then_serves_as_the_flags_say(tiny_model):
    name = 'tiny "one"\n'
    flags = ["--scheduling-policy", "fcfs", "--served-model-name", name, "--kv-cache-memory-bytes", "64K"]
    with serve(tiny_model, *flags, "--kernels", "portable", "--num-threads", "1", ready=False) as server:
        for reply in (server.http.get("/health"), server.complete()):
            assert (reply.status_code, reply.headers["Retry-After"]) == (503, "5")
        server.wait_until_ready()
        assert server.url.startswith("http://127.0.0.1:")
        assert server.http.get("/health").status_code == 200
        assert "CPU kernels (portable), 1 thread" in server.log
        assert "KV cache: 128 tokens" in server.log
        assert r'model_name="tiny \"one\"\n"' in server.http.get("/metrics").text
        assert server.complete(model=name, service_tier="flex").json()["scheduling"]["priority"] == 0
        assert "--scheduling-policy fcfs" in server.complete(priority=1).json()["error"]["message"]


def test_cuda_path_serves_a_bare_config_over_http(gpu, tiny_model, tmp_path):
    shutil.copy(f"{tiny_model}/config.json", tmp_path)
    flags = ["--device", "cuda", "--load-format", "dummy", "--max-num-seqs", "2", "--max-num-batched-tokens", "4"]
    with serve(str(tmp_path), *flags, "--swap-space", "0.01", "--gpu-memory-utilization", "0.5") as server:
        assert all(text in server.log for text in ("Triton kernels", "RANDOM weights in float16", "Swap: "))
        reply = server.complete(prompt=[5, 6, 7], max_tokens=3, logit_bias={"9": 100})
        assert reply.json()["choices"][0]["text"] == " 9 9 9"


@pytest.mark.parametrize(("victim", "status"), [("engine", 1), ("server", 0)])
async def test_every_open_request_gets_an_error_when_the_engine_ends(victim, status):
    with serve(REAL_MODEL, "--max-num-seqs", "2") as server:
        engine = server.engine_process
        _, stalled_upload = await asyncio.open_connection("127.0.0.1", server.http.base_url.port)
        stalled_upload.write(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{")
        streamed, whole = server.start(stream=True), server.start()
        await eventually(lambda: server.metric("time_to_first_token_seconds_count") == 2)
        waiting = server.start(stream=True)
        await server.has(running=2, waiting=1)
        engine.kill() if victim == "engine" else server.process.terminate()
        assert events(await streamed)[-1]["error"]["code"] == "engine_unavailable"
        assert [(await task).status_code for task in (whole, waiting)] == [503, 503]
        assert await asyncio.to_thread(server.process.wait, 60) == status
        stalled_upload.close()
        assert is_gone(engine)
        assert "Traceback" not in server.log


@pytest.mark.parametrize(("number", "ready"), [(signal.SIGKILL, True), (signal.SIGINT, False)])
def test_nothing_outlives_the_server(tiny_model, number, ready):
    with serve(tiny_model, ready=ready) as server:
        engine = server.engine_process
        wait_until(lambda: "headway.engine.worker" in engine.cmdline())
        socket_folder = os.path.dirname(engine.cmdline()[-1])
        assert os.path.isdir(socket_folder)
        psutil.Process(server.process.pid).send_signal(number)
        assert server.process.wait(60) == (-signal.SIGKILL if ready else 0)
        wait_until(lambda: is_gone(engine))
        assert not os.path.exists(socket_folder)
        assert "Traceback" not in server.log


async def test_burst_beyond_the_open_file_limit_gets_an_answer_each(tiny_model):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (160, 160))

    async def send(http, **body):
        async with http.post(
            "/v1/completions", json={"prompt": "hi", "max_tokens": 20, "ignore_eos": True} | body
        ) as reply:
            await reply.read()
            return reply.status

    with serve(tiny_model, "--max-num-seqs", "2", "--stream-hold-s", "0", preexec_fn=limit_files) as server:
        async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as http:
            assert set(await asyncio.gather(*(send(http) for _ in range(500)))) == {200, 429}
            assert await send(http, stream=True, prompt="hi " * 2000) == 400
        assert "bounds the queue at 82 requests" in server.log


def test_empty_api_key_does_not_turn_keys_off(monkeypatch):
    monkeypatch.setenv("HEADWAY_API_KEY", "")
    assert_fails_in_one_line(["--port", "0"], "HEADWAY_API_KEY is empty")
