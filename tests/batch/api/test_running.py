"""Batches from their creation to their end, with a worker on the test's event loop."""

import asyncio
import codecs
import json
import random
import re
import shutil
import time
from collections import Counter

import openai
import pytest
import torch
from batch_jobs import endless, jsonl, line, until
from checkpoints import save_tiny_model
from databases import open_store
from random_adapters import adapt
from sqlalchemy import func, select
from transformers import AutoModelForCausalLM

from headway.batch import lines as line_format
from headway.batch import reader
from headway.batch.worker import validation
from headway.store import lines, tables

MESSAGES = [{"role": "user", "content": "hello there"}]


def text_of(result):
    return result["response"]["body"]["choices"][0]["text"]


def queued_lines(store):
    return store.read(lambda db: db.scalar(select(func.count()).select_from(tables.batch_lines)))


async def test_a_batch_gives_each_line_what_a_direct_request_gets(start_server, store):
    requests = [line(f"é\0{number}", temperature=1, seed=number) for number in range(30)]
    async with (await start_server(store)).working("ann") as ann:
        batch = await ann.run([*requests, line("bad", model="other")], output_expires_after={"seconds": 3600})
        openai.types.Batch.model_validate(batch.to_dict())
        assert (batch.status, batch.request_counts.to_dict()) == (
            "completed",
            {"total": 31, "completed": 30, "failed": 1},
        )
        assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
        results, (failure,) = await ann.read(batch.output_file_id), await ann.read(batch.error_file_id)
        direct = await asyncio.gather(*(ann.openai.completions.create(model="tiny", **e["body"]) for e in requests))
        output = await ann.files.retrieve(batch.output_file_id)
    assert [(each["custom_id"], text_of(each)) for each in results] == [
        (request["custom_id"], reply.choices[0].text) for request, reply in zip(requests, direct, strict=True)
    ]
    assert batch.usage.total_tokens == sum(reply.usage.total_tokens for reply in direct)
    assert (failure["custom_id"], failure["response"]["status_code"], failure["error"]["line"]) == ("bad", 404, 31)
    assert (output.purpose, output.expires_at - output.created_at) == ("batch_output", 3600)
    assert await queued_lines(store) == 0


async def test_it_takes_chats_and_responses_and_not_its_own_output(ann):
    for url, body, kind in (
        ("/v1/chat/completions", {"messages": MESSAGES, "max_tokens": 3}, "chat.completion"),
        ("/v1/responses", {"input": MESSAGES, "max_output_tokens": 3}, "response"),
    ):
        batch = await ann.run([line("a", url, temperature=0, **body)], endpoint=url)
        (result,) = await ann.read(batch.output_file_id)
        assert (result["response"]["body"]["object"], batch.usage.output_tokens, batch.error_file_id) == (kind, 3, None)
    with pytest.raises(openai.BadRequestError, match="purpose is 'batch_output'"):
        await ann.batches.create(input_file_id=batch.output_file_id, endpoint=url, completion_window="24h")
    with pytest.raises(openai.BadRequestError, match="its status is completed"):
        await ann.batches.cancel(batch.id)


async def test_a_file_may_be_saved_in_any_of_the_usual_ways(ann):
    text = "".join(json.dumps(line(name), ensure_ascii=False) + "\n" for name in ("naïve", "a\u2028b"))
    variants = [text.encode(), codecs.BOM_UTF8 + text.encode(), text.encode("utf-16"), text.encode("utf-16-be")]
    variants += [text.replace("\n", ending).encode() for ending in ("\r\n", "\r", "\n \n\n")] + [text[:-1].encode()]
    answers = []
    for batch in await asyncio.gather(*map(ann.run, variants)):
        answers.append([(each["custom_id"], text_of(each)) for each in await ann.read(batch.output_file_id)])
    assert [name for name, _ in answers[0]] == ["naïve", "a\u2028b"]
    assert answers == [answers[0]] * len(variants)


