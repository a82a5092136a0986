import openai
import psutil
import pytest
from checkpoints import REAL_MODEL
from serving import events

QUESTION = {"model": REAL_MODEL, "messages": [{"role": "user", "content": "What is the capital of France?"}]}
STORY = {"model": REAL_MODEL, "prompt": "Once upon a time", "max_tokens": 12}


def test_chat_with_a_priority(client):
    reply = client.chat.completions.create(**QUESTION, temperature=0, extra_body={"priority": 1})
    assert "Paris" in reply.choices[0].message.content
    assert reply.choices[0].finish_reason == "stop"
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens
    assert reply.scheduling["priority"] == 1
    assert 0 <= reply.scheduling["queue_ms"] < reply.scheduling["ttft_ms"]


def test_chat_stream_adds_up_to_the_whole_reply(client):
    request = QUESTION | {"seed": 1, "max_completion_tokens": 10, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        stream.until_done()
    streamed = stream.current_completion_snapshot
    choice, tokens = streamed.choices[0], whole.choices[0].logprobs.content
    assert (choice.message.role, choice.message.content) == ("assistant", whole.choices[0].message.content)
    assert (choice.logprobs.content, streamed.usage.total_tokens) == (tokens, whole.usage.total_tokens)
    assert b"".join(bytes(token.bytes) for token in tokens).decode().startswith(choice.message.content)
    assert [len(token.top_logprobs) for token in tokens] == [2] * whole.usage.completion_tokens


def test_completion_stream_adds_up_to_the_whole_reply(client):
    whole = client.completions.create(**STORY, seed=3, logprobs=1).choices[0]
    chunks = [chunk.choices[0] for chunk in client.completions.create(**STORY, seed=3, logprobs=1, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert [chunk.finish_reason for chunk in chunks] == [None] * 11 + ["length"]
    assert [chunk.logprobs.token_logprobs[0] for chunk in chunks] == whole.logprobs.token_logprobs
    for token, offset, top in zip(
        whole.logprobs.tokens, whole.logprobs.text_offset, whole.logprobs.top_logprobs, strict=True
    ):
        assert whole.text.startswith(token, offset)
        assert token in top


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 2},
        {"temperature": 0.3},
        {"top_p": 0.3},
        {"top_k": 2},
        {"min_p": 0.5},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"repetition_penalty": 0.5},
        {"logit_bias": {"1000": 100}},
        {"stop": " "},
        {"max_completion_tokens": 2},
    ],
    ids=str,
)
def test_each_sampling_field_reaches_the_sampler(server, change):
    usual = {"prompt": "Once upon a time", "max_tokens": 24, "temperature": 1, "seed": 1}
    first, second = (server.complete(**body).json()["choices"][0]["text"] for body in (usual, usual | change))
    assert first != second


def test_stop_token_ids_and_ignore_eos(server):
    def ending(**body):
        reply = server.complete(**body).json()
        return reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]

    assert ending(logit_bias={"2": 100}) == (1, "stop")
    assert ending(logit_bias={"2": 100}, ignore_eos=True) == (8, "length")
    assert ending(logit_bias={"1000": 100}, stop_token_ids=[1000]) == (1, "stop")


def test_stop_string_across_tokens_never_leaks_into_a_stream(server):
    text = server.complete(max_tokens=16).json()["choices"][0]["text"]
    stop = text[10:18]
    choices = [event["choices"][0] for event in events(server.complete(max_tokens=16, stop=[stop], stream=True))]
    assert "".join(choice["text"] for choice in choices) == text[: text.index(stop)]
    assert choices[-1]["finish_reason"] == "stop"


def test_usage_comes_last_and_only_when_asked_for(server):
    plain = events(server.chat(stream=True))
    assert all(event["choices"] and "usage" not in event for event in plain)
    *earlier, last = events(server.chat(stream=True, ignore_eos=True, stream_options={"include_usage": True}))
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 8)
    assert ["scheduling" in event for event in (plain[-1], earlier[-1], last)] == [True, False, True]


def test_equivalent_prompts_give_one_answer(server):
    text, token_ids = "The capital of France is", [504, 3575, 282, 4649, 314]
    replies = [server.complete(prompt=prompt).json() for prompt in (text, [text], token_ids, [token_ids])]
    assert len({reply["choices"][0]["text"] for reply in replies}) == 1
    plain = server.chat(messages=[{"role": "system", "content": "Hi \ufffd"}]).json()
    parts = server.chat(messages=[{"role": "developer", "content": [{"type": "text", "text": "Hi \ud83d"}]}]).json()
    assert (plain["choices"], plain["usage"]["total_tokens"]) == (parts["choices"], parts["usage"]["total_tokens"])


def test_null_and_neutral_values_mean_the_default(server):
    nulls = dict.fromkeys(["model", "top_p", "n", "stop", "seed", "stream", "logprobs", "tools", "priority", "user"])
    neutral = {"n": 1, "tools": [], "response_format": {"type": "text"}, "scheduling_params": {"ttft_slo_ms": None}}
    assert server.chat(**nulls).json()["choices"] == server.chat(**neutral).json()["choices"]
    assert server.complete(max_tokens=None).json()["usage"]["completion_tokens"] == 16


def test_models_are_listed_and_others_are_not_found(client):
    assert [model.id for model in client.models.list()] == [REAL_MODEL]
    assert client.models.retrieve(REAL_MODEL).max_model_len == 2048
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        client.chat.completions.create(**QUESTION | {"model": "another"})


def test_request_id_is_echoed_and_logged(server):
    for body in ({}, {"stream": True}, {"top_p": 9}):
        assert server.complete({"X-Request-Id": "job-7"}, **body).headers["X-Request-Id"] == "job-7"
    assert "X-Request-Id 'job-7'" in server.log


def test_stream_is_ascii_so_that_no_client_splits_a_line_in_a_text(server):
    reply = server.complete(prompt="café café café café", stream=True)
    assert reply.text.isascii()
    assert "é" in "".join(event["choices"][0]["text"] for event in events(reply))


def test_frontend_does_without_torch(server):
    assert server.chat().status_code == 200
    assert not any("libtorch" in each.path for each in psutil.Process(server.process.pid).memory_maps())
    assert "PyTorch" not in server.log


def test_openapi_describes_the_bodies(server):
    assert "priority" in server.http.get("/openapi.json").json()["components"]["schemas"]["ChatRequest"]["properties"]


def test_offer_to_upgrade_to_http2_is_ignored(server):
    assert server.complete({"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c"}).status_code == 200
