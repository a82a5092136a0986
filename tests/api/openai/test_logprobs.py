"""Logprobs stay in step with the text, and a reply with very many of them harms nobody."""

import random
import threading
from itertools import accumulate

import pytest
from serving import events

from headway import Logprob, RequestOutput, SamplingParams
from headway.api.generation.adapter import MAX_REPLY_SIZE, within_limit
from headway.api.generation.answer import LogprobQueue, TokenAligner
from headway.api.openai.common import LogprobStyle
from headway.engine.processing.detokenizer import Stops, StopScanner
from headway.engine.processing.submission import Submission
from headway.scheduling.targets import Targets

SENTENCE = "The capital of France is Paris."
SAYS_IT = {"structured_outputs": {"choice": [SENTENCE]}, "max_tokens": 30}
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def spelled(entries):
    return "".join(entry["token"] for entry in entries)


def outputs_of(pieces, stop):
    """As the engine makes them."""
    scanner, starts = StopScanner(Stops([stop])), list(accumulate(map(len, pieces), initial=0))
    counts = dict.fromkeys(
        ["request_id", "prompt_tokens", "completion_tokens", "priority", "queue_ms", "preemptions"], 0
    )
    for number, piece in enumerate(pieces):
        is_last = number == len(pieces) - 1
        text = scanner.add(piece, is_last=is_last)
        span = {"text_offset": starts[number], "text_end": starts[number + 1]}
        token = Logprob(token_id=number, token_bytes=piece.encode(), logprob=0, **span)
        ending = "stop" if scanner.found or is_last else None
        yield RequestOutput(text=text, token_ids=(number,), logprobs=(token,), finish_reason=ending, **counts)
        if ending:
            return


def text_of(tokens):
    return b"".join(token.token_bytes for token in tokens).decode()


def test_aligned_outputs_have_the_text_of_their_own_tokens_and_lose_nothing():
    rng = random.Random(0)
    for _ in range(300):
        pieces = ["".join(rng.choices("abc", k=rng.randint(0, 3))) for _ in range(12)]
        outputs = list(outputs_of(pieces, stop="".join(rng.choices("abc", k=4))))
        *earlier, last = map(TokenAligner().align, outputs)
        assert [each.text for each in earlier] == [text_of(each.logprobs) for each in earlier]
        whole, expected = RequestOutput.join([*earlier, last]), RequestOutput.join(outputs)
        assert (whole.text, whole.logprobs) == (expected.text, expected.logprobs)


def test_queue_tells_a_part_s_tokens_from_the_tags_before_it():
    queue = LogprobQueue()
    for output in outputs_of(["</think>", "\n\n", "t", "", "hat.\n", " <", "tool"], stop="never"):
        queue.add(output)
    assert [text_of(tokens) for tokens in queue.take("that.")] == ["</think>\n\n", "that.\n"]
    assert text_of(queue.take().markup) == " <tool"


@pytest.mark.parametrize(
    ("fields", "content"),
    [
        ({}, SENTENCE),
        ({"stop": " is Paris"}, "The capital of France"),
        ({"stop": "tal of France was"}, SENTENCE),  # held from the middle of a token, and then released
    ],
    ids=["end token", "cut stop", "held text"],
)
def test_chat_logprobs_spell_the_content_of_the_reply_and_of_each_event(server, fields, content):
    request = SAYS_IT | fields | {"logprobs": True}
    whole = server.chat(**request).json()["choices"][0]
    assert whole["message"]["content"] == spelled(whole["logprobs"]["content"]) == content
    parts = [event["choices"][0] for event in events(server.chat(**request, stream=True))]
    entries = [part["logprobs"]["content"] if part["logprobs"] else [] for part in parts]
    assert [part["delta"]["content"] for part in parts] == list(map(spelled, entries))
    assert [entry for each in entries for entry in each] == whole["logprobs"]["content"]


def test_chat_logprobs_wait_with_what_may_begin_a_call(server):
    (newline,) = server.post("/tokenize", {"prompt": "\n"}).json()["tokens"]
    request = {"tools": TOOLS, "logit_bias": {newline: 100}, "max_tokens": 3, "logprobs": True, "stream": True}
    _, only = (event["choices"][0] for event in events(server.chat(**request)))
    assert only["delta"]["content"] == spelled(only["logprobs"]["content"]) == "\n\n\n"


