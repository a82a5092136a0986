"""The response store through OpenAI's client, on both kinds of database."""

import asyncio
import threading

import openai
import pytest
from batch_jobs import until
from databases import open_store
from serving import events
from sqlalchemy import func, select

from headway.api.http.keys import Keys
from headway.api.openai.responses.stored import adapter, background, inputs
from headway.batch.worker.worker import working_on_batches
from headway.errors import StoreError
from headway.store import responses, space, workers
from headway.store.response_tables import responses as table

SHORT = {"model": "", "input": "Hi", "max_output_tokens": 3, "temperature": 0}
ENDLESS = {"model": "", "input": "Hi", "background": True, "extra_body": {"ignore_eos": True}}


@pytest.fixture(autouse=True)
def quick_check_ins(monkeypatch):
    monkeypatch.setattr(background, "CHECK_IN_S", 0.02)


@pytest.fixture
def storing(service):
    return lambda store: service(store, enable_response_store=True)


async def reaching(client, response, status):
    async def current():
        return (found := await client.retrieve(response.id)).status == status and found

    return await until(current)


async def idle(engine):
    async def has_no_reader():
        return not engine.load().readers

    await until(has_no_reader)


async def refusal(call):
    with pytest.raises(openai.APIStatusError) as caught:
        await call
    return caught.value.status_code, caught.value.code or caught.value.param


def sizes(db):
    """What counts toward the limit, and what the rows really hold."""
    held = func.length(table.c.body) + func.length(table.c.input_items) + space.ROW_BYTES
    return space.used_bytes(db), db.scalar(select(func.sum(held))) or 0


async def test_conversation_goes_on_from_a_stored_response_or_from_its_items(storing, store, script):
    ann, bob = (served := storing(store)).ann, served.bob
    script += ['<think>Hm.</think>Blue é.\n<tool_call>\n{"name": "f", "arguments": {"input": "x"}}\n</tool_call>']
    question, tools = "Colour? \0 é", [{"type": "custom", "name": "f"}]
    first = await ann.create(model="", input=question, instructions="Not inherited.", tools=tools)
    assert (first.store, await ann.retrieve(first.id)) == (True, first)
    assert [item.type for item in first.output] == ["reasoning", "message", "custom_tool_call"]

    result = {"type": "custom_tool_call_output", "call_id": first.output[-1].call_id, "output": "Done."}
    async with ann.stream(**SHORT | {"input": [result]}, previous_response_id=first.id) as stream:
        *_, last = [event async for event in stream]
    second = await ann.retrieve(last.response.id)
    assert (second.previous_response_id, second.output_text) == (first.id, last.response.output_text)
    listed = [item async for item in ann.input_items.list(second.id, order="asc", limit=2)]
    assert [item.type for item in listed[1:]] == [*(item.type for item in first.output), result["type"]]
    assert listed[0].content[0].text == question
    assert (await ann.input_items.list(second.id, limit=1)).data == listed[-1:]

    await ann.create(**SHORT | {"input": [{"id": item.id} for item in listed]})
    in_full = [{"role": "user", "content": question}, *(item.to_dict() for item in first.output), result]
    unstored = await ann.create(**SHORT | {"input": in_full}, store=False)
    assert script.asked[1] == script.asked[2] == script.asked[3]
    assert (unstored.store, await refusal(ann.retrieve(unstored.id))) == (False, (404, "response_not_found"))

    for call in (bob.retrieve, bob.cancel, bob.delete, bob.input_items.list):
        assert await refusal(call(first.id)) == (404, "response_not_found")
    assert await refusal(bob.create(**SHORT, previous_response_id=first.id)) == (400, "previous_response_not_found")
    assert await refusal(bob.create(**SHORT | {"input": [{"id": listed[1].id}]})) == (404, "item_not_found")

    await ann.delete(first.id)
    assert await refusal(ann.retrieve(first.id)) == (404, "response_not_found")
    await ann.create(**SHORT, previous_response_id=second.id)
    assert "Blue é." in str(script.asked[-1])
    counted, held = await store.read(sizes)
    assert counted == held > 0