async def test_malformed_lines_fail_the_batch_by_number_and_cause_before_any_runs(start_server, store, monkeypatch):
    monkeypatch.setattr(validation, "LINES_IN_A_WRITE", 2)
    monkeypatch.setattr(lines, "LINES_IN_A_SLICE", 2)
    for module in (reader, line_format):
        monkeypatch.setattr(module, "MAX_LINE_CHARACTERS", 500)
    others = [line(0), line("chat", "/v1/chat/completions"), line("s", stream=True), line("long", prompt="x" * 20_000)]
    content = jsonl(map(line, range(5))) + b"\n{oops\n" + jsonl(others) + b'{"custom_id": "l", "x": "\xe9"}\n'
    async with (await start_server(store)).working("ann") as ann:
        batch = await ann.run(content)
        assert (await ann.http.get("/usage")).json()["data"] == []
    assert (batch.status, batch.output_file_id, batch.error_file_id) == ("failed", None, None)
    codes = ["invalid_json", "duplicate_custom_id", "mismatched_url", "invalid_body"]
    codes += ["line_too_long", "invalid_encoding"]
    assert [(error.line, error.code) for error in batch.errors.data] == list(enumerate(codes, start=7))
    assert await queued_lines(store) == 0


async def test_a_file_that_is_wrong_as_a_whole_says_why(ann, monkeypatch):
    monkeypatch.setattr(validation, "MAX_LINES", 150)
    for content, cause, count in (
        (b"\n \n", "no requests", 1),
        (jsonl([line("a", model="gpt-4o-mini")]), "No line is for this server's model, 'tiny'", 1),
        (b"x\n" * 151, "more than 150 lines", 1),
        (b"x\n" * 150, "Not valid JSON", validation.MAX_ERRORS),
        (jsonl([line("a")]).decode().encode("utf-16")[:-1] + b"\xd8x", "begins as UTF-16", 1),
    ):
        errors = (await ann.run(content)).errors.data
        assert (cause in errors[0].message, len(errors)) == (True, count), errors[0]


async def test_deleting_the_input_file_doesnt_stop_its_batch(start_server, store):
    server = await start_server(store)
    batch = await server.client("ann").submit([line("a")])
    await server.client("ann").files.delete(batch.input_file_id)
    async with server.working("ann") as ann:
        assert (await ann.wait(batch)).request_counts.completed == 1


async def test_only_a_window_is_in_the_engine_and_a_new_priority_reaches_it(ann):
    batch = await ann.submit([*map(endless, range(50)), endless("own", priority=7)])
    entries = await ann.until_in_engine(batch, lambda entries: len(entries) >= 8)
    assert Counter(entry["priority"] for entry in entries) == {7: 1, 10: 7}
    pending = r'headway:batch_pending_lines\{model_name="tiny",priority="(\d+)"\} 51'
    assert re.findall(pending, (await ann.http.get("/metrics")).text) == ["10"]
    await ann.http.patch(f"/v1/batches/{batch.id}", json={"priority": 3})
    await ann.until_in_engine(batch, lambda entries: Counter(entry["priority"] for entry in entries) == {7: 1, 3: 7})
    await ann.http.delete("/scheduler/requests", params={"request_id": batch.id})
    await ann.until_in_engine(batch, lambda entries: [entry["priority"] for entry in entries] == [3] * 8)
    assert (await ann.batches.retrieve(batch.id)).estimated_end_at > time.time() - 1


async def test_a_keys_best_priority_clamps_its_lines_and_its_queue_time_doesnt_fail_them(ann, server):
    bob = server.client("bob")
    batch = await bob.run([line("a", priority=-9), line("b") | {"priority": 6}, line("c"), line("d", priority=2**40)])
    results = await bob.read(batch.output_file_id)
    assert [each["response"]["body"]["scheduling"]["priority"] for each in results] == [5, 6, 10]
    assert "priority" in (await bob.read(batch.error_file_id))[0]["error"]["message"]


async def test_a_new_batch_gets_its_keys_share_of_the_window(ann, server):
    bob = server.client("bob")
    first = await bob.submit([line(number, max_tokens=20, ignore_eos=True) for number in range(3000)])
    await bob.until_in_engine(first, lambda entries: len(entries) == 8)
    second = await ann.submit([*map(endless, range(50))])
    await ann.until_in_engine(second, lambda entries: len(entries) == 6)
    await bob.until_in_engine(first, lambda entries: len(entries) == 2)


