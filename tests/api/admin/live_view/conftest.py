"""The live view's server, which has a tiny model, two slots and API keys."""

import contextlib
import http.client
import json
import os

import pytest
from checkpoints import save_tiny_model
from serving import serve, wait_until
from timelines import ENDLESS, MARKUP, open_labels, sent_by, tracks

KEYS = f"""
[keys.ops]
key = "sk-ops"
admin = true

[keys."{MARKUP}"]
key = "sk-web"

[keys.batch]
key = "sk-batch"
priority = 20
best_priority = 20
"""
# As sitecustomize.py. An engine's input ends with the server.
HOLD_NEW_ENGINES = """
import os, sys
if os.path.exists(os.path.join(os.path.dirname(__file__), "hold")):
    sys.stdin.buffer.read()
    os._exit(1)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("live_view")


@pytest.fixture(scope="module")
def server(folder):
    model = save_tiny_model(folder / "model", max_position_embeddings=2**18)
    (folder / "sitecustomize.py").write_text(HOLD_NEW_ENGINES)
    (folder / "keys.toml").write_text(KEYS, encoding="utf-8")
    flags = ["--max-num-seqs", "2", "--num-threads", "1", "--served-model-name", MARKUP]
    for timer in ("--max-starvation-s", "--engine-timeout-s", "--shutdown-timeout"):
        flags += [timer, "3600"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}
    with serve(model, *flags, "--api-keys-file", folder / "keys.toml", env=env) as it:
        it.http.headers.update(sent_by("ops"))
        yield it
        assert "Traceback" not in it.log, it.log


@pytest.fixture
def start(server):
    """Gives a function that opens an endless request, and returns its connection."""
    with contextlib.ExitStack() as connections:

        def start(label, key="ops", **body):
            connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
            connections.callback(connection.close)
            headers = sent_by(key, label) | {"Content-Type": "application/json"}
            connection.request("POST", "/v1/completions", json.dumps(ENDLESS | body), headers)
            wait_until(lambda: label in tracks(server))
            return connection

        wait_until(lambda: not open_labels(server))
        yield start
