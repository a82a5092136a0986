import contextlib
from functools import partial

import pytest
import pytest_asyncio
from batch_jobs import BatchServer
from databases import open_store
from in_process import SteppedEngine
from pooling_checkpoints import save_bert_cross_encoder, save_bert_embedder

from headway import AsyncLLMEngine, EngineConfig
from headway.api.http.keys import Keys
from headway.batch.worker import worker

KEY_FILE = """
keys.ann = {key = "ann", admin = true}
keys.bulk = {key = "bulk", best_priority = 5}
keys.capped = {key = "capped", tokens_per_minute = 3}
"""


@pytest.fixture(scope="session")
def embedder_folder(tmp_path_factory):
    return save_bert_embedder(tmp_path_factory.mktemp("embedder"), max_seq_length=32)


@pytest.fixture(scope="session")
def reranker_folder(tmp_path_factory):
    return save_bert_cross_encoder(tmp_path_factory.mktemp("reranker"), max_position_embeddings=32)


@contextlib.asynccontextmanager
async def client_of(folder, scratch):
    """A server on this event loop, with a store and a batch worker. Its `server` gives clients for other keys."""
    (scratch / "keys.toml").write_text(KEY_FILE)
    config = EngineConfig(folder, num_threads=1, served_model_name="tiny")
    with open_store(f"sqlite:///{scratch}/headway.db") as store, pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker, "ROUND_S", 0.03)
        async with AsyncLLMEngine.on_replicas(config, [partial(SteppedEngine, None)]) as engine:
            server = BatchServer(engine, store, Keys([], scratch / "keys.toml"))
            async with server.working("ann") as client:
                client.server, client.engine = server, engine
                yield client


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def embedder(embedder_folder, tmp_path_factory):
    async with client_of(embedder_folder, tmp_path_factory.mktemp("store")) as client:
        yield client


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def reranker(reranker_folder, tmp_path_factory):
    async with client_of(reranker_folder, tmp_path_factory.mktemp("store")) as client:
        yield client


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def generator(tiny_model, tmp_path_factory):
    async with client_of(tiny_model, tmp_path_factory.mktemp("store")) as client:
        yield client
