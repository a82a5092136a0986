"""The Files and Batch API as OpenAI's client uses it. Nothing here needs a batch to run."""

import time

import openai
import pytest
from batch_jobs import jsonl, line
from databases import open_store

from headway.api.openai import files as file_routes
from headway.store import batches

ONE_LINE = jsonl([line("a")])


async def test_a_file_comes_back_as_it_was_sent_until_it_is_deleted(start_server, store):
    ann, content, name = (await start_server(store)).client("ann"), bytes(range(256)) * 9000, "../résumé; 100%.jsonl"
    file = await ann.upload(content, name, expires_after={"anchor": "created_at", "seconds": 7200})
    assert (file.bytes, file.filename, file.purpose) == (len(content), name, "batch")
    assert file.expires_at - file.created_at == 7200
    assert await ann.files.retrieve(file.id) == file == openai.types.FileObject.model_validate(file.to_dict())
    download = (await ann.files.content(file.id)).response
    assert download.content == content
    assert download.headers["Content-Disposition"].endswith("''..%2Fr%C3%A9sum%C3%A9%3B%20100%25.jsonl")
    assert (await ann.files.delete(file.id)).deleted
    for call in (ann.files.retrieve, ann.files.content, ann.files.delete):
        for id in (file.id, "a\0b"):
            with pytest.raises(openai.NotFoundError, match="No file has the id"):
                await call(id)


async def test_lists_come_in_pages_even_while_their_entries_are_deleted(start_server, store):
    ann = (await start_server(store)).client("ann")
    created = [await ann.submit(ONE_LINE, metadata={"n": f"{number}\0é"}) for number in range(5)]
    assert [batch async for batch in ann.batches.list(limit=2)] == created[::-1]
    assert created[3].metadata == {"n": "3\0é"}
    ids = [batch.input_file_id for batch in created]
    assert [file.id async for file in ann.files.list(limit=2, order="asc", purpose="batch")] == ids
    for purpose in ("batch_output", "a\0"):
        assert not (await ann.files.list(purpose=purpose)).data
    assert [(await ann.files.delete(file.id)).id async for file in ann.files.list(limit=2)] == ids[::-1]


async def test_a_key_sees_only_its_own_and_an_admin_everything(start_server, store):
    server = await start_server(store)
    ann, bob, ops = map(server.client, ("ann", "bob", "ops"))
    batch = await ann.submit(ONE_LINE)
    file_path, batch_path = f"/v1/files/{batch.input_file_id}", f"/v1/batches/{batch.id}"
    new = {"input_file_id": batch.input_file_id, "endpoint": "/v1/completions"}
    for method, path, body in (
        ("GET", file_path, None),
        ("GET", f"{file_path}/content", None),
        ("GET", batch_path, None),
        ("PATCH", batch_path, {"priority": 7}),
        ("POST", f"{batch_path}/cancel", None),
        ("POST", "/v1/batches", new),
        ("DELETE", file_path, None),
    ):
        assert [(await each.http.request(method, path, json=body)).status_code for each in (bob, ops)] == [404, 200]
    assert (await bob.batches.list()).data == (await bob.files.list()).data == []
    assert [each.key for each in (await ops.batches.list()).data] == ["ops", "ann"]


async def test_a_file_expires(server, monkeypatch):
    ann = server.client("ann")
    file = await ann.upload(ONE_LINE)
    assert file.expires_at - file.created_at == 30 * 86_400
    monkeypatch.setattr(time, "time", lambda: file.expires_at)
    assert (await ann.files.list()).data == []


async def test_a_batchs_priority_is_10_and_is_clamped_by_its_key(server):
    bob = server.client("bob")
    batch = await bob.submit(ONE_LINE, window="1.5h")
    assert (batch.priority, batch.status, batch.expires_at - batch.created_at) == (10, "validating", 5400)
    assert (await bob.submit(ONE_LINE, priority=-3)).priority == 5
    assert (await bob.http.patch(f"/v1/batches/{batch.id}", json={"priority": 0})).json()["priority"] == 5


async def test_a_bad_request_for_a_batch_names_its_field(server):
    ann = server.client("ann")
    good = {"input_file_id": (await ann.upload(ONE_LINE)).id, "endpoint": "/v1/completions"}
    for field, value in (
        ("endpoint", "/v1/moderations"),
        *(("completion_window", window) for window in ("", "24", "0h", "-1h", "366d", "1w", "\u0661h")),
        ("priority", 2**31),
        ("priorty", 1),
        ("metadata", {str(number): "" for number in range(17)}),
        ("metadata", {"a": "x" * 513}),
        ("output_expires_after", {"anchor": "created_at", "seconds": 5}),
    ):
        reply = await ann.http.post("/v1/batches", json=good | {field: value})
        assert (reply.status_code, field in reply.json()["error"]["message"]) == (400, True), reply.text
    assert (await ann.http.get("/v1/batches", params={"after": "\0"})).status_code == 400
    assert (await ann.batches.list()).data == []


