"""The live view's batches, in headless Chromium."""

import base64
import json
import re
import time

import pytest
from live_page import PHONE, POLL_NOW, button, hold, sign_in
from serving import wait_until
from timelines import ENDLESS, MARKUP, open_labels, sent_by

from headway.api.openai.files import MAX_FILE_BYTES

LISTING = re.compile(r"/v1/batches\?")
HOUR_S = 3600
# In one call, which is several times quicker than choosing the file and clicking.
UPLOAD = """async (base64) => {
    const chosen = new DataTransfer(), field = document.getElementById("batch-file");
    while (!document.getElementById("stop-upload").hidden) await new Promise(requestAnimationFrame);
    chosen.items.add(new File([Uint8Array.from(atob(base64), (each) => each.charCodeAt())], "file"));
    field.files = chosen.files;
    field.form.requestSubmit();
}"""


def line(number, url="/v1/completions", **body):
    """With the body first, and in it a `url` that isn't the line's."""
    body = {"prompt": 'Ċ Ģ 😀 "url": "/v1/responses"', "max_tokens": 2} | body
    return json.dumps({"body": body, "custom_id": f"line {number}", "method": "POST", "url": url}, ensure_ascii=False)


def upload(page, name, content):
    page.get_by_label("File of requests").set_input_files({"name": name, "mimeType": "", "buffer": content})
    button(page, "Start batch").click()


def row(page, name):
    return page.get_by_role("listitem", name=name, exact=True)


def downloaded(page, control):
    with page.expect_download() as download:
        control.click()
    return download.value.suggested_filename, list(map(json.loads, download.value.path().read_text().splitlines()))


def listed(server, name):
    batches = server.http.get("/v1/batches", params={"limit": 100}).json()["data"]
    return next(batch for batch in batches if (batch["metadata"] or {}).get("description") == name)


def file_ids(server):
    return {file["id"] for file in server.http.get("/v1/files").json()["data"]}


def made_up(number, status="in_progress", **fields):
    counts = {"total": 2000, "completed": 490, "failed": 10}
    times = {f"{status}_at": time.time(), "expires_at": time.time() + 24 * HOUR_S}
    return {"id": f"batch_{number}", "status": status, "priority": 10, "request_counts": counts, **times} | fields


def list_instead(page, batches):
    """Answers the page's listings from these batches. Changes to them reach later listings."""

    def answer(route):
        query = dict(re.findall(r"(\w+)=(\w+)", route.request.url))
        first = [batch["id"] for batch in batches].index(query["after"]) + 1 if "after" in query else 0
        end = first + min(int(query["limit"]), 100)
        route.fulfill(json={"data": batches[first:end], "has_more": end < len(batches)})

    page.route(LISTING, answer)


def refusal(status, code, message):
    return lambda route: route.fulfill(status=status, json={"error": {"code": code, "message": message}})


def test_a_file_runs_and_its_results_download_behind_a_prefix(server, page, expect):
    page.route("**/llm/**", lambda route: route.continue_(url=route.request.url.replace("/llm/", "/")))
    sign_in(page, server, "web", path="/llm/ui")
    paths = []
    page.on("request", note := lambda request: paths.append(request.url.removeprefix(server.url)))
    name = '<b>é"s.jsonl'
    upload(page, name, "\r\n".join(["", line(1), line(2), line(3, temperature=-1)]).encode("utf-16"))
    expect(row(page, name)).to_contain_text(re.compile(r"completed\s+3 of 3 lines\s+1 failed\s+Ended \d"))
    expect(row(page, name)).to_contain_text(f"key {MARKUP}")
    assert page.locator("img, b").count() == 0
    saved_as, results = downloaded(page, row(page, name).get_by_role("button", name="Download output"))
    assert saved_as == f"{listed(server, name)['id']}_output.jsonl"
    assert sorted(result["custom_id"] for result in results) == ["line 1", "line 2"]
    _, errors = downloaded(page, row(page, name).get_by_role("button", name="Download errors"))
    assert [error["custom_id"] for error in errors] == ["line 3"]
    page.remove_listener("request", note)
    assert [path for path in paths if not path.startswith("/llm/")] == []

    button(page, "Change key").click()
    assert row(page, name).count() == 0
    with page.expect_response(LISTING):
        page.keyboard.type("sk-batch\n")
    page.evaluate(POLL_NOW)
    assert row(page, name).count() == 0


