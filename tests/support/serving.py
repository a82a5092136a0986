"""A real `headway serve` process on a free loopback port."""

import asyncio
import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time

import httpx
import psutil

COMMAND = [sys.executable, "-m", "headway", "serve"]


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


async def eventually(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110 (the state is in another process)
            await asyncio.sleep(0.02)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def engine_processes():
    """Of the `AsyncLLMEngine`s that this process runs. An earlier test may have left a zombie of another kind."""
    living = (child for child in psutil.Process().children() if not is_gone(child))
    return [child for child in living if "headway.engine.core.main" in child.cmdline()]


def engine_process():
    return engine_processes()[0]


def sum_of_metric(text, name):
    lines = re.findall(rf"^vllm:{name}\{{.*\}} (\S+)$", text, re.MULTILINE)
    assert lines, f"no metric {name}"
    return sum(map(float, lines))


class Server:
    def __init__(self, process, log_file):
        self.process = process
        self._log_file = log_file

    def wait_until_listening(self):
        self.url = self._wait_for_log(r"at (http://\S+)")[1]
        self.http = httpx.Client(base_url=self.url, timeout=120)

    def wait_until_ready(self):
        self._wait_for_log("Ready at")

    def _wait_for_log(self, pattern):
        wait_until(lambda: re.search(pattern, self.log) or self.process.poll() is not None, timeout_s=280)
        assert self.process.poll() is None, self.log
        return re.search(pattern, self.log)

    @property
    def log(self):
        with open(self._log_file.name) as file:
            return file.read()

    @property
    def engine_process(self):
        return wait_until(psutil.Process(self.process.pid).children)[0]

    def post(self, path, body, headers=None):
        headers = {"Content-Type": "application/json", **(headers or {})}
        return self.http.post(path, content=json.dumps(body), headers=headers)

    def complete(self, headers=None, **body):
        defaults = {"prompt": "The capital of France is", "max_tokens": 8, "temperature": 0}
        return self.post("/v1/completions", defaults | body, headers)

    def chat(self, **body):
        defaults = {"messages": [{"role": "user", "content": "Name three colours."}], "max_tokens": 8, "temperature": 0}
        return self.post("/v1/chat/completions", defaults | body)

    def metric(self, name):
        return sum_of_metric(self.http.get("/metrics").text, name)

    async def has(self, *, running, waiting):
        await eventually(
            lambda: (self.metric("num_requests_running"), self.metric("num_requests_waiting")) == (running, waiting)
        )

    def start(self, headers=None, **body):
        """Send a long completion in the background. Cancelling the task hangs up."""

        async def send():
            defaults = {"prompt": "Hi", "max_tokens": 2000, "temperature": 0, "ignore_eos": True}
            async with httpx.AsyncClient(base_url=self.url, timeout=120, verify=False) as http:
                return await http.post("/v1/completions", json=defaults | body, headers=headers)

        return asyncio.create_task(send())


async def hang_up(*tasks):
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


def events(reply):
    assert reply.status_code == 200, reply.text
    *blocks, done, rest = reply.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(block.partition("data: ")[2]) for block in blocks if not block.startswith(":")]


@contextlib.contextmanager
def serve(model, *flags, ready=True, **options):
    """With one thread, unless the flags say otherwise: a second would spin on the core that another test needs."""
    command = [*COMMAND, model, "--port", "0", "--num-threads", "1", *flags]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, **options)
        try:
            server = Server(process, log)
            server.wait_until_listening()
            if ready:
                server.wait_until_ready()
            with contextlib.closing(server.http):
                yield server
        finally:
            process.kill()
            process.wait()
