"""The bounded queue and its routes, with API keys on. The server has one slot and two places in its queue.

Tests in which time passes use `stepped`, on a fake clock. The others use `server`, a real process with the same limits.
"""

import asyncio
import logging
import os
import signal

import httpx
import openai
import psutil
import pytest
from checkpoints import save_tiny_model
from faults import STALL, path_with_faults
from in_process import STEP_S, stepped_server, until
from serving import events, eventually, hang_up, serve

from headway import EngineConfig
from headway.api.http.keys import Keys

KEYS = """
[keys.ops]
key = "sk-ops"
admin = true

[keys.web]
key = "sk-web"
priority = -1
best_priority = -2
ttft_slo_ms = 60000

[keys.bulk]
key = "sk-bulk"
priority = 5
best_priority = 3
max_queued_reqs = 1
"""
LIMITS = {"max_num_seqs": 1, "max_num_batched_tokens": 64, "max_num_queued_reqs": 2, "max_num_queued_tokens": 100}
QUEUE = "/scheduler/requests"


def sent_by(name, label=None):
    return {"Authorization": f"Bearer sk-{name}"} | ({"X-Request-Id": label.encode()} if label else {})


@pytest.fixture(scope="module")
def keys_file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("keys") / "keys.toml").write_text(KEYS)
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=8192)


@pytest.fixture(scope="module")
def server(model, keys_file, tmp_path_factory):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in LIMITS.items()]
    flags += ["--engine-timeout-s=10000", "--api-key=sk-plain", f"--api-keys-file={keys_file}"]
    variables = os.environ | {"PYTHONPATH": path_with_faults(tmp_path_factory.mktemp("faults"))}
    with serve(model, *flags, env=variables) as it:
        it.http.headers.update(sent_by("ops"))
        yield it
        assert "Traceback" not in it.log
        assert "sk-" not in it.log


@pytest.fixture
async def stepped(model, keys_file, caplog):
    caplog.set_level(logging.INFO, "headway")
    async with stepped_server(EngineConfig(model, **LIMITS), Keys(["sk-plain"], keys_file), stream_hold_s=1) as it:
        it.http.headers.update(sent_by("ops"))
        yield it
    for record in caplog.get_records("call"):
        assert record.levelno < logging.ERROR
        assert "sk-" not in record.getMessage()


@pytest.fixture
async def enqueue(stepped):
    """Takes the slot at priority 0, and gives a function that adds a request behind it."""
    tasks = [stepped.start(sent_by("ops", "blocker"), max_tokens=8000)]
    await stepped.has(running=1, waiting=0)

    async def enqueue(key="plain", label=None, **body):
        async def has_arrived():
            return task.done() or (label and await listed(stepped, request_id=label))

        tasks.append(task := stepped.start(sent_by(key, label), **{"max_tokens": 2} | body))
        await until(has_arrived)
        return task

    yield enqueue
    await hang_up(*tasks)


async def listed(stepped, key="ops", **query):
    return (await stepped.http.get(QUEUE, params=query, headers=sent_by(key))).json()["data"]


def assert_refused(reply, code, reason):
    error = reply.json()["error"]
    assert (reply.status_code, error["code"], error["type"]) == (429, code, "rate_limit_error")
    assert reason in error["message"]
    assert 1 <= int(reply.headers["Retry-After"]) <= 60


@pytest.mark.parametrize("authorization", [None, "Bearer", "Bearer sk-nobody", "Basic sk-ops", "sk-ops"])
def test_only_health_and_metrics_need_no_key(server, authorization):
    with httpx.Client(base_url=server.url, headers={"Authorization": authorization} if authorization else {}) as http:
        assert [http.get(path).status_code for path in ("/health", "/metrics")] == [200, 200]
        for reply in (http.post("/v1/completions"), http.get("/v1/models"), http.get("/load"), http.delete(QUEUE)):
            assert (reply.status_code, reply.json()["error"]["code"]) == (401, "invalid_api_key")


