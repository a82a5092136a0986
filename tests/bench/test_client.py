import pytest

from headway.bench.client import BadStreamError, error_message, read_stream

TOKEN = 'data: {"choices": [{"text": "a"}]}'
DONE = "data: [DONE]"


def usage(count):
    return f'data: {{"choices": [], "usage": {{"completion_tokens": {count}}}}}'


async def count_tokens(lines, wanted=2):
    async def stream():
        for line in lines:
            yield f"{line}\r\n".encode()

    tokens = []
    await read_stream(stream(), wanted, lambda: tokens.append(1))
    return len(tokens)


async def test_only_events_with_text_are_tokens():
    lines = [
        ": keep-alive",
        "",
        "data:",
        'data: {"choices": [{"delta": {"role": "assistant", "content": ""}}], "usage": null}',
        'data:{"choices": [{"delta": {"content": null, "reasoning_content": "a"}}]}',
        'data: {"choices": [{"delta": {"content": " "}}]}',
        'data: {"choices": [{"delta": {}, "finish_reason": "length"}]}',
    ]
    assert await count_tokens(lines) == 2


async def test_usage_vouches_for_tokens_that_share_an_event():
    assert await count_tokens([TOKEN, usage(2), DONE]) == 1


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ([TOKEN, TOKEN], "cut off"),
        ([TOKEN, TOKEN, usage(1), DONE], "fewer than the 2 tokens"),
        ([TOKEN, DONE], "fewer than the 2 tokens"),
        ([usage(2), DONE], "no text"),
        ([TOKEN, TOKEN, 'data: {"error": {"message": "The engine died."}}', DONE], "The engine died."),
        (["data: {"], "malformed"),
        (['data: {"choices": 3}'], "malformed"),
    ],
)
async def test_incomplete_stream_is_bad(lines, reason):
    with pytest.raises(BadStreamError, match=reason):
        await count_tokens(lines)


@pytest.mark.parametrize(
    "body", [b'{"error": {"message": "No\\nway"}}', b'{"error": "No way"}', b'{"detail": "No way"}', b"No\x1bway\n"]
)
def test_error_message_is_one_printable_line(body):
    assert error_message(body) == "No way"
