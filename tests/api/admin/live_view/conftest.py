"""The live view's server, which has a tiny model, two slots and API keys, and a headless Chromium."""

import contextlib
import http.client
import json
import os
import shutil

import pytest
from checkpoints import save_tiny_model
from faults import path_with_faults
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
# For sitecustomize.py. A held engine's input ends with the server.
HOLD_AND_PACE_ENGINES = """
import os, sys
if os.path.exists(os.path.join(os.path.dirname(__file__), "hold")):
    sys.stdin.buffer.read()
    os._exit(1)
import faults
faults.CRAWL_S = 0.02
"""
PATIENCE_MS = 120_000  # only a test that fails waits so long
# The page polls often, and its timers of more than `quickMs` run out only when a test calls `passTime`.
FAKE_TIMERS = """{
    const realTimeout = setTimeout, pending = new Map();
    window.quickMs = 2000;
    setTimeout = (run, ms) => {
        const fire = () => pending.delete(id) && run(), id = realTimeout(() => ms <= quickMs && fire(), 100);
        pending.set(id, { ms, fire });
        return id;
    };
    clearTimeout = (id) => pending.delete(id);
    AbortSignal.timeout = (ms) => {
        const controller = new AbortController();
        setTimeout(() => controller.abort(), ms);
        return controller.signal;
    };
    window.passTime = (ms) => [...pending.values()].forEach((timer) => timer.ms <= ms && timer.fire());
}"""
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def live_server(folder):
    model = save_tiny_model(folder / "model", max_position_embeddings=2**18)
    env = os.environ | {"PYTHONPATH": path_with_faults(folder), "HEADWAY_DATA_DIR": str(folder / "store")}
    startup = folder / "sitecustomize.py"
    startup.write_text(HOLD_AND_PACE_ENGINES + startup.read_text())
    (folder / "keys.toml").write_text(KEYS, encoding="utf-8")
    flags = ["--max-num-seqs", "2", "--num-threads", "1", "--served-model-name", MARKUP]
    for timer in ("--max-starvation-s", "--engine-timeout-s", "--shutdown-timeout"):
        flags += [timer, "3600"]
    with serve(model, *flags, "--api-keys-file", folder / "keys.toml", env=env) as server:
        (folder / "crawl").touch()  # at full speed, an endless request would take a core from the browser
        server.folder = folder
        server.http.headers.update(sent_by("ops"))
        yield server


@pytest.fixture(scope="session")
def servers():
    """Those that have been started, and what stops them. They are shared by this folder's modules."""
    with contextlib.ExitStack() as stack:
        yield [], stack


@pytest.fixture
def server(servers, tmp_path_factory):
    """The previous test's server, unless that test held its engine."""
    started, stack = servers
    if not started or (started[-1].folder / "hold").exists():
        stack.close()
        started.append(stack.enter_context(live_server(tmp_path_factory.mktemp("live_view"))))
    yield started[-1]
    assert "Traceback" not in started[-1].log, started[-1].log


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


@pytest.fixture(scope="module")
def playwright():
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    return pytest.importorskip("playwright.sync_api")


@pytest.fixture(scope="module")
def expect(playwright):
    playwright.expect.set_options(timeout=PATIENCE_MS)
    return playwright.expect


@pytest.fixture(scope="module")
def browser(playwright):
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS)


@pytest.fixture(scope="module")
def tab(browser):
    """One for all of a module's tests, since each new tab starts a process."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    context.set_default_timeout(PATIENCE_MS)
    context.add_init_script(FAKE_TIMERS)
    return context.new_page()


@pytest.fixture
def page(tab, server):
    """Whatever a test does on it must break no rule of the page's policy, and call only the server."""
    urls, faults = [], []
    listeners = {
        "request": lambda request: urls.append(request.url),
        "pageerror": lambda error: faults.append(error),
        "console": lambda message: "Failed to load resource" in message.text or faults.append(message.text),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size({"width": 1280, "height": 720})
    yield tab
    for other in tab.context.pages[1:]:
        other.close()
    tab.goto("about:blank")
    tab.unroute_all(behavior="ignoreErrors")
    tab.context.set_offline(False)
    tab.mouse.move(0, 0)
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not faults
    assert urls
    assert [url for url in urls if not url.startswith(f"{server.url}/") or "sk-" in url] == []
