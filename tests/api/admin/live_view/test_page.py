"""The live view's page, in headless Chromium."""

import itertools
import json
import re
import signal

import pytest
from fastapi.testclient import TestClient
from live_page import DESKTOP, PHONE, POLL_NOW, button, hold, open_with, show_instead, sign_in
from serving import wait_until
from timelines import ENDLESS, MARKUP, TIMELINE, open_labels, tracks

from headway import AsyncLLMEngine, EngineConfig
from headway.api.app import create_app
from headway.api.http.keys import Keys
from headway.api.settings import ApiSettings

NAME_POSITION = """(track) => {
    track.scrollIntoView({ block: "center" });
    const { x, y, width, height } = track.querySelector(".name").getBoundingClientRect();
    return [x + width / 2, y + height / 2];
}"""
NAME_BOXES = """[...document.querySelectorAll(".name")].map(
    (name) => ({ ...name.getBoundingClientRect().toJSON(), needs: name.scrollWidth })
)"""
DETAILS_AND_SELECTED = """[
    document.getElementById("details-name").textContent,
    ...["#details-bar", ".selected"].map((each) => document.querySelector(each).getBoundingClientRect().toJSON()),
]"""


def drawn(page, label):
    return page.get_by_role("img", name=f"{label} (")


def send(page, max_tokens=4):
    page.get_by_label("Max tokens").fill(str(max_tokens))
    button(page, "Send").click()


def point_at(page, label):
    """Moves the mouse there, without Playwright's wait for a bar that stands still."""
    drawn(page, label).wait_for()
    page.mouse.move(*drawn(page, label).evaluate(NAME_POSITION))


def change_bodies(page, path, **changes):
    page.route(f"**{path}", lambda route: route.continue_(post_data=route.request.post_data_json | changes))


def make_bulk_jobs_endless(page):
    """The tiny model is too quick to be watched."""
    change_bodies(page, "/v1/completions", max_tokens=ENDLESS["max_tokens"])


def ended_request(number, label, began_ms_ago, ended_ms_ago, state="running", priority=0):
    return {
        "id": f"cmpl-{number:04}{'f' * 28}",
        "request_id": label,
        "priority": priority,
        "completion_tokens": 1,
        "phases": [{"state": state, "began_ms_ago": began_ms_ago}],
        "total_ms": began_ms_ago - ended_ms_ago,
        "phases_ms": {"generating": began_ms_ago - ended_ms_ago},
        "ended_ms_ago": ended_ms_ago,
        "outcome": "finished",
    }


def open_tab_from(page):
    """It shares the page's process, and so opens much sooner than one of its own."""
    with page.expect_popup() as opened:
        page.evaluate("void open()")
    return opened.value


def overlap(one, other):
    sides = ("x", "width"), ("y", "height")
    return all(one[at] < other[at] + other[size] and other[at] < one[at] + one[size] for at, size in sides)


def test_the_page_needs_no_key_and_may_load_nothing(server):
    reply = server.http.get("/ui", headers={"Authorization": ""})
    policy = dict(rule.split(" ", 1) for rule in reply.headers["Content-Security-Policy"].split("; "))
    assert (reply.status_code, policy["default-src"], policy["connect-src"]) == (200, "'none'", "'self'")
    assert all(re.fullmatch(r"'sha256-\S+'", policy[rule]) for rule in ("script-src", "style-src"))
    assert server.http.get(TIMELINE, headers={"Authorization": ""}).status_code == 401


def test_the_root_leads_to_the_page_without_a_key(server):
    reply = server.http.get("/", headers={"Authorization": ""})
    assert (reply.status_code, reply.headers["Location"]) == (307, "./ui")  # relative, for a proxy's prefix


