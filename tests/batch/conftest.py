"""A server that answers as a test tells it to, and the files of a run."""

import json
import logging
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from headway.batch import remote
from headway.cli import app


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(*self.server.probe())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.headers = self.headers
        if reply := self.server.answer(body):  # else it hangs up
            self.reply(*reply)

    def reply(self, status, body, headers=()):
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


class ScriptedServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies = []
        self.answer = self.echo
        self.probe = lambda: (200, {})

    @staticmethod
    def echo(body):
        return 200, {"text": body["prompt"]}

    @property
    def prompts(self):
        return [body["prompt"] for body in self.bodies]

    def handle_error(self, *_):
        """Tests kill clients."""

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def scripted():
    server = ScriptedServer()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.stop()


class AttentionMetadata:
    def __init__(self, folder, url):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.url = url
        self.processes = []

    @staticmethod
    def line(name, **body):
        return {"custom_id": name, "method": "POST", "url": "/v1/completions", "body": {"prompt": name} | body}

    def text_of(self, line):
        """A line is given as its name, its fields or its bytes."""
        if isinstance(line, bytes):
            return line
        return json.dumps(self.line(line) if isinstance(line, str) else line).encode()

    def write(self, *lines):
        self.input.write_bytes(b"".join(self.text_of(line) + b"\n" for line in lines))

    def arguments(self, flags):
        server = ["--url", self.url] if self.url else []
        return ["run-batch", "-i", str(self.input), "-o", str(self.output), *server, *map(str, flags)]

    def run(self, *flags, status=0):
        result = CliRunner().invoke(app, self.arguments(flags), catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        return result.stderr

    def start(self, *flags, **options):
        command = [sys.executable, "-m", "headway", *self.arguments(flags)]
        self.processes.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options))
        return self.processes[-1]

    def has_results(self, count):
        return self.output.exists() and self.output.read_bytes().count(b"\n") >= count

    @property
    def results(self):
        return [json.loads(line) for line in self.output.read_text().splitlines()]

    @property
    def outcomes(self):
        """Each result's name, with the code of its error or else the echoed text."""
        return [
            (result["custom_id"], result["error"]["code"] if result["error"] else result["response"]["body"]["text"])
            for result in self.results
        ]


@pytest.fixture
def batch(tmp_path, scripted, monkeypatch):
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)  # its handler would outlive the runner's stderr
    monkeypatch.setattr(remote, "PROBE_PERIOD_S", 0.02)
    monkeypatch.delenv("HEADWAY_API_KEY", raising=False)
    batch = AttentionMetadata(tmp_path, scripted.url)
    yield batch
    for process in batch.processes:
        with process:
            process.kill()