async def test_background_response_is_queued_and_ends_as_a_direct_one_does(storing, store, database_url, engine):
    with open_store(database_url) as other_store:
        ann, elsewhere = storing(store).ann, storing(other_store).ann
        blocker = await reaching(elsewhere, await ann.create(**ENDLESS), "in_progress")
        (blocking,) = engine.requests
        waiting = await ann.create(**SHORT, background=True)
        assert (waiting.status, waiting.background, await elsewhere.retrieve(waiting.id)) == ("queued", True, waiting)
        assert await refusal(ann.create(**SHORT, previous_response_id=waiting.id)) == (400, "previous_response_id")

        assert (await elsewhere.cancel(blocker.id)).status == "cancelled"
        ended = await reaching(elsewhere, waiting, "incomplete")
        assert ended.output_text == (await ann.create(**SHORT)).output_text
        assert (await ann.cancel(ended.id), (await ann.retrieve(blocker.id)).status) == (ended, "cancelled")
        assert blocking.status == "cancelled"

        unwanted = await ann.create(**ENDLESS)
        (request,) = engine.requests
        await elsewhere.delete(unwanted.id)
        await idle(engine)
        assert request.status == "cancelled"
    counted, held = await store.read(sizes)
    assert counted == held


async def test_background_response_fails_when_its_servers_lease_runs_out(storing, store, engine, monkeypatch):
    monkeypatch.setattr(background, "CHECK_IN_S", 3600)  # as silent as a dead server
    served = storing(store)
    response = await served.ann.create(**ENDLESS)
    await store.write(workers.remove_silent)
    assert (await served.ann.retrieve(response.id)).status == "queued"
    monkeypatch.setattr(workers, "LEASE_S", -5)
    await store.write(workers.remove_silent)
    lost = await served.ann.retrieve(response.id)
    assert (lost.status, lost.error.code) == ("failed", "server_error")
    assert await served.ann.cancel(response.id) == lost
    await idle(engine)


async def test_expired_response_is_gone_at_once_and_its_room_is_swept_free(storing, store, monkeypatch):
    served, now = storing(store), responses.now()
    old = await served.ann.create(**SHORT)
    monkeypatch.setattr(responses, "now", lambda: now + 719 * 3600)
    new = await served.ann.create(**SHORT)
    assert await served.ann.retrieve(old.id) == old
    before, _ = await store.read(sizes)
    monkeypatch.setattr(responses, "now", lambda: now + 721 * 3600)
    assert await refusal(served.ann.retrieve(old.id)) == (404, "response_not_found")

    async def is_swept():
        counted, held = await store.read(sizes)
        return counted == held < before

    async with working_on_batches(served.model, Keys([], None)):
        await until(is_swept)
    assert await served.ann.retrieve(new.id) == new


async def test_background_response_may_be_streamed(storing, sqlite):
    served = storing(sqlite)
    parts = events(await served.http.post("/responses", json=SHORT | {"background": True, "stream": True}))
    assert [part["type"] for part in parts[:3]] == ["response.created", "response.queued", "response.in_progress"]
    assert [part["sequence_number"] for part in parts] == list(range(len(parts)))
    response = parts[-1]["response"]
    assert (await served.http.get(f"/responses/{response['id']}")).json() == response
    assert "".join(part.get("delta", "") for part in parts) == response["output"][0]["content"][0]["text"]


async def test_background_response_is_refused_as_any_request_is_or_stores_its_failure(storing, sqlite, engine):
    ann = storing(sqlite).ann
    assert await refusal(ann.create(**ENDLESS | {"input": "a" * 5000})) == (400, "context_length_exceeded")
    assert await refusal(ann.create(**ENDLESS, store=False)) == (400, "store")
    assert await sqlite.read(sizes) == (0, 0)
    running = await reaching(ann, await ann.create(**ENDLESS), "in_progress")
    waiting = [await ann.create(**ENDLESS) for _ in range(2)]
    assert await refusal(ann.create(**ENDLESS)) == (429, "queue_full")
    engine.drain("The server is shutting down.")
    assert (await reaching(ann, waiting[0], "failed")).error.message == "The server is shutting down."
    await ann.cancel(running.id)
    await idle(engine)


async def test_background_response_whose_end_cannot_be_stored_fails(storing, sqlite, engine, monkeypatch):
    def fail(*_):
        raise StoreError("Down.")

    ann = storing(sqlite).ann
    monkeypatch.setattr(responses, "finish", fail)
    other = await ann.create(**ENDLESS | {"service_tier": "flex"})  # it keeps the server's lease alive
    await reaching(ann, await ann.create(**SHORT, background=True), "failed")
    await ann.cancel(other.id)
    await idle(engine)