@pytest.mark.parametrize("path", ["/", "/llm", "/llm/"])
def test_the_root_leads_to_the_page_under_a_root_path(path):
    app = create_app(AsyncLLMEngine(EngineConfig()), Keys(["sk-any"], None), 30, ApiSettings(root_path="/llm"))
    reply = TestClient(app).get(path)
    assert (reply.status_code, reply.url.path) == (200, "/llm/ui")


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
    expect(drawn(page, "older").locator(".preempted")).to_have_count(0)
    page.get_by_label("Time shown").select_option(label="1 min")
    wait_until(lambda: (stripes.bounding_box() or {}).get("width", 0) > 8)  # a shorter bar is stretched to be seen
    page.get_by_role("button", name="Freeze").click()
    lost, won = stripes.bounding_box(), drawn(page, "urgent").locator(".running").bounding_box()
    assert lost["x"] == pytest.approx(won["x"], abs=1)
    arrows = [arrow.bounding_box() for arrow in page.locator("#handovers path").all()]
    assert any(overlap(arrow, lost) and abs(arrow["y"] - won["y"] - won["height"]) < 5 for arrow in arrows)
    drawn(page, "older").focus()
    page.keyboard.press("ArrowDown")
    expect(page.locator("#details")).to_have_text(re.compile(r"^victim .* preempted [1-9]"))
    page.set_viewport_size({"width": 320, "height": 600})
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_the_details_stay_with_the_arrow_keys_while_the_mouse_rests_on_another_request(server, start, page, expect):
    for label in ("pointed at", "below it", "last"):
        start(label, priority=2)
    sign_in(page, server)
    drawn(page, "last").wait_for()
    point_at(page, "pointed at")
    name = page.locator("#details-name")
    expect(name).to_have_text("pointed at")
    page.keyboard.press("ArrowDown")
    for _ in range(3):
        page.evaluate(POLL_NOW)
        assert name.text_content() == "below it"
    point_at(page, "last")
    expect(name).to_have_text("last")
    page.mouse.move(0, 0)
    expect(name).to_have_text("below it")


def test_the_details_and_the_focus_follow_a_request_to_another_lane_and_to_its_end(server, start, page, expect):
    start("fills the slots", n=2)
    start("moved", priority=4)
    sign_in(page, server)
    drawn(page, "moved").focus()
    details = page.locator("#details")
    expect(details).to_have_text(re.compile(r"^moved .* priority 4, .* now waiting queued [1-9]"))
    server.http.patch("/scheduler/requests?request_id=moved", json={"priority": -4})
    expect(details).to_have_text(re.compile(r"^moved .* priority -4, .* now running queued .* paced 0 ms"))
    expect(drawn(page, "moved")).to_be_focused()
    server.http.delete("/scheduler/requests?request_id=moved")
    expect(details).to_have_text(re.compile(r"^moved .* cancelled queued"))
    show_instead(page, server, [])  # as a new server would
    expect(details).to_contain_text(f"({tracks(server)['moved']['id']}): no longer in the timeline")


def test_an_outages_error_goes_when_the_server_is_back(server, page, expect):
    stopping = {"error": {"message": "The server is stopping.", "code": "engine_unavailable"}}
    outages = [
        (lambda route: route.abort(), "connection to the server was lost"),
        (lambda route: route.fulfill(status=502, body="<h1>From a proxy</h1>"), "502"),
        (lambda route: route.fulfill(status=503, json=stopping), "503: The server is stopping."),
        (lambda route: route.fulfill(body=f"data: {json.dumps(stopping)}\n\n"), "The server is stopping."),
        (lambda route: route.fulfill(body=""), "connection to the server was lost"),
    ]
    picture = open_with(page, server, [])
    for answer, error in outages:
        page.route("**/v1/chat/completions", answer)
        picture["state"] = "restarting"
        expect(page.locator("#state")).to_have_text("Restarting")
        button(page, "Send").click()
        expect(page.locator("#prompt-error")).to_contain_text(error)
        picture["state"] = "ready"
        page.evaluate(POLL_NOW)
        assert not page.locator("#prompt-error").is_visible()
        expect(page.locator("#summary")).to_contain_text("There is no answer: the server was away at")


