"""Drives the live view's page in a browser."""

from timelines import TIMELINE, timeline

DESKTOP, PHONE = {"width": 1280, "height": 600}, {"width": 360, "height": 640}
POLL_NOW = """() => new Promise((done) => {
    const badge = document.getElementById("state");
    new MutationObserver(() => badge.dataset.state === "ready" && done()).observe(badge, { attributes: true });
    document.dispatchEvent(new Event("visibilitychange"));
})"""


def sign_in(page, server, key="ops", path="/ui"):
    """In the longest window, nothing drifts out of the picture while a test runs."""
    page.goto(server.url + path)
    page.get_by_label("Time shown").select_option(label="5 min")
    page.get_by_label("API key").fill(f"sk-{key}")
    page.keyboard.press("Enter")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def hold(page, path):
    """Leaves the page's calls unanswered. They are in the list that it returns."""
    held = []
    page.route(f"**{path}", lambda route: held.append(route))
    return held


def show_instead(page, server, requests):
    """Answers the page's polls with these requests. Changes to the answer that it returns reach later polls."""
    priorities = sorted({request["priority"] for request in requests})
    lanes = [{"priority": priority, "expected_wait_ms": 0, "counts": {}} for priority in priorities]
    picture = timeline(server) | {"requests": requests, "priorities": lanes}
    page.route(f"**{TIMELINE}?*", lambda route: route.fulfill(json=picture))
    return picture


def open_with(page, server, requests):
    picture = show_instead(page, server, requests)
    page.goto(f"{server.url}/ui")
    return picture