def test_openai_client_sends_its_key(server):
    assert openai.OpenAI(base_url=f"{server.url}/v1", api_key="sk-plain").models.list().data
    with pytest.raises(openai.AuthenticationError):
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="sk-wrong").models.list()


@pytest.mark.parametrize(
    ("key", "body", "header", "applied"),
    [
        ("bulk", {}, {}, 5),
        ("bulk", {"service_tier": "auto"}, {}, 5),
        ("bulk", {"priority": 4}, {}, 4),
        ("bulk", {"priority": -9}, {}, 3),
        ("bulk", {"service_tier": "priority"}, {}, 3),
        ("bulk", {}, {"X-Vllm-Priority": "-9"}, 3),
        ("web", {"priority": 0}, {}, 0),
        ("plain", {"priority": -9}, {}, -9),
    ],
)
def test_key_sets_the_default_priority_and_clamps_every_claim(server, key, body, header, applied):
    assert server.complete(sent_by(key) | header, max_tokens=1, **body).json()["scheduling"]["priority"] == applied


async def test_key_sets_default_targets(stepped):
    bodies = ("plain", {}), ("web", {}), ("web", {"ttft_slo_ms": 0.001})
    replies = [await stepped.start(sent_by(key), max_tokens=8, scheduling_params=params) for key, params in bodies]
    assert [reply.json()["scheduling"]["slo_met"] for reply in replies] == [None, True, False]


async def test_full_queue_refuses_or_displaces(stepped, enqueue):
    older, newer = await enqueue(label="older", priority=2), await enqueue(label="newer", priority=2)
    # It would be a 400, had it been tokenized.
    assert_refused(await (await enqueue(priority=2, prompt="a " * 9000)), "queue_full", "--max-num-queued-reqs")
    hopeless = {"ttft_slo_ms": 20}
    assert_refused(
        await (await enqueue(priority=2, prompt=[5] * 90, scheduling_params=hopeless)), "queue_full", "limit"
    )
    assert (await (await enqueue(priority=-1, prompt=[10**7]))).status_code == 400
    assert [each["request_id"] for each in await listed(stepped)] == ["blocker", "older", "newer"]
    better = await enqueue(label="better", priority=1)
    assert_refused(await newer, "queue_full", "displaced")
    await stepped.http.delete(QUEUE, params={"request_id": "blocker"})
    assert [(await each).status_code for each in (better, older)] == [200, 200]


async def test_tokens_and_keys_have_limits_of_their_own(enqueue):
    assert_refused(await (await enqueue(priority=1, prompt=[5] * 101)), "queue_full", "--max-num-queued-tokens")
    await enqueue("bulk", "first")
    assert_refused(await (await enqueue("bulk")), "queue_full", "this API key's")


async def test_each_choice_takes_a_place_and_they_are_displaced_together(stepped, enqueue):
    assert_refused(await (await enqueue(priority=1, n=3)), "queue_full", "--max-num-queued-reqs")
    assert_refused(await (await enqueue("bulk", n=2)), "queue_full", "this API key's")
    pair = await enqueue(label="pair", priority=2, n=2)
    await enqueue(label="better", priority=1)
    assert_refused(await pair, "queue_full", "displaced")
    await stepped.has(running=1, waiting=1)


async def test_request_with_a_choice_running_is_not_turned_away_but_its_others_count_as_queued(stepped):
    pair = stepped.start(sent_by("bulk"), n=2, max_tokens=8000, scheduling_params={"max_queue_ms": 400})
    await stepped.has(running=1, waiting=1)
    assert_refused(await stepped.start(sent_by("bulk")), "queue_full", "this API key's")
    assert_refused(await stepped.start(priority=1, n=2), "queue_full", "--max-num-queued-reqs")
    await asyncio.sleep(0.5)
    assert (await listed(stepped))[1]["age_ms"] > 500
    await hang_up(pair)