def test_the_bulk_jobs_outage_goes_too_but_a_requests_own_error_stays(server, page, expect):
    held = hold(page, "/v1/completions")
    change_bodies(page, "/v1/chat/completions", model="other")
    sign_in(page, server)
    button(page, "Start bulk jobs").click()
    send(page)
    expect(page.locator("#prompt-error")).to_contain_text("404")
    page.context.set_offline(True)
    expect(page.locator("#state")).to_have_text("Unreachable")
    held[0].abort()
    expect(page.locator("#bulk-error")).to_have_text("The connection to the server was lost.")
    page.context.set_offline(False)
    page.evaluate(POLL_NOW)
    assert not page.locator("#bulk-error").is_visible()
    expect(page.locator("#bulk-note")).to_contain_text("The jobs ended: the server was away at")
    expect(page.locator("#prompt-error")).to_contain_text("404")


@pytest.mark.parametrize(("key", "priority"), [("ops", "1."), ("batch", "20, not")])
def test_the_prompt_preempts_the_pages_bulk_jobs_and_says_so(server, start, page, expect, key, priority):
    make_bulk_jobs_endless(page)
    sign_in(page, server, key)
    button(page, "Start bulk jobs").click()
    expect(page.locator("#slots p")).to_have_text("2 of 2")
    wait_until(lambda: tracks(server)["bulk jobs"]["completion_tokens"] > 9)
    jobs = page.get_by_role("img", name=tracks(server)["bulk jobs"]["id"])
    send(page)
    summary = page.locator("#summary")
    expect(summary).to_have_text(re.compile(rf"First token in .*s\. Priority .?{priority}.* It preempted bulk jobs\."))
    expect(summary).not_to_contain_text("0 preemptions")
    expect(jobs.locator(".partly_preempted")).to_be_visible()
    page.evaluate("passTime(60_000)")
    expect(jobs.locator(".abandoned")).to_have_count(1)


def test_bulk_jobs_take_one_connection_in_a_tab_and_three_in_a_browser(server, start, page, expect):
    page.goto(f"{server.url}/ui")
    tabs = [page, *(open_tab_from(page) for _ in range(3))]
    for number, tab in enumerate(tabs, start=1):
        make_bulk_jobs_endless(tab)
        sign_in(tab, server, "batch")
        button(tab, "Start bulk jobs").click()
        expect(tab.locator("#waiting p")).to_have_text(str(2 * min(number, 3) - 2))
        tab.evaluate("quickMs = 0")  # it polls only when asked from now on, since four busy tabs are slow
    expect(page.locator("#bulk-note")).to_contain_text("those of other tabs fill the slots")
    wait_until(lambda: page.evaluate(POLL_NOW) or open_labels(server) == ["bulk jobs"] * 3)
    assert tracks(server)["bulk jobs"]["choices"] == 2
    send(page)
    expect(page.locator("#summary")).to_contain_text("First token")
    for tab in tabs:
        tab.evaluate(POLL_NOW)  # which returns once it is ready, and so has found a connection


