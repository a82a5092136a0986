"""The page, in headless Chromium, and its data. The server has a tiny model, two slots and API keys."""

import contextlib
import http.client
import json
import re
import shutil
import signal

import pytest
from checkpoints import save_tiny_model
from fastapi.testclient import TestClient
from serving import serve, wait_until

from headway import AsyncLLMEngine, EngineConfig
from headway.api.app import create_app
from headway.api.keys import Keys

MARKUP = "<img src=x onerror=alert(1)><b>é</b>"
KEYS = f"""
[keys.ops]
key = "sk-ops"
admin = true

[keys."{MARKUP}"]
key = "sk-web"
"""
TIMELINE = "/scheduler/timeline"
ENDLESS = {"prompt": "Hi", "max_tokens": 60_000, "ignore_eos": True}
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("live_view")
    model = save_tiny_model(folder / "model", max_position_embeddings=65_536)
    (folder / "keys.toml").write_text(KEYS, encoding="utf-8")
    flags = ["--max-num-seqs", "2", "--num-threads", "1", "--served-model-name", MARKUP]
    with serve(model, *flags, "--api-keys-file", folder / "keys.toml") as it:
        it.http.headers.update(sent_by("ops"))
        yield it
        assert "Traceback" not in it.log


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

        wait_until(lambda: all(track["outcome"] for track in tracks(server).values()))
        yield start


@pytest.fixture(scope="module")
def playwright():
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    return pytest.importorskip("playwright.sync_api")


@pytest.fixture(scope="module")
def expect(playwright):
    playwright.expect.set_options(timeout=30_000)
    return playwright.expect