@pytest.mark.parametrize(
    ("body", "limit"), [({"n": 4}, "--max-num-queued-reqs"), ({"n": 2, "prompt": [5] * 51}, "--max-num-queued-tokens")]
)
def test_request_too_large_for_an_empty_queue_is_not_told_to_retry(server, body, limit):
    reply = server.complete(**body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "n")
    assert limit in reply.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_max_queue_ms_refuses_only_a_request_that_has_not_started(stepped, enqueue, stream):
    late = await enqueue(priority=1, stream=stream, scheduling_params={"max_queue_ms": 50})
    assert_refused(await late, "queue_timeout", "max_queue_ms of 50")
    started = await enqueue(label="started", priority=-1, max_tokens=100, scheduling_params={"max_queue_ms": 400})
    await asyncio.sleep(10 * STEP_S)
    await stepped.start(sent_by("ops"), priority=-2, max_tokens=60)
    assert (await started).json()["scheduling"]["preemptions"] == 1


async def test_stream_that_waits_past_the_hold_gets_keep_alives_and_then_its_outcome(stepped, enqueue):
    served = await enqueue(label="served", priority=1, stream=True)
    refused = await (await enqueue(label="refused", priority=1, stream=True, scheduling_params={"max_queue_ms": 2700}))
    assert refused.text.startswith(": keep-alive\n\n" * 2)
    assert (refused.headers["X-Headway-Priority"], "X-Headway-Queue-Ms" in refused.headers) == ("1", False)
    assert [each["error"]["code"] for each in events(refused)] == ["queue_timeout"]
    await stepped.http.delete(QUEUE, params={"request_id": "blocker"})
    assert events(await served)[-1]["scheduling"]["queue_ms"] > 2700


async def test_listing_is_in_rank_order_paged_and_private(stepped, enqueue):
    await enqueue("bulk", "job", prompt="a secret")
    await enqueue("plain", "<chat>", priority=1, scheduling_params={"ttft_slo_ms": 100_000})
    everyone = await stepped.http.get(QUEUE)
    assert "secret" not in everyone.text
    columns = "position", "key", "priority", "state", "reason"
    assert [[each[name] for name in columns] for each in await listed(stepped)] == [
        [0, "ops", 0, "running", None],
        [1, "api-key-1", 1, "waiting", "slots"],
        [2, "bulk", 5, "waiting", "slots"],
    ]
    page = (await stepped.http.get(QUEUE, params={"offset": 1, "limit": 1})).json()
    (second,) = page["data"]
    assert (second["request_id"], page["total"], page["has_more"]) == ("<chat>", 3, True)
    assert 0 < second["due_in_ms"] < 100_000
    assert (await stepped.http.get(f"{QUEUE}/{second['id']}")).json()["position"] == 1
    for view in (listed(stepped, "bulk"), listed(stepped, request_id="job"), listed(stepped, offset=2)):
        assert [(each["request_id"], each["position"]) for each in await view] == [("job", 2)]

    bulk = sent_by("bulk")
    assert (await stepped.http.delete(f"{QUEUE}/{second['id']}", headers=bulk)).status_code == 404
    assert (await stepped.http.delete(QUEUE, params={"key": "ops"}, headers=bulk)).status_code == 403
    assert (await stepped.http.delete(QUEUE, params={"request_id": "blocker"}, headers=bulk)).json()["count"] == 0
    assert (await stepped.http.delete(QUEUE, params={"key": "bulk"})).json()["count"] == 1


async def test_reprioritising_is_clamped_and_takes_effect(stepped, enqueue):
    job = await enqueue("bulk", "job")
    (entry,) = await listed(stepped, "bulk")
    assert (
        await stepped.http.patch(f"{QUEUE}/{entry['id']}", json={"priority": -5}, headers=sent_by("bulk"))
    ).json() == {
        "count": 1,
        "ids": [entry["id"]],
        "priority": 3,
    }
    await stepped.http.patch(QUEUE, params={"request_id": "blocker"}, json={"priority": 4})
    reply = (await job).json()
    assert (reply["id"], reply["scheduling"]["priority"]) == (entry["id"], 3)
    assert (await listed(stepped))[0]["preemptions"] == 1


