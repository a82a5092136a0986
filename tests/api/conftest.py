import openai
import pytest
from checkpoints import REAL_MODEL
from serving import serve


@pytest.fixture(scope="session")
def server():
    with serve(REAL_MODEL, "--max-num-seqs", "2", "--max-model-len", "2048") as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client