def test_chat_logprobs_list_the_end_token_for_whoever_asks_for_token_ids(server):
    choice = server.chat(**SAYS_IT, logprobs=True, return_token_ids=True).json()["choices"][0]
    assert len(choice["logprobs"]["content"]) == len(choice["token_ids"])
    assert spelled(choice["logprobs"]["content"]) == SENTENCE + "<|im_end|>"


def test_response_logprobs_spell_the_text(server):
    request = {"input": "Hi", "include": ["message.output_text.logprobs"], "stop": "tal of France was", "stream": True}
    parts = events(server.post("/v1/responses", request | {"structured_outputs": SAYS_IT["structured_outputs"]}))
    deltas = [part for part in parts if part["type"] == "response.output_text.delta"]
    assert [part["delta"] for part in deltas] == [spelled(part["logprobs"]) for part in deltas]
    assert spelled(parts[-1]["response"]["output"][0]["content"][0]["logprobs"]) == SENTENCE


@pytest.mark.parametrize("prompt", ["Control \x04\x04 then more", "\x04Then 鱻 🙂 more\x04", "a\x04b \x1b[0m c"])
def test_offsets_point_at_their_tokens_after_characters_that_the_tokenizer_drops(server, prompt):
    choice = server.complete(prompt=prompt, echo=True, logprobs=0, max_tokens=2).json()["choices"][0]
    places = zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True)
    assert all(choice["text"].startswith(token, at) for token, at in places if not token.startswith("bytes:"))


def test_reply_beyond_the_limit_is_refused_at_once(server):
    error = server.chat(n=128, max_tokens=8000, logprobs=True, top_logprobs=20).json()["error"]
    assert error["param"] == "max_tokens"
    assert f"at most {MAX_REPLY_SIZE} tokens" in error["message"]


@pytest.mark.parametrize(
    ("max_tokens", "streamed", "context", "granted"),
    [(None, False, 8192, 1560), (1560, False, 8192, 1560), (8000, True, 8192, 8000), (8000, False, 1024, 8000)],
)
def test_limit_on_a_reply_leaves_alone_all_that_can_keep_it(max_tokens, streamed, context, granted):
    params = SamplingParams(n=128, logprobs=20, max_tokens=max_tokens)
    submission = Submission(["Hi"], params, 0, Targets(streamed=streamed))
    assert within_limit(submission, context, is_asked=bool(max_tokens)).params.max_tokens == granted


def test_default_length_beyond_the_limit_is_cut():
    submission = Submission(["Hi"], SamplingParams(n=128, logprobs=20, max_tokens=8000), 0, Targets())
    assert within_limit(submission, 8192, is_asked=False).params.max_tokens == 1560


async def test_only_replies_with_many_logprobs_are_encoded_off_the_event_loop(app_client, monkeypatch):
    threads, spelling = set(), LogprobStyle.spelling

    def noting_thread(*arguments):
        threads.add(threading.current_thread())
        return spelling(*arguments)

    monkeypatch.setattr(LogprobStyle, "spelling", noting_thread)
    async with app_client() as http:

        async def is_on_the_loop(path, **body):
            threads.clear()
            (await http.post(path, json=body | {"ignore_eos": True})).raise_for_status()
            return {thread is threading.current_thread() for thread in threads}

        chat = {"messages": [{"role": "user", "content": "hi"}], "logprobs": True, "top_logprobs": 20}
        echo = {"prompt": [5] * 300, "echo": True, "logprobs": 20, "max_tokens": 0}
        response = {"input": "hi", "top_logprobs": 20, "max_output_tokens": 300}
        assert await is_on_the_loop("/v1/chat/completions", **chat, max_tokens=10) == {True}
        assert await is_on_the_loop("/v1/chat/completions", **chat, max_tokens=10, n=30) == {False}
        assert await is_on_the_loop("/v1/completions", **echo, stream=True) == {False}
        assert await is_on_the_loop("/v1/responses", **response, stream=True) == {True, False}
