import contextlib
from functools import partial

import pytest
from batch_jobs import BatchServer
from checkpoints import TEMPLATE, save_tiny_model
from in_process import SteppedEngine

from headway import AsyncLLMEngine, EngineConfig
from headway.api.http.keys import Keys
from headway.batch.worker import worker

KEY_FILE = """
keys.ann = {key = "ann", weight = 3}
keys.bob = {key = "bob", best_priority = 5, max_queue_ms = 0.001}
keys.ops = {key = "ops", admin = true}
keys.capped = {key = "capped", tokens_per_minute = 30}
keys.demoted = {key = "demoted", tokens_per_minute = 30, over_quota_priority = 20}
"""


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=8192)


@pytest.fixture
def keys(tmp_path):
    (path := tmp_path / "keys.toml").write_text(KEY_FILE)
    return Keys([], path)


@pytest.fixture
async def start_server(long_model, keys, monkeypatch):
    """Starts an engine of four slots and its app, but no worker."""
    monkeypatch.setattr(worker, "ROUND_S", 0.03)
    monkeypatch.setattr(worker, "HEARTBEAT_S", 0.1)
    monkeypatch.setattr(worker, "RETRY_S", 0.05)
    async with contextlib.AsyncExitStack() as stack:

        async def start(store, model=long_model, **settings):
            settings = {"max_num_seqs": 4, "chat_template": TEMPLATE, "served_model_name": "tiny"} | settings
            config = EngineConfig(model, num_threads=1, **settings)
            engine = await stack.enter_async_context(AsyncLLMEngine.on_replicas(config, [partial(SteppedEngine, None)]))
            return BatchServer(engine, store, keys)

        yield start


@pytest.fixture
async def server(start_server, sqlite):
    return await start_server(sqlite)


@pytest.fixture
async def ann(server):
    async with server.working("ann") as client:
        yield client
