"""Batch files, and servers with a store and a worker on the test's own event loop."""

import asyncio
import contextlib
import json

import httpx
import openai

from headway.api.app import create_app
from headway.api.http.keys import Keys
from headway.api.settings import ApiSettings
from headway.batch.worker.worker import working_on_batches

ENDED = ("completed", "failed", "expired", "cancelled")


def line(name, url="/v1/completions", **body):
    defaults = {"prompt": f"Line {name}", "max_tokens": 4, "temperature": 0} if url == "/v1/completions" else {}
    return {"custom_id": str(name), "method": "POST", "url": url, "body": defaults | body}


def endless(name, **body):
    return line(name, max_tokens=8000, ignore_eos=True, **body)


def jsonl(lines):
    return "".join(json.dumps(each) + "\n" for each in lines).encode()


async def until(condition):
    """Returns the awaited condition's first true value."""
    async with asyncio.timeout(60):
        while not (found := await condition()):  # noqa: ASYNC110 (the state is behind HTTP)
            await asyncio.sleep(0.01)
    return found


class BatchClient:
    """OpenAI's client for one key, with shortcuts."""

    def __init__(self, app, secret):
        transport, headers = httpx.ASGITransport(app), {"Authorization": f"Bearer {secret}"}
        self.http = httpx.AsyncClient(transport=transport, base_url="http://localhost", headers=headers)
        client = openai.AsyncOpenAI(
            base_url="http://localhost/v1", api_key=secret, http_client=self.http, max_retries=0
        )
        self.files, self.batches, self.openai = client.files, client.batches, client

    async def upload(self, content, name="in.jsonl", **options):
        content = content if isinstance(content, bytes) else jsonl(content)
        return await self.files.create(file=(name, content), purpose="batch", **options)

    async def submit(self, content, endpoint="/v1/completions", window="24h", **extra_body):
        file = await self.upload(content)
        return await self.batches.create(
            input_file_id=file.id, endpoint=endpoint, completion_window=window, extra_body=extra_body
        )

    async def wait(self, batch, condition=lambda batch: batch.status in ENDED):
        async def current():
            return (found := await self.batches.retrieve(batch.id)) and condition(found) and found

        return await until(current)

    async def run(self, content, **options):
        return await self.wait(await self.submit(content, **options))

    async def read(self, file_id):
        return [json.loads(text) for text in (await self.files.content(file_id)).text.splitlines()] if file_id else []

    async def in_engine(self, batch):
        return (await self.http.get("/scheduler/requests", params={"request_id": batch.id})).json()["data"]

    async def until_in_engine(self, batch, condition=bool):
        async def entries():
            return condition(found := await self.in_engine(batch)) and [found]

        return (await until(entries))[0]


class BatchServer:
    def __init__(self, engine, store, keys=None, **settings):
        self.keys = keys or Keys([], None)
        self.app = create_app(engine, self.keys, 30, ApiSettings(**settings), store)
        self.model = self.app.state.model

    def client(self, secret="unused"):
        return BatchClient(self.app, secret)

    @contextlib.asynccontextmanager
    async def working(self, secret="unused"):
        async with working_on_batches(self.model, self.keys):
            yield self.client(secret)
