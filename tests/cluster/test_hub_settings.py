import os

from headway.cluster.hub_settings import HubSettings


def on_a_node(monkeypatch, *, server, node):
    """The node's variables, once it has those of the server."""
    monkeypatch.setattr(os, "environ", dict(server))
    settings = HubSettings.of_this_process()
    assert "hf_made_up" not in repr(settings)
    monkeypatch.setattr(os, "environ", dict(node))
    settings.apply()
    return os.environ


def test_replica_gets_the_hubs_variables_and_no_others(monkeypatch):
    hub = {"HF_TOKEN": "hf_made_up", "HF_ENDPOINT": "http://127.0.0.1:1", "HF_HUB_OFFLINE": "1"}
    assert on_a_node(monkeypatch, server=hub | {"HEADWAY_API_KEY": "secret"}, node={"HF_TOKEN": ""}) == hub
    assert on_a_node(monkeypatch, server=hub, node={"HF_HUB_OFFLINE": "0"}) == hub | {"HF_HUB_OFFLINE": "0"}


def test_path_applies_only_on_a_node_that_has_it_and_names_no_other(monkeypatch, tmp_path):
    shared = {"HF_TOKEN": "hf_made_up", "HF_HOME": str(tmp_path)}
    server = shared | {"HF_HUB_CACHE": str(tmp_path / "only on the server"), "HF_XET_CACHE": "./nowhere"}
    assert on_a_node(monkeypatch, server=server, node={}) == shared
    assert on_a_node(monkeypatch, server=server, node={"HF_HOME": "/own"}) == shared | {"HF_HOME": "/own"}