async def test_lines_that_begin_alike_run_together(start_server, sqlite):
    rng = random.Random(0)
    documents = [[rng.randrange(2, 300) for _ in range(64)] for _ in range(12)]
    requests = [line(f"{n}.{turn}", prompt=[*each, turn]) for turn in range(2, 6) for n, each in enumerate(documents)]
    server = await start_server(sqlite, max_num_seqs=2, max_model_len=128, kv_cache_memory_bytes=100_000)
    assert server.model.engine.info.cached_tokens < 6 * 64
    async with server.working("ann") as ann:
        assert (await ann.run(requests)).usage.input_tokens_details.cached_tokens == 12 * 3 * 64


async def test_a_small_queue_or_none_only_narrows_the_window(start_server, sqlite):
    async with (await start_server(sqlite, max_num_queued_reqs=0, scheduling_policy="fcfs")).working("ann") as ann:
        batch = await ann.run([*map(line, range(20))])
    assert (batch.priority, batch.request_counts.completed) == (0, 20)


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
async def test_a_batch_that_is_cut_short_keeps_its_answers(start_server, store, ending, monkeypatch):
    async with (await start_server(store)).working("ann") as ann:
        batch = await ann.submit([line("quick", priority=0), *map(endless, range(300))])
        await ann.wait(batch, lambda batch: batch.request_counts.completed)
        if ending == "cancelled":
            assert (await ann.batches.cancel(batch.id)).status == "cancelling"
            await ann.batches.cancel(batch.id)
        else:
            monkeypatch.setattr(time, "time", lambda: batch.expires_at)
        batch = await ann.wait(batch)
        assert (batch.status, bool(getattr(batch, f"{ending}_at")), await ann.in_engine(batch)) == (ending, True, [])
        assert [each["custom_id"] for each in await ann.read(batch.output_file_id)] == ["quick"]
        errors = [(each["custom_id"], each["error"]["code"]) for each in await ann.read(batch.error_file_id)]
    assert errors == [(str(number), f"batch_{ending}") for number in range(300)]


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_a_validation_that_was_interrupted_leaves_nothing_behind(start_server, store, monkeypatch, is_cancelled):
    server, stuck = await start_server(store), asyncio.Event()

    async def stop_after_queueing(self, file, queue=validation.Validation._queue_lines_of):
        await queue(self, file)
        stuck.set()
        await asyncio.Future()

    with monkeypatch.context() as patched:
        patched.setattr(validation.Validation, "_queue_lines_of", stop_after_queueing)
        async with server.working("ann") as ann:
            batch = await ann.submit([*map(line, range(5))])
            await asyncio.wait_for(stuck.wait(), 60)
    if is_cancelled:
        await ann.batches.cancel(batch.id)
    async with server.working():
        batch = await ann.wait(batch)
    expected = ("cancelled", 0) if is_cancelled else ("completed", 5)
    assert (batch.status, batch.request_counts.completed) == expected
    assert (batch.request_counts.failed, await queued_lines(store)) == (0, 0)


async def test_a_line_that_runs_again_has_the_same_seed(server):
    async def seeds():
        async with server.working("ann") as ann:
            await ann.until_in_engine(batch, lambda entries: len(entries) == 3)
            return sorted(request.submission.params.seed for request in server.model.engine.requests)

    batch = await server.client("ann").submit([endless("a"), endless("b", seed=-1), endless("c", seed=7)])
    first = await seeds()
    assert (first[0], len(set(first))) == (7, 3)
    assert await seeds() == first


async def test_a_batch_waits_for_its_own_model(start_server, sqlite, long_model, tmp_path):
    batch = await (await start_server(sqlite)).client("ann").submit([line("a")])
    retrained = save_tiny_model(tmp_path / "other", dtype=torch.float16)
    for settings in ({"model": retrained}, {"quantization": "int8"}, {"served_model_name": "other"}):
        async with (await start_server(sqlite, **settings)).working("ann") as ann:
            await ann.run([line("b")])  # by then, the older one has been passed over
            waiting = await ann.batches.retrieve(batch.id)
        assert (waiting.status, waiting.waiting_for.startswith("A server of tiny (weights ")) == ("validating", True)


async def test_a_servers_model_is_the_one_that_it_loaded(start_server, sqlite, long_model, tmp_path):
    folder = shutil.copytree(long_model, tmp_path / "copy")
    batch = await (await start_server(sqlite)).client("ann").submit([line("a")])
    server = await start_server(sqlite, model=str(folder))
    async with server.working("ann") as ann:
        assert (await ann.wait(batch)).status == "completed"
    (folder / "model.safetensors").unlink()
    assert (await ann.submit([line("b")])).waiting_for is None