def test_a_batch_is_reprioritised_and_cancelled_by_keyboard(server, page, expect):
    sign_in(page, server, "batch")
    upload(page, "endless", line(1, **ENDLESS).encode())
    batch, field = row(page, "endless"), row(page, "endless").get_by_label("Priority")
    expect(batch).to_contain_text("Priority set to 20, not 10: its key may ask for no better.")
    page.get_by_role("img", name="endless (").wait_for()
    field.fill("25")
    page.keyboard.press("Enter")
    expect(batch).to_contain_text("Priority set to 25.")
    assert listed(server, "endless")["priority"] == 25
    server.http.patch(f"/v1/batches/{listed(server, 'endless')['id']}", json={"priority": 30}, headers=sent_by("batch"))
    expect(field).to_have_value("30")

    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("dialog", name="Cancel endless?")).to_be_visible()
    page.keyboard.press("Enter")  # a repeated key keeps it
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert listed(server, "endless")["cancelling_at"] is None
    for key in ("Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(batch).to_contain_text("cancelled")
    expect(batch).to_be_focused()
    wait_until(lambda: not open_labels(server))


def test_bad_lines_are_named_and_a_refused_file_is_not_kept(server, page, expect):
    sign_in(page, server)
    upload(page, "bad", "\n".join([line(1, "/v1/typo"), line(2), "{", line(4)]).encode())
    problems = row(page, "bad").get_by_role("listitem")
    expect(problems).to_have_text([re.compile("^Line 1: .*/v1/typo"), re.compile("^Line 3: .*JSON")])
    before = file_ids(server)
    upload(page, "other", line(1, "/v1/moderations").encode())
    expect(page.locator("#upload-error")).to_have_text(re.compile("^other was not started. 400: .*endpoint"))
    wait_until(lambda: file_ids(server) == before)


def test_the_endpoint_is_found_in_any_encoding_and_after_a_long_line(server, page, expect):
    text = "\n" + line(1, "/v1/found", metadata={"url": "/v1/inner"}) + "\n"
    encodings = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
    files = [(mark + text).encode(encoding) for encoding in encodings for mark in ("", "\ufeff")]
    files.append(line(1, "/v1/found", prompt="x" * 2**20).encode())
    page.route("**/v1/files", lambda route: route.fulfill(json={"id": "file-1"}))
    page.route("**/v1/batches", lambda route: route.fulfill(json={"id": "batch_1"}))
    sign_in(page, server)
    expect(button(page, "Start batch")).to_be_enabled()
    for content in files:
        with page.expect_request("**/v1/batches") as created:
            page.evaluate(UPLOAD, base64.b64encode(content).decode())
        assert created.value.post_data_json["endpoint"] == "/v1/found", content[:8]


def test_an_upload_can_be_stopped_and_its_refusal_stays(server, page, expect):
    held = hold(page, "/v1/files")
    sign_in(page, server)
    upload(page, "slow", line(1).encode())
    button(page, "Start batch").press("Enter")
    wait_until(lambda: page.evaluate(POLL_NOW) or held)
    button(page, "Stop upload").click()
    error = page.locator("#upload-error")
    expect(error).to_have_text("slow was not started. You stopped it.")
    assert len(held) == 1
    page.route("**/v1/files", refusal(503, "store_unavailable", "The store is down."))
    button(page, "Start batch").click()
    expect(error).to_contain_text("503")
    page.evaluate(POLL_NOW)
    assert error.text_content() == "slow was not started. 503: The store is down."


def test_a_file_beyond_the_servers_limit_is_not_sent(server, page, expect, tmp_path):
    held = hold(page, "/v1/files")
    sign_in(page, server)
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    page.get_by_label("File of requests").set_input_files(tmp_path / "huge")
    button(page, "Start batch").click()
    expect(page.locator("#upload-error")).to_contain_text(f"It has more than {MAX_FILE_BYTES >> 30} GiB.")
    assert not held


def test_polls_leave_a_priority_that_is_being_typed_alone(server, page, expect):
    list_instead(page, batches := [made_up(1)])
    sign_in(page, server)
    field = row(page, "batch_1").get_by_label("Priority")
    field.fill("")
    page.keyboard.type("-")
    batches[:] = [made_up(2), made_up(1, priority=7)]
    row(page, "batch_2").wait_for()
    page.keyboard.type("3")
    assert field.input_value() == "-3"
    page.keyboard.press("Escape")
    assert field.input_value() == "7"


def test_each_row_says_how_its_batch_stands_and_fits_a_phone(server, page, expect):
    soon, late = time.time() + HOUR_S, time.time() + 48 * HOUR_S
    ended = made_up(4, "expired", metadata={"description": "x" * 300}, output_file_id="gone", error_file_id="gone")
    running = [made_up(1, estimated_end_at=soon), made_up(2, estimated_end_at=late), made_up(3, waiting_for=MARKUP)]
    list_instead(page, [*running, ended, *(made_up(number, "completed") for number in range(5, 131))])
    page.set_viewport_size(PHONE)
    sign_in(page, server)
    rows = page.locator(".batch")
    expect(rows).to_have_count(20)
    first, second, third, fourth = (" ".join(text.split()) for text in rows.all_inner_texts()[:4])
    assert re.fullmatch(r"batch_1 in progress 500 of 2,000 lines 10 failed Ends about [^a-z]*\d.* Set Cancel", first)
    assert ("but expires" in first, "but expires" in second, MARKUP in third) == (False, True, True)
    assert re.search(r"expired .* 10 failed or not run Ended \d.* Output . Errors$", fourth)
    assert rows.first.get_by_role("progressbar").evaluate("(bar) => bar.position") == 0.25
    rows.nth(3).get_by_role("button", name="Download output").click()
    expect(rows.nth(3).get_by_role("alert")).to_contain_text("404")
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    assert page.locator("#batch-scroller").evaluate("(list) => list.scrollWidth === list.clientWidth")
    older = page.locator("#older-batches")
    for shown in (120, 130):
        older.click()
        expect(rows).to_have_count(shown)
    assert not older.is_visible()


@pytest.mark.parametrize("code", ["store_unavailable", "store_disabled"])
def test_a_store_that_is_down_is_asked_again_but_one_that_is_off_only_after_a_restart(server, page, expect, code):
    is_off = code == "store_disabled"
    page.route(LISTING, refusal(400 if is_off else 503, code, "No store."))
    sign_in(page, server)
    note = page.get_by_text("--database-url none" if is_off else "The list can't be updated. 503: No store.")
    expect(note).to_be_visible()
    assert button(page, "Start batch").is_visible() != is_off
    list_instead(page, [made_up(1)])
    if is_off:
        for _ in range(5):
            page.evaluate(POLL_NOW)
        assert note.is_visible()
        page.context.set_offline(True)
        expect(page.locator("#state")).to_have_text("Unreachable")
        page.context.set_offline(False)
    expect(row(page, "batch_1")).to_be_visible()
    assert not note.is_visible()