@pytest.mark.parametrize("screen", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_the_details_are_on_screen_and_cover_no_selected_request_with_seven_lanes(server, page, expect, screen):
    page.set_viewport_size(screen)
    open_with(page, server, [ended_request(each, f"lane {each}", 20_000, 0, priority=each) for each in range(7)])
    drawn(page, "lane 0").focus()
    for lane in range(7):
        name, bar, track = page.evaluate(DETAILS_AND_SELECTED)
        assert name == f"lane {lane}"
        assert 0 <= track["top"] < track["bottom"] <= bar["top"] < bar["bottom"] <= screen["height"] + 1
        page.keyboard.press("ArrowDown")
    assert page.evaluate("document.documentElement.scrollWidth") == screen["width"]
    button(page, "Close the details").click()
    expect(page.locator("#details")).to_be_hidden()


@pytest.mark.parametrize("has_clipboard_api", [True, False], ids=["localhost", "plain HTTP"])
def test_a_requests_id_can_be_copied(server, page, expect, has_clipboard_api):
    request = ended_request(int(has_clipboard_api), "copied", 20_000, 0)  # the clipboard outlasts a test
    open_with(page, server, [request])
    page.evaluate("window.clipboard = navigator.clipboard")
    if not has_clipboard_api:
        page.evaluate("delete Navigator.prototype.clipboard")
    point_at(page, "copied")
    button(page, "Copy id").click()
    expect(button(page, "Copied")).to_be_visible()
    assert page.evaluate("clipboard.readText()") == request["id"]
    page.evaluate("getSelection().removeAllRanges()")
    page.locator("#details-id").click()
    page.evaluate(POLL_NOW)
    assert page.evaluate("getSelection().toString()") == request["id"]


@pytest.mark.parametrize(
    ("screen", "crowd"), [(DESKTOP, 0), (PHONE, 0), (DESKTOP, 40)], ids=["desktop", "phone", "crowd"]
)
def test_every_request_has_a_name_that_nothing_covers(server, page, expect, screen, crowd):
    requests = [
        ended_request(0, "leaving", 31_000, 29_900),
        ended_request(1, "short", 15_000, 14_990),
        ended_request(2, "next to it", 14_000, 13_990),
        ended_request(3, None, 10, 0),
        ended_request(4, "long", 20_000, 0),
        ended_request(5, "always preempted", 40_000, 0, "preempted"),
        *(ended_request(6 + number, f"crowd {number}", 900, 890) for number in range(crowd)),
    ]
    page.set_viewport_size(screen)
    open_with(page, server, requests)
    expect(page.locator(".name")).to_have_text([each["request_id"] or "cmpl-0003" for each in requests])
    names, plot = page.evaluate(NAME_BOXES), page.locator(".plot").bounding_box()
    assert all(0 < name["needs"] <= name["width"] + 1 for name in names)
    assert all(plot["x"] - 1 <= name["left"] < name["right"] <= plot["x"] + plot["width"] for name in names)
    assert not any(itertools.starmap(overlap, itertools.combinations(names, 2)))


def test_a_clamped_priority_is_marked(server, start, page, expect):
    sign_in(page, server, "batch")
    send(page)
    expect(page.locator("#summary")).to_have_text(re.compile(r"Priority 20, not .1: this key may ask for no better"))
    page.get_by_role("spinbutton", name="Priority", exact=True).fill("21")
    send(page)
    expect(page.locator("#summary")).to_contain_text("Priority 21.")


@pytest.mark.parametrize(
    ("changes", "mark"),
    [
        ({"ignore_eos": True}, "Cut off by Max tokens, after 9 tokens."),
        ({"ignore_eos": True, "max_tokens": 2}, "Cut off by the server's limit, after 2 tokens."),
        ({"structured_outputs": {"choice": ["a"]}}, None),
    ],
    ids=["by Max tokens", "by the server", "whole"],
)
def test_only_a_cut_answer_is_marked(server, start, page, expect, changes, mark):
    change_bodies(page, "/v1/chat/completions", **changes)
    sign_in(page, server)
    send(page, max_tokens=9)
    expect(page.locator("#summary")).to_contain_text("First token")
    expect(button(page, "Send")).to_be_enabled()
    assert page.locator("#summary").text_content().endswith(mark or "1.")
    assert page.locator("#answer.cut").count() == bool(mark)


def test_a_long_answer_is_followed_to_its_end_and_measured_once_a_frame(server, page, expect):
    token = {"id": "chatcmpl-1", "choices": [{"delta": {"content": "word "}}]}
    body = f"data: {json.dumps(token)}\n\n" * 2000 + "data: [DONE]\n\n"
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=body))
    sign_in(page, server)
    answer = page.locator("#answer")
    answer.evaluate("""(box) => Object.defineProperty(box, "scrollHeight", {
        get: () => (box.dataset.measured += "|", Reflect.get(Element.prototype, "scrollHeight", box)),
    })""")
    send(page)
    expect(answer).to_have_text("word " * 2000)
    assert answer.get_attribute("data-measured").count("|") < 100
    wait_until(lambda: answer.evaluate("(box) => 0 < box.scrollTop && box.scrollHeight - box.scrollTop < 400"))