async def test_a_batch_waits_for_its_adapters(start_server, sqlite, long_model, tmp_path):
    server = await start_server(sqlite, **adapt(AutoModelForCausalLM.from_pretrained(long_model), tmp_path / "lora"))
    batch, plain = [await server.client("ann").submit([line("a", model=name)]) for name in ("own", "tiny")]
    server.model.engine.unload_lora("own")
    async with server.working("ann") as ann:
        assert (await ann.wait(plain)).request_counts.completed == 1
        await ann.wait(batch, lambda batch: batch.waiting_for == "A server with the LoRA adapter own.")
        await server.model.engine.load_lora("own", tmp_path / "lora")
        assert (await ann.wait(batch)).request_counts.completed == 1


async def test_the_window_counts_choices(ann):
    batch = await ann.submit([endless(number, prompt=["a", "b"], n=3) for number in range(20)])
    await ann.until_in_engine(batch)
    await ann.run([line("a")], priority=0)  # several rounds later
    assert len(await ann.in_engine(batch)) == 12


async def test_a_batch_whose_lines_dont_fit_the_store_fails_and_pauses_no_other(start_server, tmp_path):
    with open_store(f"sqlite:///{tmp_path}/headway.db", max_bytes=150_000) as store:
        async with (await start_server(store)).working("ann") as ann:
            assert (await ann.run([*map(line, range(400))])).errors.data[0].code == "store_full"
            assert "4096 characters" in (await ann.run([line("x" * 4097, prompt="a")])).errors.data[0].message
            assert (await ann.run([line("a")])).status == "completed"


async def test_a_full_disk_pauses_a_batch_until_there_is_room(ann, monkeypatch, tmp_path):
    batch = await ann.submit([*map(endless, range(8)), *(line(f"later{n}", priority=11) for n in range(5))])
    await ann.until_in_engine(batch, lambda entries: len(entries) == 8)
    full = shutil.disk_usage(tmp_path)._replace(free=0)
    with monkeypatch.context() as patched:
        patched.setattr(shutil, "disk_usage", lambda _: full)
        await ann.wait(batch, lambda batch: batch.waiting_for == "Room in the store, which is full.")
        await ann.until_in_engine(batch, lambda entries: len(entries) == 4)  # those that had started
        assert (await ann.http.post("/v1/completions", json=line("a")["body"])).status_code == 200
    await ann.until_in_engine(batch, lambda entries: len(entries) == 8)


async def test_a_validation_that_fails_here_is_left_to_another_server(server, start_server, sqlite, monkeypatch):
    async def fail_on_the_first(self, copy, download=validation.Validation._download_to):
        if self._model is server.model:
            has_failed.set()
            raise OSError(28, "No space left on device")
        await download(self, copy)

    has_failed, healthy = asyncio.Event(), await start_server(sqlite)
    monkeypatch.setattr(validation.Validation, "_download_to", fail_on_the_first)
    async with server.working("ann") as ann:
        batch = await ann.submit([line("a")])
        await asyncio.wait_for(has_failed.wait(), 60)
        async with healthy.working():
            assert (await ann.wait(batch)).status == "completed"


async def test_a_batch_outlasts_its_database_going_down(start_server, postgres):
    async def is_down():
        return 'headway:store_up{model_name="tiny"} 0' in (await ann.http.get("/metrics")).text

    with open_store(postgres.new_database()) as store:
        async with (await start_server(store)).working("ann") as ann:
            batch = await ann.submit([*(endless(number, priority=0) for number in range(8)), *map(line, range(8, 20))])
            await ann.until_in_engine(batch, lambda entries: len(entries) == 8)
            await asyncio.to_thread(postgres.stop)
            try:
                await until(is_down)
                # These lines now end, and their results have to wait.
                assert (await ann.http.delete("/scheduler/requests", params={"request_id": batch.id})).json()[
                    "count"
                ] == 8
                assert (await ann.http.post("/v1/completions", json=line("a")["body"])).status_code == 200
            finally:
                await asyncio.to_thread(postgres.start)
            batch = await ann.wait(batch)
            results = await ann.read(batch.error_file_id) + await ann.read(batch.output_file_id)
    assert [each["custom_id"] for each in results] == [*map(str, range(20))]
    assert batch.request_counts.failed == 8
