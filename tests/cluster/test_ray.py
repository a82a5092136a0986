"""Ray is started only in a network namespace, where its defaults couldn't reach anything."""

import asyncio
import importlib.util
import ipaddress
import os
import subprocess
import sys
from pathlib import Path

import namespace
import psutil
import pytest
from faults import path_with_faults
from serving import events, eventually, hang_up, is_gone, serve, wait_until


def test_replicas_in_a_network_namespace(tiny_model):
    if not importlib.util.find_spec("ray"):
        pytest.skip("the ray extra is not installed")
    if reason := namespace.why_there_is_none():
        pytest.skip(f"no network namespace can be made: {reason}")
    command = [*namespace.PREFIX, sys.executable, "-m", "pytest", "-q", f"{__file__}::inside_test_of_replicas"]
    options = ["-o", "python_functions=inside_*", "-p", "no:cacheprovider"]
    assert subprocess.run([*command, *options], env=os.environ | {"TINY_MODEL": tiny_model}).returncode == 0


def logs_of_ray(folder):
    files = Path(folder).glob("session_latest/logs/**/*")
    return "".join(file.read_text(errors="replace") for file in files if file.is_file())


def listed(server):
    """A replica that is slow to answer is left out."""
    return server.http.get("/scheduler/requests?limit=1000").json()["data"]


async def inside_test_of_replicas(tmp_path):
    assert namespace.is_inside()
    tiny_model = os.environ["TINY_MODEL"]  # making one here would import torch once more
    long = {"n": 4, "max_tokens": 450, "temperature": 1, "stream": True}

    def texts(reply):
        choices = [choice for event in events(reply) for choice in event["choices"]]
        return ["".join(each["text"] for each in choices if each["index"] == index) for index in range(4)]

    # A Ray of our own inherits the variables, so only a token from a file shows that the server sends it.
    (tmp_path / "token").write_text(token := "hf_made_up")
    login = {"HF_TOKEN_PATH": str(tmp_path / "token"), "HF_TOKEN": "", "HUGGING_FACE_HUB_TOKEN": ""}
    env = os.environ | login | {"http_proxy": "http://127.0.0.1:1", "no_proxy": "", "NO_PROXY": ""}
    env["PYTHONPATH"] = path_with_faults(tmp_path)
    with serve(tiny_model, "--replicas", "2", "--num-threads", "1", "--max-num-seqs", "2", env=env) as server:
        processes = psutil.Process(server.process.pid).children(recursive=True)
        engines = [each for each in processes if "headway.engine.core.main" in each.cmdline()]
        assert [engine.environ()["HF_TOKEN"] for engine in engines] == [token, token]
        assert [engine.nice() for engine in engines] == [os.nice(0)] * 2
        listeners = [each.laddr.ip for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN]
        assert [ip for ip in listeners if not ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback] == []
        assert server.http.get("/load").json()["capacity"]["slots"] == 4

        expected = [texts(await server.start(seed=seed, **long)) for seed in range(2)]
        (crawl := tmp_path / "crawl").touch()  # or so small a model would leave a busy frontend far behind
        jobs = [server.start({"X-Request-Id": "job"}, n=128, priority=1) for _ in range(2)]
        await eventually(lambda: server.metric("num_requests_running") == 4)
        await eventually(lambda: {entry["replica"] for entry in listed(server)} == {0, 1})
        assert server.complete(priority=-1).json()["scheduling"]["queue_ms"] >= 0
        assert server.metric("num_preemptions_total") >= 1

        streams = [server.start(seed=seed, **long) for seed in range(2)]
        await eventually(lambda: [entry["priority"] for entry in listed(server)[:1]] == [0])
        engines[0].parent().kill()
        crawl.unlink()
        assert [texts(reply) for reply in await asyncio.gather(*streams)] == expected
        assert server.http.get("/ready").status_code == 200
        await hang_up(*jobs)
        await server.has(running=0, waiting=0)
        await eventually(lambda: server.http.get("/load").json()["capacity"]["replicas"] == 2)
        assert is_gone(engines[0])
        engines[1].kill()  # this time the replica itself lives on
        await eventually(lambda: server.log.count("The engine is back") == 2)
        assert "The engine process was killed" in server.log

        processes = psutil.Process(server.process.pid).children(recursive=True)
        folder = next(each.cmdline()[-1] for each in processes if "janitor" in " ".join(each.cmdline()))
        assert "Relay" in (logs := logs_of_ray(folder))
        assert token not in logs + server.log
        server.process.kill()
        wait_until(lambda: all(map(is_gone, processes)), timeout_s=30)
        wait_until(lambda: not os.path.exists(folder), timeout_s=30)
        assert "Traceback" not in server.log
    assert namespace.attempts_to_leave() == 0


def test_ray_is_not_imported_without_replicas():
    code = "import sys, headway.cli, headway.serving; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
