"""One server with all that a deployment may turn on, because each start takes seconds."""

import asyncio
import json
import os
import re
import resource
import socket
import ssl
import subprocess

import httpx
import psutil
import pytest
from checkpoints import save_tiny_model
from own_code import add_own_config, add_own_tokenizer, pickle_weights
from serving import COMMAND, Server, events, eventually, hang_up

COMMIT = "0123456789" * 4


def client_context(certificates, identity):
    context = ssl.create_default_context(cafile=certificates / "server.crt")
    if identity:
        context.load_cert_chain(certificates / f"{identity}.crt", certificates / f"{identity}.key")
    return context


def save_in_hub_cache(home):
    """As the hub's client leaves a model: a snapshot of links."""
    repository = home / "hub" / "models--owner--model"
    blobs, snapshot = repository / "blobs", repository / "snapshots" / COMMIT
    save_tiny_model(blobs)
    for change in (add_own_config, add_own_tokenizer, pickle_weights):
        change(blobs)
    snapshot.mkdir(parents=True)
    for number, file in enumerate(list(blobs.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(blobs / str(number)))


def lower_file_limit():
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 512))


@pytest.fixture
def server(certificates, tmp_path):
    save_in_hub_cache(tmp_path)
    (tmp_path / "config.yaml").write_text(f"""
        model: owner/model
        revision: {COMMIT}
        port: 0
        trust-remote-code: true
        load-format: pt
        ssl-certfile: server.crt
        ssl-keyfile: locked.key
        ssl-ca-certs: client.crt
        ssl-cert-reqs: 2
        shutdown-timeout: 600
    """)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HEADWAY_"))}
    environment |= {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "HEADWAY_PORT": "tcp://192.0.2.1:80"}
    environment |= {"HEADWAY_LOG_FORMAT": "json", "HEADWAY_SSL_KEYFILE_PASSWORD": "made-up-password"}
    command = [*COMMAND, "--config", tmp_path / "config.yaml"]
    with (
        open(tmp_path / "log", "w") as log,
        subprocess.Popen(
            command, stderr=log, env=environment, cwd=certificates, preexec_fn=lower_file_limit
        ) as process,
    ):
        try:
            server = Server(process, log)
            server.wait_until_ready()
            server.url = re.search(r"Ready at (https://[\d.:]+)", server.log)[1]
            server.http = httpx.Client(base_url=server.url, timeout=120, verify=client_context(certificates, "client"))
            yield server
        finally:
            process.kill()


async def test_it_serves_restarts_and_drains_over_tls_and_logs_only_json(server, certificates):
    address = ("127.0.0.1", server.http.base_url.port)
    assert psutil.Process(server.process.pid).rlimit(resource.RLIMIT_NOFILE) == (512, 512)

    socket.create_connection(address).close()
    stalled = socket.create_connection(address)
    stalled.sendall(b"\x16\x03\x01")
    with pytest.raises(httpx.TransportError):
        httpx.get(server.url.replace("https", "http"))  # noqa: ASYNC210
    for context in (
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        *(client_context(certificates, i) for i in ("", "server")),
    ):
        with pytest.raises(httpx.TransportError):
            httpx.get(server.url, verify=context)  # noqa: ASYNC210
    expected = server.complete().json()["choices"][0]["text"]

    async with httpx.AsyncClient(
        base_url=server.url, timeout=120, verify=client_context(certificates, "client")
    ) as http:

        def start(**body):
            body |= {"prompt": "Hi", "max_tokens": 400, "ignore_eos": True}
            return asyncio.create_task(http.post("/v1/completions", json=body))

        engine = server.engine_process
        engine.suspend()  # so that only the hang-up can end these
        abandoned = start(stream=True), start()
        await server.has(running=0, waiting=2)
        await hang_up(*abandoned)
        await server.has(running=0, waiting=0)

        engine.kill()
        assert server.complete().json()["choices"][0]["text"] == expected
        assert "The engine is back" in server.log

        body = {"prompt": "Hi", "max_tokens": 400, "n": 8, "ignore_eos": True, "stream": True}
        async with http.stream("POST", "/v1/completions", json=body) as stream:
            server.engine_process.suspend()
            server.process.terminate()
            await eventually(lambda: server.http.get("/ready").status_code == 503)
            server.engine_process.resume()
            await stream.aread()
        reasons = [choice["finish_reason"] for event in events(stream) for choice in event["choices"]]
        assert reasons.count("length") == 8
        server.http.close()
    assert await asyncio.to_thread(server.process.wait, 60) == 0
    stalled.close()

    entries = [json.loads(line) for line in server.log.splitlines()]
    assert all(entry.keys() >= {"time", "level", "logger", "message"} for entry in entries)
    (error,) = (entry["message"] for entry in entries if entry["level"] != "INFO")
    assert error.startswith("The engine process was killed")
    assert not re.search("Traceback|made-up-password", server.log)
