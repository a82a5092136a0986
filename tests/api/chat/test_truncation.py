"""`truncation: "auto"`. The server's context has 2,048 tokens."""

import pytest

from headway.api.chat.conversation import order_of_dropping

ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
RULES = "Answer briefly."
LONG = "word " * 300


@pytest.mark.parametrize(
    ("roles", "groups"),
    [
        ("su", []),
        ("suauau", [[1, 2], [3, 4]]),
        ("auatasu", [[0], [1, 2, 3, 4]]),
        ("usau", [[0, 2]]),
        ("suauattatat", [[1, 2], [4, 5, 6], [7, 8]]),
    ],
)
def test_oldest_turns_go_first_and_calls_go_with_their_results(roles, groups):
    assert order_of_dropping([{"role": ROLES[letter]} for letter in roles]) == groups


def turns(count):
    return [{"role": role, "content": f"{number} {LONG}"} for number in range(count) for role in ("user", "assistant")]


def test_prompt_is_that_of_the_instructions_and_the_latest_turns_that_fit(server):
    request = {"instructions": RULES, "max_output_tokens": 1024, "structured_outputs": {"choice": ["a"]}}
    items = [*turns(5), {"role": "user", "content": "Hi"}]
    assert server.post("/v1/responses", request | {"input": items}).status_code == 400
    cut = server.post("/v1/responses", request | {"input": items, "truncation": "auto"}).json()["usage"]
    kept = server.post("/v1/responses", request | {"input": items[-3:]}).json()["usage"]
    assert kept["input_tokens"] == cut["input_tokens"]
    assert kept["input_tokens_details"]["cached_tokens"] >= kept["input_tokens"] - 16


def test_last_message_that_cannot_fit_is_refused_and_not_cut(server):
    reply = server.post(
        "/v1/responses", {"input": [*turns(1), {"role": "user", "content": LONG * 8}], "truncation": "auto"}
    )
    assert reply.json()["error"]["code"] == "context_length_exceeded"
