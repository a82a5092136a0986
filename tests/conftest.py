import gc
import os
from unittest.mock import patch

import pytest

pytest.register_assert_rewrite("checkpoints", "serving", "simulation", "traffic")

# Each has few tests and takes long. Started last, it would keep one worker busy after the others have finished.
LONG_FILES = [
    "tests/kernels/test_cuda_compiles.py",
    "tests/test_gpu_benchmarks.py",
    "tests/cluster/test_ray.py",
    "tests/cli/test_serve.py",
]


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the CUDA tests on a GPU, not under Triton's interpreter")
    parser.addoption("--soak-requests", type=int, default=20_000, help="how many requests the long simulation has")
    parser.addoption("--pin-release", metavar="NAME", help="write today's interface to tests/released/NAME")


def pytest_configure(config):
    # Set before torch and Triton are imported, and inherited by the servers that tests start.
    os.environ["TRITON_INTERPRET"] = "0" if config.getoption("--gpu") else "1"
    if not config.getoption("--gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Tiny tensors gain nothing from threads, which would spin on the core that another worker needs.
    os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="passive")
    gc.set_threshold(10_000)  # imports and simulations make millions of objects, and few cycles


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        items.sort(key=lambda item: item.nodeid.partition("::")[0] not in LONG_FILES)


def pytest_collection_finish():
    gc.freeze()  # else every full collection walks all of torch and transformers


@pytest.fixture(scope="session", autouse=True)
def _scratch_data_dir(tmp_path_factory):
    """Servers that tests start must not open the developer's own store."""
    os.environ["HEADWAY_DATA_DIR"] = str(tmp_path_factory.mktemp("data"))
    os.environ.pop("HEADWAY_DATABASE_URL", None)


@pytest.fixture(scope="session")
def postgres():
    from databases import running_postgres

    with running_postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    """An empty database of each kind."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/data/headway.db"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def store(database_url):
    from databases import open_store

    with open_store(database_url) as opened:
        yield opened


@pytest.fixture
def sqlite(tmp_path):
    """For what doesn't depend on the kind of database. `store` is each kind in turn."""
    from databases import open_store

    with open_store(f"sqlite:///{tmp_path}/headway.db") as opened:
        yield opened


def pytest_generate_tests(metafunc):
    if "gpu_dtype" in metafunc.fixturenames:
        metafunc.parametrize(
            "gpu_dtype", ["float16", "bfloat16"] if metafunc.config.getoption("--gpu") else ["float16"]
        )


@pytest.fixture(scope="session", autouse=True)
def one_thread_by_default():
    """For engines in this process. A test that is about threads sets `num_threads`."""
    with patch("headway.host.usable_cores", return_value=1):
        yield


@pytest.fixture(scope="session")
def gpu():
    pytest.importorskip("triton", reason="Triton is not built for this platform")
    from headway import EngineConfig
    from headway.engine.core.startup.devices import find_gpu

    if os.environ["TRITON_INTERPRET"] == "1":
        from interpreter import speed_up_interpreter

        speed_up_interpreter()
    return find_gpu(EngineConfig(device="cuda"), log=[])


@pytest.fixture
def invariant_dot(gpu, monkeypatch):
    """Makes the interpreter compute every output of a tile in the same way, as a GPU's matrix units do.

    NumPy's float32 product orders a sum by the tile's shape. In float64, the order doesn't show in a float32 result.
    """
    import numpy as np
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def create_dot(_, left, right, sums, *_precision):
        exact = np.matmul(left.data, right.data, dtype=np.float64) + sums.data
        return TensorHandle(exact.astype(sums.data.dtype), sums.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", create_dot)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from checkpoints import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny"))
