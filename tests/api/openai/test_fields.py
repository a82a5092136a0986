"""The request fields that shape a prompt, end an output or add to a reply."""

import pytest
from serving import events

START_OF_TURN, END_OF_TURN = 1, 2
PROMPT = "The capital of France is"


def choice(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]


def streamed(reply, index=0):
    return [each for event in events(reply) for each in event["choices"] if each["index"] == index]


def prompt_of(server, **body):
    token_ids = server.chat(**body, max_tokens=1, return_token_ids=True).json()["prompt_token_ids"]
    return server.post("/detokenize", {"tokens": token_ids}).json()["prompt"]


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_gives_each_token_of_each_prompt_a_place_in_the_text(server, max_tokens):
    request = {"prompt": ["Hi", "A naïve <|im_end|> café"], "echo": True, "logprobs": 2, "max_tokens": max_tokens}
    request["logit_bias"] = {END_OF_TURN: -100}
    reply = server.complete(**request).json()
    assert reply["usage"]["completion_tokens"] == 2 * max_tokens
    for index, (prompt, whole) in enumerate(zip(request["prompt"], reply["choices"], strict=True)):
        logprobs = whole["logprobs"]
        assert whole["text"].startswith(prompt)
        assert "".join(logprobs["tokens"]) == whole["text"]
        assert all(map(whole["text"].startswith, logprobs["tokens"], logprobs["text_offset"]))
        assert [each is None for each in logprobs["top_logprobs"]] == [True] + [False] * (len(logprobs["tokens"]) - 1)
        parts = streamed(server.complete(**request, stream=True), index)
        assert "".join(part["text"] for part in parts) == whole["text"]
        for name, column in logprobs.items():
            assert [value for part in parts if part["logprobs"] for value in part["logprobs"][name]] == column


def test_scoring_an_answer_gives_the_logprobs_with_which_it_was_generated(server):
    generated = choice(server.complete(logprobs=0, return_token_ids=True))
    token_ids = generated["prompt_token_ids"] + generated["token_ids"]
    scored = choice(server.complete(prompt=token_ids, echo=True, logprobs=0, max_tokens=0, prompt_logprobs=1))
    assert scored["text"] == PROMPT + generated["text"]
    assert scored["logprobs"]["token_logprobs"][-8:] == pytest.approx(generated["logprobs"]["token_logprobs"], abs=1e-4)
    assert scored["prompt_logprobs"][0] is None
    assert scored["prompt_logprobs"][-1][str(token_ids[-1])]["rank"] == 1


def test_echo_without_logprobs_uses_the_cache_and_repairs_surrogates(server):
    _, second = (server.complete(prompt="word " * 40 + "\ud83d", echo=True, max_tokens=1) for _ in range(2))
    assert choice(second)["text"].startswith("word " * 40 + "\ufffd")
    assert choice(second)["logprobs"] is None
    assert second.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


def test_min_tokens_puts_off_eos_stop_tokens_and_stop_strings(server):
    eager = {"logit_bias": {str(END_OF_TURN): 100}, "return_token_ids": True, "min_tokens": 4}
    assert choice(server.chat(**eager))["token_ids"].index(END_OF_TURN) == 4
    ended = choice(server.chat(**eager | {"logit_bias": {"28": 100}, "stop_token_ids": [28]}))
    assert (ended["token_ids"].index(28), ended["stop_reason"]) == (4, 28)
    assert choice(server.complete(logit_bias={"28": 100}, stop=",", min_tokens=4))["text"] == ",,,,"


def test_very_many_stops_and_the_one_found_may_stay(server):
    stops = [f"never {number}" for number in range(50_000)] + ["ari"]
    assert choice(server.complete(stop=stops))["text"] == " P"
    kept = choice(server.complete(stop=stops, include_stop_str_in_output=True))
    assert (kept["text"], kept["stop_reason"]) == (" Pari", "ari")


def test_special_tokens_show_only_when_asked_for(server):
    request = {"logit_bias": {str(END_OF_TURN): 100}, "ignore_eos": True, "max_tokens": 2}
    assert choice(server.complete(**request))["text"] == ""
    assert choice(server.complete(**request, skip_special_tokens=False))["text"] == "<|im_end|>" * 2


def test_truncation_keeps_the_end_of_the_prompt(server):
    cut = choice(server.complete(prompt="word " * 10**5 + PROMPT, truncate_prompt_tokens=3, echo=True, max_tokens=0))
    assert cut["text"] == " of France is"