@pytest.mark.parametrize(("trouble", "error"), [("down", (503, "store_unavailable")), ("full", (507, "store_full"))])
async def test_store_in_trouble_fails_only_the_requests_that_ask_for_it(storing, tmp_path, trouble, error):
    (tmp_path / "down").write_text("A file stands where the folder should be.")
    with open_store(f"sqlite:///{tmp_path}/{trouble}/headway.db", max_bytes=space.ROW_BYTES) as store:
        served = storing(store)
        assert (await served.ann.create(**SHORT)).store is False
        last = events(await served.http.post("/responses", json=SHORT | {"stream": True}))[-1]
        assert (last["type"], last["response"]["store"]) == ("response.incomplete", False)
        assert await refusal(served.ann.create(**SHORT, store=True)) == error
        assert await refusal(served.ann.create(**SHORT, background=True)) == error


async def test_store_that_hangs_is_not_waited_for_unless_asked(storing, sqlite, monkeypatch):
    monkeypatch.setattr(adapter, "UNASKED_WAIT_S", 0.05)
    goes_on = threading.Event()
    hanging = asyncio.create_task(sqlite.write(lambda db: goes_on.wait(60)))
    response = await storing(sqlite).ann.create(**SHORT)
    assert (response.store, hanging.done()) == (False, False)
    goes_on.set()
    await hanging


async def test_without_the_flag_nothing_is_stored_and_the_routes_say_why(service, sqlite):
    ann = service(sqlite).ann
    response = await ann.create(**SHORT)
    assert (response.store, await sqlite.exists()) == (False, False)
    for call in (ann.retrieve, ann.cancel, ann.delete, ann.input_items.list):
        assert await refusal(call(response.id)) == (400, "store_disabled")


async def test_odd_ids_and_conversations_beyond_the_limits_are_refused(storing, sqlite, monkeypatch):
    ann = (served := storing(sqlite)).ann
    twins = [{"id": "same", "role": "user", "content": "Hi"}] * 2
    first = await ann.create(**SHORT | {"input": twins})
    assert len({item.id async for item in ann.input_items.list(first.id, limit=1)}) == 2
    assert await refusal(ann.input_items.list(first.id, after="other")) == (400, "after")
    assert await refusal(ann.retrieve(first.id, stream=True)) == (400, "unsupported_parameter")
    assert await refusal(ann.create(**SHORT, previous_response_id="\0")) == (400, "previous_response_not_found")
    assert await refusal(ann.create(**SHORT | {"input": [{"id": "\0"}]})) == (404, "item_not_found")
    odd = b'{"input": [{"role": "user", "content": "Hi", "x": NaN}]}'
    reply = await served.http.post("/responses", content=odd, headers={"Content-Type": "application/json"})
    assert "can't be stored" in reply.json()["error"]["message"]
    for limit in ("MAX_MESSAGES", "MAX_BODY_BYTES", "MAX_LOADED_BYTES"):
        with monkeypatch.context() as patch:
            patch.setattr(inputs, limit, 3)
            assert await refusal(ann.create(**SHORT, previous_response_id=first.id)) == (400, "context_length_exceeded")


async def test_an_item_counts_each_time_that_it_is_referred_to(storing, sqlite, monkeypatch):
    ann = storing(sqlite).ann
    first = await ann.create(**SHORT | {"input": [{"role": "user", "content": "Hi", "id": 1, "note": "x" * 3000}]})
    (item,) = (await ann.input_items.list(first.id)).data
    monkeypatch.setattr(inputs, "MAX_BODY_BYTES", 7000)
    await ann.create(**SHORT | {"input": [{"id": item.id}] * 2})
    assert await refusal(ann.create(**SHORT | {"input": [{"id": item.id}] * 3})) == (400, "context_length_exceeded")


async def test_responses_leave_half_of_the_store_to_batches(storing, tmp_path):
    with open_store(f"sqlite:///{tmp_path}/headway.db", max_bytes=6 * space.ROW_BYTES) as store:
        ann = storing(store).ann
        assert [(await ann.create(**SHORT)).store for _ in range(3)] == [True, True, False]


async def test_a_namespaces_name_is_limited_and_a_list_of_allowed_tools_is_refused_as_such(storing, sqlite):
    ann, tool = storing(sqlite).ann, {"type": "function", "name": "f"}
    namespace = {"type": "namespace", "name": "n" * 257, "tools": [tool]}
    assert await refusal(ann.create(**SHORT, tools=[namespace])) == (400, "tools[0].name")
    with pytest.raises(openai.BadRequestError, match="allowed_tools is not supported"):
        await ann.create(**SHORT, tools=[tool], tool_choice={"type": "allowed_tools", "mode": "auto", "tools": [tool]})