async def test_a_bad_upload_names_its_cause(server):
    ann, file, purpose = server.client("ann"), {"file": ("in.jsonl", ONE_LINE)}, {"purpose": "batch"}
    cut_off = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n{}'
    for request, cause in (
        ({"json": {}}, "must be multipart/form-data"),
        ({"files": file}, "purpose must be 'batch', but it is missing"),
        ({"files": file, "data": {"purpose": "fine-tune"}}, "not 'fine-tune'"),
        ({"files": {"other": ("a", b"x")}, "data": purpose}, "a part named 'file'"),
        ({"files": {"file": ("a", b"")}, "data": purpose}, "is empty"),
        ({"files": {"file": ("a" * 1025, b"x")}, "data": purpose}, "1024 characters"),
        ({"files": [*file.items()] * 2, "data": purpose}, "Too many files"),
        ({"files": file, "data": purpose | {"expires_after[seconds]": "59"}}, "must be from 3600"),
        ({"content": b"nonsense", "headers": {"Content-Type": "multipart/form-data; boundary=x"}}, "can't be read"),
        ({"content": cut_off, "headers": {"Content-Type": "multipart/form-data; boundary=x"}}, "purpose must be"),
    ):
        reply = await ann.http.post("/v1/files", **request)
        assert (reply.status_code, cause in reply.json()["error"]["message"]) == (400, True), reply.text
    assert (await ann.files.list()).data == []


async def test_an_upload_that_is_too_large_is_refused_by_its_declared_size(start_server, database_url):
    with open_store(database_url, max_bytes=200_000) as store:
        ann = (await start_server(store)).client("ann")
        for size_bytes, status in ((2 << 30, 413), (300_000, 507)):
            headers = {"Content-Type": "multipart/form-data; boundary=x", "Content-Length": str(size_bytes)}
            assert (await ann.http.post("/v1/files", content=b"never parsed", headers=headers)).status_code == status
        first = await ann.upload(b"x" * 150_000)
        with pytest.raises(openai.APIStatusError, match="--max-store-bytes"):
            await ann.batches.create(input_file_id=first.id, endpoint="/v1/completions", completion_window="24h")
        with pytest.raises(openai.APIStatusError, match="--max-store-bytes"):
            await ann.upload(b"x" * 50_000)
        await ann.files.delete(first.id)
        await ann.upload(b"x" * 150_000)


async def test_the_other_limits_are_refusals_too(server, monkeypatch):
    ann = server.client("ann")
    monkeypatch.setattr(batches, "MAX_OPEN_BATCHES", 1)
    await ann.submit(ONE_LINE)
    with pytest.raises(openai.RateLimitError, match="1 unfinished batches"):
        await ann.submit(ONE_LINE)
    await server.client("bob").submit(ONE_LINE)
    monkeypatch.setattr(file_routes, "MAX_FILE_BYTES", 10)
    with pytest.raises(openai.APIStatusError, match="larger than"):
        await ann.upload(ONE_LINE)
    monkeypatch.setattr(file_routes, "MAX_UPLOADS", 0)
    with pytest.raises(openai.RateLimitError, match="uploads at once"):
        await ann.upload(b"x")


async def test_another_sites_page_cant_upload_or_cancel(server):
    server.keys.file = None  # as without keys
    http = server.client().http
    del http.headers["Authorization"]
    form = {"files": {"file": ("a", b"x")}, "data": {"purpose": "batch"}}
    for headers, statuses in (
        ({"Origin": "https://elsewhere.example"}, [403, 403]),
        ({"Origin": "null"}, [403, 403]),
        ({"Origin": "http://localhost"}, [200, 404]),
        ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, [200, 404]),
    ):
        replies = [await http.post(path, headers=headers, **form) for path in ("/v1/files", "/v1/batches/b/cancel")]
        assert [reply.status_code for reply in replies] == statuses


@pytest.mark.parametrize(
    ("url", "status", "code"), [("none", 400, "store_disabled"), ("sqlite:////proc/no/db", 503, "store_unavailable")]
)
async def test_without_a_working_store_only_its_own_routes_fail(start_server, url, status, code):
    with open_store(url) as store:
        server = await start_server(store)
        async with server.working("ann") as ann, server.model.usage.saving_regularly():
            for _ in range(2):
                assert (await ann.http.post("/v1/completions", json=line("a")["body"])).status_code == 200
                for path in ("/v1/files", "/v1/batches", "/usage"):
                    reply = await ann.http.get(path)
                    assert (reply.status_code, reply.json()["error"]["code"]) == (status, code)
            assert (await ann.http.get("/ready")).status_code == 200