async def test_cancelled_requests_are_told_so(stepped, enqueue):
    waiting = await enqueue(label="café", priority=1)
    streaming = stepped.start(sent_by("ops", "café"), priority=-1, stream=True)
    await asyncio.sleep(10 * STEP_S)
    assert (await stepped.http.delete(QUEUE, params={"request_id": "café"})).json()["count"] == 2
    assert ((await waiting).status_code, (await waiting).json()["error"]["code"]) == (410, "request_cancelled")
    *tokens, last = events(await streaming)
    assert (bool(tokens), last["error"]["code"]) == (True, "request_cancelled")
    await stepped.has(running=1, waiting=0)


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "reason"),
    [
        ("DELETE", QUEUE, None, 400, "Say which requests"),
        ("DELETE", f"{QUEUE}?key=ops&requestid=x", None, 400, "Unknown query parameter 'requestid'"),
        ("DELETE", f"{QUEUE}?key=ops&limit=1", None, 400, "Unknown query parameter 'limit'"),
        ("DELETE", f"{QUEUE}?key=ops&key=web", None, 400, "key may be given only once"),
        ("DELETE", f"{QUEUE}/nothing", None, 404, "No open request has the id 'nothing'"),
        ("PATCH", f"{QUEUE}?key=ops", {}, 400, "priority: Field required"),
        ("PATCH", f"{QUEUE}?key=ops", {"priority": "1"}, 400, "priority: Input should be a valid integer"),
        ("PATCH", f"{QUEUE}?key=ops", {"priority": 1, "weight": 2}, 400, "weight"),
        ("GET", f"{QUEUE}?limit=0", None, 400, "limit"),
        ("GET", "/load?priority=high", None, 400, "priority"),
    ],
)
def test_bad_calls_name_their_cause(server, method, path, body, status, reason):
    reply = server.http.request(method, path, json=body)
    assert reply.status_code == status
    assert reason in reply.json()["error"]["message"]


async def test_load_gives_the_wait_for_a_priority(stepped, enqueue):
    await enqueue(label="waiting", priority=1)
    urgent, bulk = [(await stepped.http.get("/load", params={"priority": priority})).json() for priority in (-1, 1)]
    assert (bulk["running"], bulk["waiting"], bulk["kv_usage"] > 0, urgent["expected_wait_ms"]) == (1, 1, True, 0)
    tokens_ahead = bulk["expected_wait_ms"] / 1000 * bulk["capacity"]["output_tokens_per_s"]
    assert 7000 < tokens_ahead < 8100
    assert (await stepped.http.get("/load", headers=sent_by("bulk"))).json()["priority"] == 5


async def test_sighup_rereads_the_keys_and_a_bad_file_changes_nothing(server, keys_file):
    async def reread(text, logged):
        before = server.log.count(logged)
        keys_file.write_text(text)
        server.process.send_signal(signal.SIGHUP)
        await eventually(lambda: server.log.count(logged) > before)
        return [server.http.get("/load", headers=sent_by(key)).status_code for key in ("web", "new", "plain")]

    running = server.start(sent_by("web"), max_tokens=100, seed=STALL)
    await eventually(lambda: server.engine_process.status() == psutil.STATUS_STOPPED)
    await server.has(running=1, waiting=0)
    assert await reread(KEYS.replace("sk-web", "sk-new"), "Reread the API keys") == [401, 200, 200]
    assert await reread(KEYS + "[broken", "The old API keys stay in force") == [401, 200, 200]
    assert await reread(KEYS, "Reread the API keys") == [200, 401, 200]
    server.engine_process.resume()
    assert (await running).status_code == 200
