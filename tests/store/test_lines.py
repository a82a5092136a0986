import asyncio
import random
import time

import pytest
from databases import open_store
from sqlalchemy import update

from headway.errors import NotFoundError
from headway.store import batches, files, lines, space, tables, usage, workers
from headway.store.database import Store
from headway.store.usage import Usage


def result(number, text=None, succeeded=True):
    return lines.LineResult(number, text or b"%d\n" % number, succeeded, Usage(1, 5, 2, 3) if succeeded else Usage())


async def lease(store, batch, worker, count, max_bytes=10**6):
    return [row.number for row in await store.write(lines.lease, batch, worker, count, max_bytes)]


async def content(store, file_id):
    return b"".join([piece async for piece in files.content_of(store, await store.read(files.find, file_id, None))])


async def test_lines_are_leased_by_their_own_priority_or_else_the_batchs(store, queued):
    batch = await queued([None, 20, -1, None, 5], priority=10)
    assert await lease(store, batch, "a", 3) == [3, 5, 1]
    batch = await store.write(batches.reprioritise, batch.id, None, 30)
    assert await lease(store, batch, "b", 9) == [2, 4]
    assert await lease(store, batch, "a", 9) == []


async def test_a_lease_ends_with_the_line_that_passes_its_bytes(store, queued):
    batch = await queued([None] * 9)
    assert await lease(store, batch, "a", 9, max_bytes=25) == [1, 2, 3]
    assert await lease(store, batch, "a", 9, max_bytes=1) == [4]


async def test_lines_return_when_their_server_lets_go_leaves_or_falls_silent(store, queued):
    batch = await queued([None] * 4)
    assert await lease(store, batch, "a", 4) == [1, 2, 3, 4]
    await store.write(lines.release_all_but, "a", {(batch.id, 1), (batch.id, 3), (batch.id, 4)})
    await store.write(workers.remove_silent)
    assert await lease(store, batch, "b", 4) == [2]
    silence = update(tables.workers).where(tables.workers.c.id == "a").values(seen_at=time.time() - 60)
    await store.write(lambda db: db.execute(silence))
    await store.write(workers.remove_silent)
    assert await lease(store, batch, "b", 4) == [1, 3, 4]
    await store.write(workers.leave, "b")
    assert await lease(store, batch, "validator", 4) == [1, 2, 3, 4]


async def test_only_a_lines_first_result_counts(store, queued):
    batch = await queued([None] * 3)
    await store.write(lines.save_results, {batch.id: [result(3), result(2, succeeded=False)]})
    await store.write(lines.save_results, {batch.id: [result(3, b"again\n"), result(2, b"again\n")]})
    assert await store.write(batches.close, batch.id) is None
    await store.write(lines.save_results, {batch.id: [result(1)]})
    assert (await store.read(batches.find, batch.id, None)).status == "finalizing"
    with pytest.raises(NotFoundError):
        await content(store, batch.output_file_id)
    batch = await store.write(batches.close, batch.id)
    assert (batch.status, batch.completed, batch.failed, batch.output_tokens) == ("completed", 2, 1, 6)
    assert [await content(store, id) for id in (batch.output_file_id, batch.error_file_id)] == [b"1\n3\n", b"2\n"]
    (row,), _ = await store.read(usage.between, "team", usage.EPOCH, usage.EPOCH.max, 0, 10)
    assert (row.requests, row.prompt_tokens, row.cached_tokens, row.output_tokens) == (2, 10, 4, 6)
    assert await store.read(space.used_bytes) == 4 * space.ROW_BYTES + 6


async def test_servers_that_work_at_once_never_hold_the_same_line(store, queued, database_url):
    batch, taken = await queued([None] * 200), []

    async def work(own_store, worker):
        sizes = random.Random(worker)
        while numbers := await lease(own_store, batch, worker, sizes.randint(1, 20)):
            taken.extend(numbers)
            await own_store.write(lines.save_results, {batch.id: [*map(result, numbers)]})

    with open_store(database_url) as other:
        await asyncio.gather(work(store, "a"), work(other, "b"), work(other, "validator"))
    assert sorted(taken) == list(range(1, 201))
    batch = await store.write(batches.close, batch.id)
    assert await content(store, batch.output_file_id) == b"".join(b"%d\n" % number for number in range(1, 201))


async def test_a_server_that_has_lost_a_validation_can_change_nothing(store, queued):
    batch = await queued([None])
    with pytest.raises(NotFoundError):
        await store.write(lines.add, batch.id, "validator", [lines.NewLine(2, None, b"", 1, 1, "id", "c", b"")])
    assert not await store.write(lines.discard_some, batch.id, None)
    assert await lease(store, batch, "a", 9) == [1]


async def test_the_estimated_end_follows_the_recent_rate(store, queued, monkeypatch):
    batch = await queued([None] * 100)
    assert batches.estimated_end_at(batch) is None
    now = batch.in_progress_at
    monkeypatch.setattr(time, "time", lambda: now)
    for number in range(1, 41):
        now += 2
        await store.write(lines.save_results, {batch.id: [result(number)]})
    batch = await store.read(batches.find, batch.id, None)
    assert batches.estimated_end_at(batch) - now == pytest.approx(120, abs=3)
    now += 3600
    assert batches.estimated_end_at(batch) is None


async def test_a_batch_is_forgotten_only_long_after_its_end(store, queued, monkeypatch):
    ended, running = await queued([None]), await queued([None])
    await store.write(lines.save_results, {ended.id: [result(1)]})
    await store.write(batches.close, ended.id)
    for days, left in ((89, [running.id, ended.id]), (91, [running.id])):
        monkeypatch.setattr(time, "time", lambda days=days: ended.created_at + days * 86_400)
        await store.write(batches.forget_old)
        assert [batch.id for batch in (await store.read(batches.page, None, None, 9)).records] == left


async def test_servers_that_save_several_keys_results_at_once_dont_deadlock(store, queued, database_url):
    ids = [(await queued([None] * 15, owner=owner)).id for owner in ("ann", "bob", "bob", "ann")]
    with open_store(database_url) as other:
        for number in range(1, 16):
            halves = ({id: [result(number)] for id in half} for half in (ids[:2], ids[2:]))
            await asyncio.gather(*map(Store.write, (store, other), [lines.save_results] * 2, halves))
    rows, _ = await store.read(usage.between, None, usage.EPOCH, usage.EPOCH.max, 0, 10)
    assert sum(row.requests for row in rows) == 60
