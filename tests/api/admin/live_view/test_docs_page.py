"""/docs, in headless Chromium. It shares the live view's server, which has keys."""

import json

from timelines import MARKUP


def test_docs_ask_for_a_key_show_every_route_and_send_a_request(page, server, expect):
    page.goto(f"{server.url}/docs")
    page.get_by_label("API key").fill("sk-wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("The server doesn't know that key.")
    page.get_by_label("API key").fill("sk-web")
    page.keyboard.press("Enter")
    operations = sum(map(len, server.http.get("/openapi.json").json()["paths"].values()))
    expect(page.locator(".route")).to_have_count(operations)
    page.locator(".route").evaluate_all("(routes) => routes.forEach((route) => route.open = true)")
    expect(page.locator(".route > div")).to_have_count(operations)

    page.get_by_label("Find a route").fill("/chat/")
    route = page.locator(".route:visible")
    route.get_by_text("messages", exact=True).click()
    expect(route.get_by_text('"system" | "developer" | "user"')).to_be_visible()
    route.get_by_role("button", name="Send").click()
    expect(route.get_by_role("status")).to_have_text("200 OK")
    expect(route.get_by_role("button", name="Send")).to_be_enabled()
    assert json.loads(route.get_by_label("Reply").inner_text())["model"] == MARKUP
