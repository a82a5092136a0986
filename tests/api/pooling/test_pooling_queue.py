"""A request of many inputs in the queue, on a fake clock."""

import asyncio
import math
import re
from functools import partial

import pytest
from in_process import SteppedEngine, stepped_engine, stepped_server, until

from headway import EngineConfig, InvalidRequestError, OverloadedError, SchedulingParams
from headway.engine.process.engine_process import EngineCrash
from headway.engine.process.messages import AddChoices, StepReport

MANY = [f"text {number}" for number in range(2048)]


@pytest.fixture
def config(embedder_folder, monkeypatch):
    """Nothing goes to the executor's threads, beside which the clock would run on."""
    monkeypatch.setattr("headway.priority_executor.INLINE_SIZE", math.inf)
    monkeypatch.setattr("headway.api.http.bodies.MAX_BYTES_ON_THE_LOOP", math.inf)
    return partial(EngineConfig, embedder_folder, num_threads=1)


async def test_query_overtakes_2048_inputs_which_can_be_listed_moved_and_cancelled(config):
    async with stepped_server(config(max_num_seqs=8)) as server:

        async def listed(**params):
            return (await server.http.get("/scheduler/requests", params=params)).json()

        async def has_begun():
            return await server.metric("request_success_total") > 0

        def embed(given, priority):
            return server.http.post("/v1/embeddings", json={"input": given, "priority": priority})

        flood = asyncio.create_task(embed(MANY, 10))
        await until(has_begun)
        done_before = await server.metric("request_success_total")
        assert (await embed("a query", 0)).json()["scheduling"]["priority"] == 0
        done_meanwhile = await server.metric("request_success_total") - done_before
        assert done_meanwhile <= 3 * 8  # the steps before, with and after it

        page = await listed(offset=1000, limit=1)
        (entry,) = page["data"]
        assert (page["total"] > 1900, entry["index"] > 1000, entry["state"]) == (True, True, "waiting")
        await server.http.patch(f"/scheduler/requests/{entry['id']}", json={"priority": -1})
        late = asyncio.create_task(embed("another query", 0))
        await until(lambda: _is_last(listed, priority=0))
        await server.http.delete(f"/scheduler/requests/{entry['id']}")
        assert [(await each).status_code for each in (flood, late)] == [410, 200]
        await server.has(running=0, waiting=0)


async def _is_last(listed, priority):
    total = (await listed(limit=1))["total"]
    return priority in [each["priority"] for each in (await listed(offset=total - 100, limit=200))["data"]]


async def test_inputs_of_the_step_under_way_count_as_running(config):
    async with stepped_server(config(max_num_seqs=8)) as server:
        reply = asyncio.create_task(server.http.post("/v1/embeddings", json={"input": MANY[:20]}))
        await server.has(running=8, waiting=4)
        metrics = (await server.http.get("/metrics")).text
        assert re.search(r'^headway:num_requests_running.*priority="0"} 8', metrics, re.MULTILINE)
        await reply
        await server.has(running=0, waiting=0)


async def test_request_that_could_never_be_queued_is_told_which_field_to_split(config):
    async with stepped_engine(config(max_num_seqs=2, max_num_queued_reqs=3)) as engine:
        assert len(await engine.embed(MANY[:5])) == 5
        with pytest.raises(InvalidRequestError, match="--max-num-queued-reqs") as refusal:
            await engine.score("a", MANY[:5])
        assert refusal.value.param == "documents"


async def test_crash_replays_only_the_inputs_without_a_result(config, monkeypatch):
    sent, reports, receive, send = [], [], SteppedEngine.receive, SteppedEngine.send

    async def crash_once(self):
        if isinstance(message := await receive(self), StepReport) and message.pooled:
            reports.append(message)
            if len(reports) == 3:
                sent.clear()
                raise EngineCrash("Gone.", frozenset(each.request_id for each in message.pooled))
        return message

    def note(self, message):
        if isinstance(message, AddChoices):
            sent.extend(each.request_id for each in message.choices)
        send(self, message)

    monkeypatch.setattr(SteppedEngine, "receive", crash_once)
    monkeypatch.setattr(SteppedEngine, "send", note)
    async with stepped_engine(config(max_num_seqs=8)) as engine:
        outputs = await engine.embed(MANY[:100])
        answered = [each.request_id for report in reports[:2] for each in report.pooled]
        assert sorted(answered + sent) == list(range(100))
        assert outputs == await engine.embed(MANY[:100])


async def test_request_that_is_dropped_while_it_is_being_sent_leaves_nothing_behind(config, monkeypatch):
    sent, send = [], SteppedEngine.send

    def cancel_at_the_second(self, message):
        send(self, message)
        if isinstance(message, AddChoices):
            sent.append(message)
            if len(sent) == 2:
                flood.cancel()

    monkeypatch.setattr(SteppedEngine, "send", cancel_at_the_second)
    async with stepped_engine(config(max_num_seqs=1)) as engine:
        await asyncio.wait([flood := asyncio.create_task(engine.embed(MANY[:500]))])
        assert len(await engine.embed("a", priority=1)) == 1
        assert sum(len(each.choices) for each in sent) < 200
        assert (engine.load().waiting, engine.expected_wait_s(0, sent[0].choices[0].tenant)) == (0, 0)


async def test_max_queue_ms_refuses_a_request_that_doesnt_start(config):
    async with stepped_engine(config(max_num_seqs=1)) as engine:
        ahead = asyncio.create_task(engine.embed(MANY[:20], priority=-1))
        await asyncio.sleep(0.02)
        with pytest.raises(OverloadedError, match="max_queue_ms"):
            await engine.embed("a", scheduling=SchedulingParams(max_queue_ms=50))
        assert len(await ahead) == 20
