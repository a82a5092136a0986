import pytest
from checkpoints import REAL_MODEL
from serving import serve


@pytest.fixture(scope="session")
def server():
    with serve(REAL_MODEL, "--max-num-seqs", "2", "--max-model-len", "2048") as running:
        yield running
        assert "Traceback" not in running.log
