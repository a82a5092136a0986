"""What Anthropic's SDK gets, whole and streamed."""

import anthropic
import pytest
from answers import schema
from checkpoints import REAL_MODEL
from pydantic import BaseModel

TOOLS = [{"name": name, "input_schema": schema(on={"type": "boolean"})} for name in ("lamp", "fan")]
LAMP, FAN = (f'<tool_call>{{"name": "{name}", "arguments": {{"on": true}}}}</tool_call>' for name in ("lamp", "fan"))
THINKING = {"type": "enabled", "budget_tokens": 1024}


def blocks_of(message):
    return [block.model_dump(exclude={"id", "signature"}, exclude_none=True) for block in message.content]


def use_of(name):
    return {"type": "tool_use", "name": name, "input": {"on": True}}


def text(words):
    return {"type": "text", "text": words}


async def answer(api, *messages, **fields):
    """The blocks and the stop reason, on which a whole reply and a stream agree."""
    whole, (streamed, _) = await api.create(*messages, **fields), await api.stream(*messages, **fields)
    for message in (whole, streamed):
        anthropic.types.Message.model_validate(message.to_dict())
    assert (whole.stop_sequence, whole.usage.output_tokens) == (streamed.stop_sequence, streamed.usage.output_tokens)
    assert (blocks_of(whole), whole.stop_reason) == (blocks_of(streamed), streamed.stop_reason)
    return blocks_of(whole), whole.stop_reason


def test_real_model_answers_as_on_the_chat_route_and_continues_a_prefill(server):
    question = {"role": "user", "content": "What is the capital of France?"}
    options = {"model": REAL_MODEL, "max_tokens": 8, "extra_body": {"temperature": 0, "priority": 3}}
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as sdk:
        with sdk.messages.stream(messages=[question], **options) as stream:
            said, message = "".join(stream.text_stream), stream.get_final_message()
        begun = {"role": "assistant", "content": "The capital of France is"}
        continued = sdk.messages.create(messages=[question, begun], stop_sequences=["."], **options)
        assert [(model.display_name, model.max_input_tokens) for model in sdk.models.list()] == [(REAL_MODEL, 2047)]
    assert said == server.chat(messages=[question]).json()["choices"][0]["message"]["content"]
    assert (message.usage.service_tier, continued.scheduling["priority"]) == ("batch", 3)
    assert (continued.content[0].text, continued.stop_reason, continued.stop_sequence) == (
        " Paris",
        "stop_sequence",
        ".",
    )


async def test_thinking_text_and_parallel_calls_come_as_blocks_in_order(api):
    api.script = f"<think>Hm.</think>Both é.{LAMP}{FAN}"
    blocks = [{"type": "thinking", "thinking": "Hm."}, text("Both é."), use_of("lamp"), use_of("fan")]
    assert await answer(api, tools=TOOLS, thinking=THINKING) == (blocks, "tool_use")

    message, events = await api.stream(tools=TOOLS, thinking=THINKING)
    stages = [(each.type, getattr(each, "index", None)) for each in events]
    inner = [(f"content_block_{stage}", index) for index in range(4) for stage in ("start", "delta", "stop")]
    assert list(dict.fromkeys(stages)) == [
        ("message_start", None),
        *inner,
        ("message_delta", None),
        ("message_stop", None),
    ]
    assert message.content[2].id != message.content[3].id
    assert 0 < message.usage.output_tokens_details.thinking_tokens < message.usage.output_tokens
    assert (await api.post(stream=True)).text.endswith('event: message_stop\ndata: {"type":"message_stop"}\n\n')


async def test_every_tool_choice_is_met(api):
    alone = {"tools": TOOLS, "extra_body": {"seed": 1}}
    for choice, names in [({"type": "any"}, {"lamp", "fan"}), ({"type": "tool", "name": "fan"}, {"fan"})]:
        (call,), reason = await answer(api, tool_choice=choice | {"disable_parallel_tool_use": True}, **alone)
        assert (call["name"] in names, list(call["input"]), reason) == (True, ["on"], "tool_use")

    api.script = LAMP + FAN
    one_at_most = {"type": "auto", "disable_parallel_tool_use": True}
    assert await answer(api, tools=TOOLS, tool_choice=one_at_most) == ([use_of("lamp")], "tool_use")
    assert await answer(api, tools=TOOLS, tool_choice={"type": "none"}) == ([text(LAMP + FAN)], "end_turn")