def test_streams_carry_token_ids_and_running_usage(server):
    whole = server.chat(return_token_ids=True, n=2).json()
    options = {"include_usage": True, "continuous_usage_stats": True}
    parts = events(server.chat(return_token_ids=True, n=2, stream=True, stream_options=options))
    assert [part["prompt_token_ids"] for part in parts if "prompt_token_ids" in part] == [whole["prompt_token_ids"]]
    sent = {0: [], 1: []}
    for part in parts:
        for each in part["choices"]:
            sent[each["index"]] += each.get("token_ids", [])
        assert part["usage"]["completion_tokens"] == len(sent[0]) + len(sent[1])
        assert part["usage"]["prompt_tokens"] == len(whole["prompt_token_ids"])
    assert list(sent.values()) == [each["token_ids"] for each in whole["choices"]]


def test_chat_may_continue_its_last_message_or_leave_out_the_generation_prompt(server):
    messages = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "One, two,"}]
    assert prompt_of(server, messages=messages).endswith("two,<|im_end|>\n<|im_start|>assistant\n")
    assert prompt_of(server, messages=messages, add_generation_prompt=False).endswith("two,<|im_end|>\n")
    assert prompt_of(server, messages=messages, continue_final_message=True).endswith("assistant\nOne, two,")


def test_tokenize_gives_the_tokens_that_a_request_would_get(server):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"function": {"name": "f"}}]}
    assert (
        server.post("/tokenize", chat).json()["tokens"]
        == server.chat(**chat, return_token_ids=True).json()["prompt_token_ids"]
    )
    long = server.post("/tokenize", {"prompt": " word" * 3000, "return_token_strs": True}).json()
    assert (long["count"], long["max_model_len"], long["token_strs"][0]) == (3000, 2048, "Ġword")
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"
    assert server.http.get("/version").json()["version"] == server.http.get("/openapi.json").json()["info"]["version"]


@pytest.mark.parametrize(("stop", "tokens"), [("<|im_start|>", 1), ("<|im_start|><|im_start|>", 2)])
def test_stop_string_may_name_special_tokens_that_the_text_leaves_out(server, stop, tokens):
    reply = server.complete(stop=stop, logit_bias={START_OF_TURN: 100})
    assert (choice(reply)["text"], choice(reply)["stop_reason"]) == ("", stop)
    assert reply.json()["usage"]["completion_tokens"] == tokens


def test_seed_of_minus_one_is_random_and_no_other_is(server):
    def texts(seed):
        return {choice(server.complete(seed=seed, temperature=5, max_tokens=4))["text"] for _ in range(2)}

    assert (len(texts(-1)), len(texts(-2))) == (2, 1)


def test_hints_and_whole_floats_leave_the_answer_as_it_is(server):
    hints = {"reasoning_effort": "high", "verbosity": "low", "store": True, "service_tier": "ultrafast"}
    floats = {"max_tokens": 4.0, "n": 1.0, "seed": 7.0, "top_k": 40.0}
    answer = choice(server.chat(max_tokens=4))["message"]["content"]
    assert choice(server.chat(**hints, **floats))["message"]["content"] == answer
    assert server.chat(max_tokens=4.5).json()["error"]["param"] == "max_tokens"
    hints = {"reasoning": {"effort": "low", "summary": "detailed"}, "text": {"verbosity": "low"}}
    response = server.post(
        "/v1/responses", hints | {"input": "Name three colours.", "max_output_tokens": 4.0, "temperature": 0}
    )
    assert response.json()["output"][0]["content"][0]["text"] == answer


def test_hints_that_leave_the_choice_to_the_server_are_accepted(server):
    assert server.chat(reasoning_effort="default", service_tier="on_demand", max_tokens=1).status_code == 200


def test_response_takes_a_thinking_part_in_its_history(server):
    def prompt_tokens(*parts):
        answer = {"role": "assistant", "content": [*parts, {"type": "output_text", "text": "Hi"}]}
        body = {"input": [{"role": "user", "content": "Hi"}, answer], "max_output_tokens": 1}
        return server.post("/v1/responses", body).json()["usage"]["input_tokens"]

    assert prompt_tokens({"type": "thinking", "thinking": "This template shows no reasoning."}) == prompt_tokens()


@pytest.mark.parametrize(
    ("claim", "tier"), [({}, "default"), ({"service_tier": "ultrafast"}, "priority"), ({"priority": 1}, "flex")]
)
def test_replies_name_the_service_tier_that_applied(server, claim, tier):
    short = claim | {"max_tokens": 1}
    response = events(server.post("/v1/responses", claim | {"input": "Hi", "max_output_tokens": 1, "stream": True}))
    replies = [server.chat(**short).json(), server.complete(**short).json(), *events(server.chat(**short, stream=True))]
    assert {reply["service_tier"] for reply in (*replies, response[0]["response"], response[-1]["response"])} == {tier}
