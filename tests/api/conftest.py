import contextlib

import httpx
import openai
import pytest
from checkpoints import REAL_MODEL
from serving import serve

from headway import AsyncLLMEngine, EngineConfig
from headway.api.app import create_app
from headway.api.http.keys import Keys


@pytest.fixture(scope="session")
def server():
    with serve(REAL_MODEL, "--max-num-seqs", "2", "--max-model-len", "2048") as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
def app_client(tiny_model):
    """Opens a client of an app that runs in the test's own event loop."""

    @contextlib.asynccontextmanager
    async def opened(keys=None):
        async with AsyncLLMEngine(EngineConfig(tiny_model)) as engine:
            transport = httpx.ASGITransport(create_app(engine, keys or Keys([], None), stream_hold_s=30))
            async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
                yield http

    return opened
