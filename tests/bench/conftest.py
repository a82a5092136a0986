import asyncio
import json
import threading
from types import SimpleNamespace

import pytest
import typer
from aiohttp import web
from typer.testing import CliRunner

from headway.bench.command import bench


class MockServer:
    """An OpenAI-compatible server on loopback. A test replaces `answer` to make it misbehave."""

    def __init__(self):
        self.requests = []
        self.models = {"data": [{"id": "first"}, {"id": "second"}]}
        self.answer = self.whole_reply

    @property
    def bodies(self):
        return [seen.body for seen in self.requests]

    async def whole_reply(self, request, body):
        token = {"delta": {"content": "a"}} if "messages" in body else {"text": "a"}
        count = body["max_tokens"]
        usage = {"choices": [], "usage": {"completion_tokens": count}}
        return await self.stream(request, [*[{"choices": [token]}] * count, usage, "[DONE]"])

    async def stream(self, request, events):
        reply = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await reply.prepare(request)
        for event in events:
            await reply.write(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode())
        return reply

    def error(self, status, message):
        return web.json_response({"error": {"message": message}}, status=status)

    async def start(self):
        app = web.Application()
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_post("/v1/completions", self._generate)
        app.router.add_post("/v1/chat/completions", self._generate)
        self.runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await self.runner.setup()
        self.site = web.TCPSite(self.runner, "127.0.0.1", 0, backlog=512)
        await self.site.start()
        self.url = f"http://127.0.0.1:{self.runner.addresses[0][1]}"

    async def _list_models(self, request):
        return web.json_response(self.models)

    async def _generate(self, request):
        body = await request.json()
        self.requests.append(SimpleNamespace(path=request.path, headers=request.headers, body=body))
        return await self.answer(request, body)


@pytest.fixture
def mock():
    """Runs in a thread, because the command has an event loop of its own."""
    server, loop = MockServer(), asyncio.new_event_loop()
    loop.run_until_complete(server.start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield server
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.run_until_complete(server.runner.cleanup())
    loop.close()


@pytest.fixture
def run_bench(mock, tmp_path, monkeypatch):
    """Runs the command against the mock, with 10 requests unless told otherwise. Adds the saved JSON as `saved`."""
    monkeypatch.delenv("HEADWAY_API_KEY", raising=False)
    app = typer.Typer()
    app.command()(bench)

    def run(*options, url=None):
        path = tmp_path / "results.json"
        defaults = ["--rate", "200", "--duration-s", "0.05", "--settle-s", "0", "--json", path]
        result = CliRunner().invoke(app, [url or mock.url, *map(str, [*defaults, *options])], catch_exceptions=False)
        result.saved = json.loads(path.read_text()) if path.exists() else None
        return result

    return run
