"""GET /usage, and keys' tokens_per_minute."""

import asyncio
import time
from datetime import UTC, datetime

import openai
import pytest
from batch_jobs import endless, line, until

from headway.api.admin import usage
from headway.api.http.keys import Keys
from headway.errors import StartupError, StoreError

PROMPT = list(range(2, 22))


def complete(client, priority=0, **body):
    body = {"prompt": PROMPT, "max_tokens": 5, "extra_body": {"priority": priority, "ignore_eos": True}} | body
    return client.openai.completions.create(model="tiny", **body)


async def rows(client, **params):
    data = (await client.http.get("/usage", params=params)).json()["data"]
    return [tuple(value for name, value in row.items() if name != "day") for row in data]


async def test_usage_is_reported_by_key_and_priority_to_its_owner_and_admins(start_server, store, monkeypatch):
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now)  # in case it is nearly midnight
    server = await start_server(store)
    async with server.working("ann") as ann:
        demoted, ops = server.client("demoted"), server.client("ops")
        await complete(ann)
        assert len([chunk async for chunk in await complete(ann, n=2, stream=True)]) > 1
        await complete(demoted, priority=3)
        await ann.run([line("a", prompt=PROMPT, ignore_eos=True)])
    own = [("ann", 0, 2, 40, 16, 15), ("ann", 10, 1, 20, 16, 4)]
    today = datetime.fromtimestamp(time.time(), UTC).date().isoformat()
    assert await rows(ann) == own
    assert await rows(ops) == [*own, ("demoted", 3, 1, 20, 0, 5)]
    assert (await ann.http.get("/usage")).json()["data"][0]["day"] == today
    assert await rows(ann, start=today, end=today) == own
    assert await rows(ann, end="0001-01-02") == await rows(ann, start="9999-12-31") == []
    for params in ({"start": "yesterday"}, {"start": today, "end": "2020-01-01"}):
        assert (await ann.http.get("/usage", params=params)).json()["error"]["param"] == "start"
    assert "ann" not in (await ann.http.get("/metrics")).text


async def test_usage_counts_once_though_the_store_fails_before_or_after_a_commit(start_server, store, monkeypatch):
    async def fail(*arguments, write=store.write):
        if commits:
            await write(*arguments)
        raise StoreError

    ann = (await start_server(store)).client("ann")
    with monkeypatch.context() as patched:
        patched.setattr(store, "write", fail)
        for commits in (False, True, True):
            await complete(ann)
            assert len(await rows(ann)) == commits
    assert await rows(ann) == [("ann", 0, 3, 60, 32, 15)]


async def test_many_rows_come_in_pages(server, monkeypatch):
    monkeypatch.setattr(usage, "PAGE_SIZE", 2)
    ann = server.client("ann")
    await asyncio.gather(*(complete(ann, priority) for priority in range(3)))
    pages = [(await ann.http.get("/usage", params={"offset": offset})).json() for offset in (0, 2)]
    assert [([row["priority"] for row in page["data"]], page["has_more"]) for page in pages] == [
        ([0, 1], True),
        ([2], False),
    ]


async def test_a_demoted_keys_batches_leave_windows_to_others(ann, server):
    demoted = server.client("demoted")
    await complete(demoted, max_tokens=10)
    for priority in range(1, 5):
        await demoted.until_in_engine(await demoted.submit([*map(endless, range(20))], priority=priority))
    assert (await ann.run([line("a")])).request_counts.completed == 1


async def test_beyond_its_quota_a_key_gets_a_429_until_its_tokens_are_a_minute_old(server, monkeypatch):
    capped = server.client("capped")
    await complete(capped)
    await complete(capped)  # 25 tokens so far, and 9 more, since 16 are cached
    with pytest.raises(openai.RateLimitError, match="tokens_per_minute of 30") as refusal:
        await complete(capped)
    await complete(server.client("ann"))
    assert 'priority="0",reason="rate_limit_exceeded"} 1.0' in (await capped.http.get("/metrics")).text
    wait_s, clock = int(refusal.value.response.headers["Retry-After"]), time.monotonic
    assert 30 < wait_s <= 60
    monkeypatch.setattr(time, "monotonic", lambda: clock() + wait_s)
    server.model.quotas.check(server.keys.named("capped"))


async def test_with_an_over_quota_priority_it_runs_at_the_worse_of_the_two(server):
    async def open_requests():
        return (await demoted.http.get("/scheduler/requests")).json()["data"]

    demoted = server.client("demoted")
    replies = [await complete(demoted, priority, max_tokens=10) for priority in (-1, -1, 25)]
    assert [reply.scheduling["priority"] for reply in replies] == [-1, 20, 25]
    long = asyncio.create_task(complete(demoted, max_tokens=8000))
    (entry,) = await until(open_requests)
    assert (await demoted.http.patch(f"/scheduler/requests/{entry['id']}", json={"priority": 0})).json()[
        "priority"
    ] == 20
    long.cancel()


async def test_a_batch_waits_for_its_keys_quota_and_leaves_the_engine_to_others(ann, server):
    capped = server.client("capped")
    await complete(capped, max_tokens=10)
    batch = await capped.submit([line("a")])
    await capped.wait(batch, lambda batch: batch.status == "in_progress")
    await ann.run([line("b")], priority=50)
    assert (await capped.batches.retrieve(batch.id)).request_counts.to_dict() == {
        "total": 1,
        "completed": 0,
        "failed": 0,
    }


def test_an_over_quota_priority_needs_a_quota(tmp_path):
    (tmp_path / "keys.toml").write_text('keys.a = {key = "a", over_quota_priority = 5}')
    with pytest.raises(StartupError, match="no tokens_per_minute"):
        Keys([], tmp_path / "keys.toml")
