"""Priorities, preemption and hang-ups, over real sockets. Both servers have two slots; `stepped` has a fake clock."""

import asyncio

import pytest
from checkpoints import save_tiny_model
from in_process import STEP_S, stepped_server
from serving import events, hang_up

from headway import EngineConfig


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=2048)


@pytest.fixture
async def stepped(model, caplog):
    async with stepped_server(EngineConfig(model, max_num_seqs=2)) as it:
        yield it
    assert not any(record.exc_info for record in caplog.get_records("call"))


@pytest.fixture
async def blockers(stepped):
    tasks = [stepped.start(stream=True), stepped.start(stream=False)]
    await stepped.has(running=2, waiting=0)
    yield tasks
    await hang_up(*tasks)


@pytest.mark.parametrize(
    ("body", "header", "applied"),
    [
        ({}, None, 0),
        ({"priority": -(2**31)}, None, -(2**31)),
        ({"scheduling_params": {"priority": 4}}, None, 4),
        ({"priority": 4, "scheduling_params": {"priority": 4}}, None, 4),
        ({"service_tier": "flex"}, None, 10),
        ({"service_tier": "priority"}, None, -10),
        ({"service_tier": "flex", "priority": 0}, None, 0),
        ({"priority": 4}, "-2", -2),
    ],
)
def test_priority_that_applies(server, body, header, applied):
    reply = server.complete({"X-Vllm-Priority": header} if header else None, max_tokens=1, **body)
    assert reply.json()["scheduling"]["priority"] == int(reply.headers["X-Headway-Priority"]) == applied


async def test_urgent_request_does_not_wait_for_a_slot(stepped, blockers):
    before = await stepped.metric("num_preemptions_total")
    reply = await stepped.start(max_tokens=3, priority=-1)
    assert reply.status_code == 200
    assert not any(task.done() for task in blockers)
    assert await stepped.metric("num_preemptions_total") == before + 1


async def test_waiting_requests_start_by_priority_then_arrival(stepped, blockers):
    order, waiting = [], []
    for index, priority in enumerate([5, 1, 5, 0, 1]):
        waiting.append(stepped.start(max_tokens=4, priority=priority))
        waiting[-1].add_done_callback(lambda _, index=index: order.append(index))
        await stepped.has(running=2, waiting=index + 1)
    await hang_up(blockers[0])
    await asyncio.wait(waiting)
    assert order == [3, 1, 4, 0, 2]


async def test_preempted_request_gets_the_text_and_logprobs_of_a_lone_run(stepped):
    request = {"prompt": "Once upon a time", "max_tokens": 150, "temperature": 0.9, "seed": 7, "logprobs": 2}
    alone = (await stepped.start(**request)).json()
    victim = stepped.start(**request)
    await stepped.has(running=1, waiting=0)
    await asyncio.gather(*(stepped.start(max_tokens=20, priority=-1) for _ in range(3)))
    preempted = (await victim).json()
    assert preempted["scheduling"]["preemptions"] >= 1
    assert preempted["choices"] == alone["choices"]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_hanging_up_frees_a_waiting_request(stepped, blockers, stream):
    waiting = stepped.start(stream=stream)
    await stepped.has(running=2, waiting=1)
    await hang_up(waiting)
    await stepped.has(running=2, waiting=0)


async def test_hanging_up_frees_preempted_and_running_requests(stepped, blockers):
    before = await stepped.metric("request_success_total")
    urgent = [stepped.start(priority=-1, stream=True), stepped.start(priority=-1, prompt=[5] * 2000)]
    await stepped.has(running=2, waiting=2)
    await hang_up(*blockers)
    await stepped.has(running=2, waiting=0)
    await hang_up(*urgent)
    await stepped.has(running=0, waiting=0)
    assert await stepped.metric("kv_cache_usage_perc") == 0
    assert await stepped.metric("request_success_total") == before


async def test_hanging_up_on_pipelined_requests_frees_them(stepped):
    body = '{"prompt": "Hi", "max_tokens": 2000, "ignore_eos": true}'
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    before = await stepped.metric("request_success_total")
    _, writer = await asyncio.open_unix_connection(stepped.path)
    writer.write(f"{head}\r\n\r\n{body}".encode() * 2)
    await stepped.has(running=1, waiting=0)
    writer.close()
    await stepped.has(running=0, waiting=0)
    assert await stepped.metric("request_success_total") == before


async def test_metrics_count_one_request(server):
    growth = {
        "prompt_tokens_total": 5,
        "generation_tokens_total": 8,
        "request_success_total": 1,
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_count": 7,
        "request_queue_time_seconds_count": 1,
        "e2e_request_latency_seconds_count": 1,
    }
    await server.has(running=0, waiting=0)
    before = {name: server.metric(name) for name in growth}
    server.complete()
    assert {name: server.metric(name) - before[name] for name in growth} == growth


def test_buffered_stream_says_the_same_and_ends_when_generation_does(server):
    slow = {"buffer_response": True, "ttft_slo_ms": 1e6, "tpot_slo_ms": 1e6}
    plain, paced = (events(server.chat(stream=True, scheduling_params=params)) for params in (None, slow))
    assert [each["choices"] for each in paced] == [each["choices"] for each in plain]
    assert (plain[-1]["scheduling"]["slo_met"], paced[-1]["scheduling"]["slo_met"]) == (None, True)


async def test_buffered_stream_that_is_ahead_yields_to_worse_work(stepped):
    slow = {"buffer_response": True, "tpot_slo_ms": 1e6}
    streams = [stepped.start(stream=True, scheduling_params=slow) for _ in range(2)]
    await stepped.has(running=2, waiting=0)
    bulk = stepped.start(priority=5)
    await stepped.has(running=2, waiting=1)
    await asyncio.sleep(10 * STEP_S)
    first, *_, last = (await stepped.http.get("/scheduler/requests")).json()["data"]
    assert (first["priority"], last["reason"]) == (5, "ahead_of_reader")
    await hang_up(bulk, *streams)