async def test_broken_input_is_quoted_and_good_input_is_streamed_only_on_request(api):
    for broken in ('{"on": tru}', '{"on": 1e999}'):
        api.script = f'<tool_call>{{"name": "lamp", "arguments": {broken}}}</tool_call>'
        (call,), _ = await answer(api, tools=TOOLS)
        assert call["input"] == {"INVALID_JSON": broken}

    api.script = LAMP
    for is_eager in (False, True):
        _, events = await api.stream(tools=[TOOLS[0] | {"eager_input_streaming": is_eager}])
        pieces = [each.delta.partial_json for each in events if each.type == "content_block_delta"]
        assert ("".join(pieces), sum(map(bool, pieces)) > 1) == ('{"on": true}', is_eager)


async def test_thinking_is_off_unless_asked_for_and_omitted_thinking_returns_in_its_signature(api):
    api.script = "Yes."
    for fields in ({}, {"thinking": {"type": "disabled"}}):
        assert await answer(api, **fields) == ([text("Yes.")], "end_turn")
        assert api.prompt.endswith("<think></think>")

    api.script = "<think>Hm é.</think>Yes."
    assert await answer(api, extra_body={"chat_template_kwargs": {"enable_thinking": True}}) == (
        [text("Yes.")],
        "end_turn",
    )
    for display, shown in [("omitted", ""), ("summarized", "Hm é.")]:
        message, _ = await api.stream(thinking={"type": "adaptive", "display": display})
        assert blocks_of(message) == [{"type": "thinking", "thinking": shown}, text("Yes.")]
        question = {"role": "user", "content": "Hi"}
        await api.create([question, {"role": "assistant", "content": message.content}, question])
        assert "<assistant><think>Hm é.</think>Yes." in api.prompt


async def test_stop_reasons(api):
    api.script = "one; two; three"
    assert await answer(api, stop_sequences=["zz", "; t"]) == ([text("one")], "stop_sequence")
    assert (await answer(api, max_tokens=2))[1] == "max_tokens"
    assert await answer(api, max_tokens=0) == ([], "max_tokens")
    assert await answer(api, max_tokens=32000) == ([text(api.script)], "end_turn")
    assert (await answer(api, 990 * "!", max_tokens=32000))[1] == "model_context_window_exceeded"


async def test_output_follows_its_format(api):
    class Verdict(BaseModel):
        guilty: bool

    asked = {"model": "talker", "max_tokens": 500, "messages": [{"role": "user", "content": "Well?"}]}
    assert isinstance((await api.sdk.messages.parse(**asked, output_format=Verdict)).parsed_output, Verdict)
    older = {"output_format": {"type": "json_schema", "schema": {"const": "yes"}}}
    assert await answer(api, extra_body=older) == ([text('"yes"')], "end_turn")


async def test_count_is_the_prompts_length_and_usage_splits_it_by_the_cache(api):
    asked = {"system": "Be brief.", "tools": TOOLS, "messages": [{"role": "user", "content": "Lights!"}]}
    count = (await api.sdk.messages.count_tokens(model="talker", **asked)).input_tokens
    cold, (warm, events) = await api.create(max_tokens=0, **asked), await api.stream(max_tokens=1, **asked)
    assert (cold.usage.input_tokens, cold.usage.cache_read_input_tokens, cold.usage.output_tokens) == (count, 0, 0)
    for usage in (warm.usage, events[0].message.usage):
        assert usage.cache_read_input_tokens == count - usage.input_tokens > 0.8 * count
    assert (await api.post(5000 * "!", path="/v1/messages/count_tokens")).json()["input_tokens"] > 5000


@pytest.mark.parametrize(
    ("fields", "priority"), [({"scheduling_params": {"priority": -2}}, -2), ({"service_tier": "standard_only"}, 0)]
)
async def test_scheduling_fields_apply(api, fields, priority):
    assert (await api.post(max_tokens=1, **fields)).json()["scheduling"]["priority"] == priority
