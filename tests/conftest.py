import pytest

pytest.register_assert_rewrite("checkpoints", "serving", "simulation")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from checkpoints import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny"))
