"""Requests with several choices: `n`, and lists of prompts. The server has two slots."""

import openai
import pytest
from checkpoints import REAL_MODEL
from serving import events, eventually, hang_up

QUEUE = "/scheduler/requests"
SEEDED = {"max_tokens": 4, "temperature": 1.5, "seed": 5, "ignore_eos": True}


def texts(reply):
    return [choice["text"] for choice in reply.json()["choices"]]


def test_choices_differ_and_the_first_is_the_lone_answer(server):
    lone, three, next_seed = (server.complete(**SEEDED | body) for body in ({}, {"n": 3}, {"n": 2, "seed": 6}))
    assert [choice["index"] for choice in three.json()["choices"]] == [0, 1, 2]
    assert texts(three)[:1] == texts(lone)
    assert len({*texts(three), *texts(next_seed)}) == 5


def test_each_prompt_of_a_list_is_answered_as_if_alone_and_counted_once(server):
    prompts, names = ["The capital of France is", "Hi"], ["prompt_tokens_total", "prefix_cache_queries_total"]
    before = [server.metric(name) for name in names]
    together = server.complete(prompt=prompts, n=2, best_of=2, **SEEDED)
    assert [server.metric(name) for name in names] == [count + 6 for count in before]
    assert [together.json()["usage"][name] for name in ("prompt_tokens", "completion_tokens")] == [6, 16]
    assert texts(together) == [text for each in prompts for text in texts(server.complete(prompt=each, n=2, **SEEDED))]


@pytest.mark.parametrize("route", ["chat", "complete"])
def test_streamed_choices_open_in_order_and_finish_once(server, route):
    *earlier, last = events(getattr(server, route)(n=3, stream=True, stream_options={"include_usage": True}, **SEEDED))
    choices = [choice for event in earlier for choice in event["choices"]]
    assert [choice["index"] for choice in choices[:3]] == [0, 1, 2]
    assert sorted(choice["index"] for choice in choices if choice["finish_reason"]) == [0, 1, 2]
    assert not any(event["usage"] or "scheduling" in event for event in earlier)
    assert (last["choices"], last["usage"]["completion_tokens"], last["scheduling"]["priority"]) == ([], 12, 0)


def test_openai_client_puts_streamed_choices_together(server):
    request = {"model": REAL_MODEL, "messages": [{"role": "user", "content": "Hi"}], "n": 3, "seed": 1, "max_tokens": 4}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        whole = client.chat.completions.create(**request)
        with client.chat.completions.stream(**request) as stream:
            stream.until_done()
    streamed = stream.current_completion_snapshot
    assert [each.message.content for each in streamed.choices] == [each.message.content for each in whole.choices]


def test_stop_string_ends_only_the_choice_that_has_it(server):
    reply = server.complete(prompt=["The capital of France is", "1, 2, 3,"], stop="Paris", max_tokens=4)
    assert [choice["finish_reason"] for choice in reply.json()["choices"]] == ["stop", "length"]


async def test_queue_lists_each_choice_and_changes_them_as_one(server):
    def listed():
        return [(each["index"], each["priority"], each["state"]) for each in server.http.get(QUEUE).json()["data"]]

    await server.has(running=0, waiting=0)
    request = server.start(n=3)
    await server.has(running=2, waiting=1)
    page = server.http.get(QUEUE, params={"offset": 1, "limit": 1}).json()
    assert (page["data"][0]["index"], page["total"], page["has_more"]) == (1, 3, True)
    path = f"{QUEUE}/{page['data'][0]['id']}"
    assert server.http.patch(path, json={"priority": 4}).json()["count"] == 1
    await eventually(lambda: listed() == [(0, 4, "running"), (1, 4, "running"), (2, 4, "waiting")])
    assert (await server.start(priority=3, max_tokens=1)).status_code == 200
    assert server.http.delete(path).json()["count"] == 1
    assert (await request).status_code == 410
    await server.has(running=0, waiting=0)


async def test_hanging_up_frees_every_choice(server):
    request = server.start(n=128, stream=True)
    await server.has(running=2, waiting=126)
    await hang_up(request)
    await server.has(running=0, waiting=0)
    assert server.metric("kv_cache_usage_perc") == 0