@pytest.fixture(scope="module")
def browser(playwright):
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser, server):
    """Whatever a test does on it must break no rule of the page's policy, and call only the server."""
    page, urls, faults = browser.new_page(), [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Failed to load resource" in message.text or faults.append(message.text))
    yield page
    page.close()
    assert not faults
    assert urls
    assert [url for url in urls if not url.startswith(f"{server.url}/") or "sk-" in url] == []


def sent_by(name, label=None):
    return {"Authorization": f"Bearer sk-{name}"} | ({"X-Request-Id": label.encode()} if label else {})


def timeline(server, key="ops"):
    return server.http.get(TIMELINE, headers=sent_by(key)).json()


def tracks(server, key="ops"):
    return {track["request_id"]: track for track in timeline(server, key)["requests"]}


def states(server, label):
    return [phase["state"] for phase in tracks(server)[label]["phases"]]


def sign_in(page, server, key="ops", path="/ui"):
    page.goto(server.url + path)
    page.get_by_label("API key").fill(f"sk-{key}")
    page.keyboard.press("Enter")


def drawn(page, label):
    return page.get_by_role("img", name=f"{label} (")


def send(page, max_tokens=4):
    page.get_by_label("Max tokens").fill(str(max_tokens))
    page.get_by_role("button", name="Send").click()


def test_the_page_needs_no_key_and_may_load_nothing(server):
    reply = server.http.get("/ui", headers={"Authorization": ""})
    policy = dict(rule.split(" ", 1) for rule in reply.headers["Content-Security-Policy"].split("; "))
    assert (reply.status_code, policy["default-src"], policy["connect-src"]) == (200, "'none'", "'self'")
    assert all(re.fullmatch(r"'sha256-\S+'", policy[rule]) for rule in ("script-src", "style-src"))
    assert server.http.get(TIMELINE, headers={"Authorization": ""}).status_code == 401


def test_the_data_says_that_the_model_is_loading():
    reply = TestClient(create_app(AsyncLLMEngine(EngineConfig()), Keys([], None), 30)).get(TIMELINE)
    assert (reply.status_code, reply.json()["state"]) == (200, "loading")


def test_a_key_sees_only_its_own_requests(server, start):
    start("of ops", priority=7)
    start("of web", "web")
    assert {"of ops", "of web"} <= tracks(server).keys()
    seen = timeline(server, "web")
    assert {track["key"] for track in seen["requests"]} == {MARKUP}
    assert 7 not in [lane["priority"] for lane in seen["priorities"]]
    assert seen["left_out"] == 0


def test_tracks_follow_priorities_and_outcomes(server, start):
    start("holds both", n=2)
    start("promoted", priority=3)
    hung_up = start("hung up", priority=3)
    start("late", priority=3, scheduling_params={"max_queue_ms": 1})
    wait_until(lambda: states(server, "holds both") == ["waiting", "running"])
    server.http.patch("/scheduler/requests?request_id=promoted", json={"priority": -3})
    wait_until(lambda: states(server, "holds both")[-1] == "partly_preempted")
    hung_up.close()
    server.http.delete("/scheduler/requests?request_id=promoted")
    wait_until(lambda: states(server, "holds both")[-1] == "running" and tracks(server)["hung up"]["outcome"])
    endings = {label: (track["priority"], track["outcome"]) for label, track in tracks(server).items()}
    assert (
        endings.items() >= {"promoted": (-3, "cancelled"), "hung up": (3, "abandoned"), "late": (3, "refused")}.items()
    )


def test_tokens_are_counted_as_the_metrics_count_them(server, start):
    before = timeline(server)["tokens_generated"]
    server.complete(sent_by("ops", "x" * 5000), n=3, max_tokens=5, ignore_eos=True)
    assert tracks(server)["x" * 100]["completion_tokens"] == 15
    assert timeline(server)["tokens_generated"] == before + 15 == server.metric("generation_tokens_total")
    start("unfinished")
    wait_until(lambda: timeline(server)["tokens_generated"] > before + 15)


def test_polling_logs_nothing(server, start):
    server.complete(sent_by("ops", "the last line"))
    wait_until(lambda: "the last line" in server.log)
    log = server.log
    assert server.http.get("/ui").is_success
    assert timeline(server)["state"] == "ready"
    assert server.log == log


def test_a_preemption_is_drawn(server, start, page, expect):
    sign_in(page, server)
    start("older", priority=1)
    start("victim", priority=1)
    wait_until(lambda: tracks(server)["victim"]["completion_tokens"])
    start("urgent", priority=-1)
    stripes = drawn(page, "victim").locator(".preempted")
    expect(stripes).to_be_visible()
    expect(stripes).to_have_css("background-image", re.compile("repeating-linear-gradient"))
    expect(page.locator(".lane", has=drawn(page, "urgent")).get_by_role("heading")).to_have_text(re.compile(" .1$"))
    expect(page.locator("#handovers path")).not_to_have_count(0)
    expect(drawn(page, "older").locator(".preempted")).to_have_count(0)
    page.get_by_role("button", name="Freeze").click()
    assert stripes.bounding_box()["x"] == pytest.approx(
        drawn(page, "urgent").locator(".running").bounding_box()["x"], abs=1
    )
    drawn(page, "older").focus()
    page.keyboard.press("ArrowDown")
    expect(page.locator("#details")).to_have_text(re.compile(r"^victim .* preempted \d"))
    page.set_viewport_size({"width": 320, "height": 600})
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_the_prompt_preempts_the_pages_bulk_jobs(server, start, page, expect):
    def make_endless(route):
        route.continue_(post_data=route.request.post_data_json | {"max_tokens": ENDLESS["max_tokens"]})

    page.route("**/v1/completions", make_endless)  # the tiny model is too quick
    sign_in(page, server)
    page.get_by_role("button", name="Start bulk jobs").click()
    expect(page.locator("#slots p")).to_have_text("2 of 2")
    send(page)
    expect(page.locator("#summary")).to_have_text(re.compile(r"First token in .*s, 0 preemptions, priority -1"))
    expect(page.get_by_role("img", name="bulk job").locator(".preempted")).to_be_visible()
    page.get_by_role("button", name="Stop bulk jobs").click()
    expect(page.get_by_role("img", name="bulk job").locator(".abandoned")).to_have_count(2)


def test_markup_stays_text(server, start, page, expect):
    changes = {"structured_outputs": {"choice": [MARKUP]}}
    page.route(
        "**/v1/chat/completions", lambda route: route.continue_(post_data=route.request.post_data_json | changes)
    )
    start(MARKUP, "web")
    sign_in(page, server, "web")
    drawn(page, MARKUP).focus()
    send(page, max_tokens=100)
    for place in ("#model", "#scope", "#lanes", "#details", "#answer"):
        expect(page.locator(place)).to_contain_text(MARKUP)
    assert page.locator("img, b").count() == 0
    changes["model"] = "<b>other</b>"
    send(page)
    expect(page.locator("#prompt-error")).to_contain_text("404: The model '<b>other</b>' does not exist")
    assert page.locator("img, b").count() == 0


def test_it_asks_for_a_key_and_shows_what_that_key_may_see(server, start, page, expect):
    start("for admins")
    sign_in(page, server, "wrong")
    expect(page.locator("#key-error")).to_have_text("The server doesn't know that key.")
    page.get_by_label("API key").fill("sk-ops")
    page.get_by_role("button", name="Connect").click()
    expect(drawn(page, "for admins")).to_be_visible()
    page.get_by_role("button", name="Change key").click()
    expect(drawn(page, "for admins")).to_have_count(0)
    page.keyboard.type("sk-web\n")
    expect(page.locator("#scope")).to_contain_text("its own requests")
    expect(drawn(page, "for admins")).to_have_count(0)
    assert page.evaluate("localStorage.length + sessionStorage.length + document.cookie.length") == 0


def test_it_works_behind_a_prefix_and_without_a_chat_template(server, page, expect):
    paths = set()

    def proxy(route):
        paths.add(route.request.url.removeprefix(server.url).partition("?")[0])
        reply = route.fetch(url=route.request.url.replace("/llm/", "/"))
        route.fulfill(response=reply, body=reply.body().replace(b'"chat":true', b'"chat":false'))

    page.route("**/*", proxy)
    sign_in(page, server, path="/llm/ui")
    send(page)
    expect(page.locator("#summary")).to_contain_text("First token")
    page.unroute_all(behavior="ignoreErrors")
    assert paths == {"/llm/ui", "/llm/scheduler/timeline", "/llm/v1/completions"}


def test_a_hidden_tab_does_not_poll(server, page, expect):
    def set_hidden(hidden):
        page.evaluate(
            f"hidden = {json.dumps(hidden)}; polls = 0; document.dispatchEvent(new Event('visibilitychange'))"
        )

    page.clock.install()
    page.add_init_script("""
        Object.assign(window, { hidden: false, polls: 0 });
        Object.defineProperty(document, "hidden", { get: () => hidden });
        fetch = new Proxy(fetch, { apply: (real, _, given) => (polls++, real(...given)) });
    """)
    sign_in(page, server)
    expect(page.locator("#state")).to_have_text("Ready")
    set_hidden(True)
    page.clock.run_for(60_000)
    assert page.evaluate("polls") == 0
    set_hidden(False)
    assert page.evaluate("polls") > 0


def test_it_follows_the_server_to_its_end(server, start, page, expect):
    """This one comes last, since it stops the server."""
    start("outlasts the drain")
    sign_in(page, server)
    state = page.locator("#state")
    expect(state).to_have_text("Ready")
    page.context.set_offline(True)
    expect(state).to_have_text("Unreachable")
    page.context.set_offline(False)
    expect(state).to_have_text("Ready")
    server.engine_process.kill()
    expect(state).to_have_text("Restarting")
    server.process.send_signal(signal.SIGTERM)
    expect(state).to_have_text("Draining")
    expect(page.get_by_role("button", name="Send")).to_be_disabled()