def test_a_frozen_page_is_marked_wherever_it_is_scrolled_to(server, start, page, expect):
    start("held still")
    page.set_viewport_size(PHONE)
    sign_in(page, server)
    drawn(page, "held still").wait_for()
    button(page, "Freeze").click()
    server.http.delete("/scheduler/requests?request_id=held still")
    page.evaluate(POLL_NOW)
    drawn(page, "held still").focus()
    expect(page.locator("#details")).not_to_contain_text("cancelled")
    button(page, "Start bulk jobs").scroll_into_view_if_needed()
    expect(page.get_by_text("Frozen at")).to_be_in_viewport(ratio=1)
    expect(page.locator("#axis")).not_to_contain_text("now")
    button(page, "Resume").click()
    expect(page.get_by_text("Frozen at")).to_have_count(0)
    expect(page.locator("#details")).to_contain_text("cancelled")


def test_a_picture_that_stands_still_because_a_poll_hangs_is_not_called_ready(server, page, expect):
    sign_in(page, server)
    expect(page.locator("#state")).to_have_text("Ready")
    hold(page, f"{TIMELINE}?*")
    page.evaluate("document.dispatchEvent(new Event('visibilitychange')); passTime(3000)")
    expect(page.locator("#state")).to_have_text("No answer yet")
    expect(page.locator("#axis")).not_to_contain_text("now")
    page.evaluate("passTime(10_000)")
    expect(page.locator("#state")).to_have_text("Unreachable")


def test_a_double_click_or_a_repeated_key_acts_once(server, page, expect):
    posted = hold(page, "/completions")
    sign_in(page, server)
    for name in ("Start bulk jobs", "Send"):
        button(page, name).dblclick()
    for field, keys in (("Max tokens", "Enter"), ("Prompt", "Control+Enter")):
        page.get_by_label(field, exact=True).press(keys)
    page.evaluate(POLL_NOW)
    assert [route.request.headers["x-request-id"] for route in posted] == ["bulk jobs", "prompt"]
    assert [route.request.failure for route in posted] == [None, None]
    for name in ("Stop bulk jobs", "Stop", "Freeze"):
        button(page, name).dblclick()
    expect(page.locator("#summary")).to_contain_text("There is no answer: you stopped it.")
    expect(page.get_by_text("Frozen at")).to_be_visible()
    wait_until(lambda: page.evaluate(POLL_NOW) or all(route.request.failure for route in posted))
    assert len(posted) == 2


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
    assert paths == {"/llm/ui", "/llm/scheduler/timeline", "/llm/v1/batches", "/llm/v1/completions"}


def test_a_hidden_tab_does_not_poll(server, page, expect):
    def set_hidden(hidden):
        page.evaluate(
            f"hidden = {json.dumps(hidden)}; polls = 0; document.dispatchEvent(new Event('visibilitychange'))"
        )

    sign_in(page, server)
    page.evaluate("""() => {
        Object.assign(window, { hidden: false, polls: 0 });
        Object.defineProperty(document, "hidden", { get: () => hidden });
        fetch = new Proxy(fetch, { apply: (real, _, given) => (polls++, real(...given)) });
    }""")
    expect(page.locator("#state")).to_have_text("Ready")
    set_hidden(True)
    page.evaluate("passTime(60_000)")
    assert page.evaluate("polls") == 0
    set_hidden(False)
    assert page.evaluate("polls") > 0


def test_it_follows_the_server_to_its_end(server, start, page, expect):
    """This one comes last, since a test after it needs a new server."""
    start("outlasts the drain")
    sign_in(page, server)
    state = page.locator("#state")
    expect(state).to_have_text("Ready")
    page.context.set_offline(True)
    expect(state).to_have_text("Unreachable")
    page.context.set_offline(False)
    expect(state).to_have_text("Ready")
    drawn(page, "outlasts the drain").focus()
    expect(page.locator("#details")).to_contain_text("now running")
    (server.folder / "hold").touch()
    server.engine_process.kill()
    expect(state).to_have_text("Restarting")
    expect(page.locator("#details")).to_contain_text("now preempted")
    server.process.send_signal(signal.SIGTERM)
    expect(state).to_have_text("Draining")
    expect(page.get_by_role("button", name="Send")).to_be_disabled()
