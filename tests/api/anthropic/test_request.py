"""How a body becomes a conversation."""

import json

import pytest

from headway.api.anthropic.request import MAX_MESSAGES, MessagesRequest
from headway.api.http.bodies import parse_body
from headway.errors import InvalidRequestError
from headway.priority_executor import Standing

CACHED = {"cache_control": {"type": "ephemeral"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
NOTE = {"type": "document", "title": "Note", "source": {"type": "text", "media_type": "text/plain", "data": "Milk"}}


def text(words):
    return {"type": "text", "text": words}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def use(call_id):
    return {"type": "tool_use", "id": call_id, "name": "look", "input": {"at": "é"}}


def result(call_id, content, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}


def tool(name, **fields):
    return {"name": name, "description": f"About {name}", "input_schema": {"type": "object"}, **fields}


async def conversation(*messages, **fields):
    body = {"messages": messages or [user(text("Hi"))]} | fields
    return (await parse_body([json.dumps(body).encode()], MessagesRequest, Standing())).to_conversation()


async def contents(*messages, **fields):
    return [(each["role"], each["content"]) for each in (await conversation(*messages, **fields)).messages]


async def test_agents_prompt_only_grows_whatever_changes_between_its_requests(api):
    api.script = '<think>Hm.</think>So.<tool_call>{"name": "look", "arguments": {"at": "é"}}</tool_call>'
    history, earlier_prompt, earlier_tokens = [user(text("Go on"))], "", 0
    for turn in range(3):
        system = [text(f"x-anthropic-billing-header: turn={turn};"), text("Be brief.") | CACHED]
        tools = [tool("look"), *(tool(f"found{each}", defer_loading=True) for each in range(turn))]
        reminder = {"role": "system", "content": [text(f"Turn {turn}.") | CACHED]}
        thinking = {"type": "adaptive", "display": "omitted"}
        message, _ = await api.stream([*history, reminder], system=system, tools=tools, thinking=thinking)
        assert api.prompt.startswith(earlier_prompt)
        usage = message.usage
        assert usage.cache_read_input_tokens >= earlier_tokens - 17  # all but its last block, and its end
        earlier_prompt = api.prompt + api.script
        earlier_tokens = usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens
        found = result(message.content[-1].id, [{"type": "tool_reference", "tool_name": f"found{turn}"}])
        history += [reminder | {"content": f"Turn {turn}."}, assistant(*message.content), user(found)]
    assert api.prompt.count("About found1") == 1


async def test_billing_line_goes_however_the_system_prompt_is_split():
    billing = "x-anthropic-billing-header: v=1;"
    for system in ([text(billing), text("Be brief.")], f"{billing}\n\nBe brief.", "Be brief."):
        assert (await contents(system=system))[0] == ("system", "Be brief.")
    assert await contents(user(text(billing)), system=billing) == [("user", billing)]


async def test_results_come_first_and_tell_of_errors_and_of_what_was_left_out():
    results = result("a", "No such file", is_error=True), result("b", [text("See:"), IMAGE, NOTE]), result("c", None)
    assert await contents(assistant(*map(use, "abc")), user(text("And?"), *results, PDF)) == [
        ("assistant", ""),
        ("tool", "Error: No such file"),
        ("tool", "See:\n[The image was left out, because this model reads only text.]\nNote\nMilk"),
        ("tool", ""),
        ("user", "And?\n[The document was left out, because this model can't read it.]"),
    ]


async def test_an_agents_own_reminder_joins_the_result_and_is_no_turn_of_the_user():
    reminder = "<system-reminder>Be brief.</system-reminder>"
    assert (await contents(assistant(use("a")), user(result("a", "Done"), text(reminder))))[1:] == [
        ("tool", f"Done\n{reminder}")
    ]


async def test_turns_of_one_role_are_one_and_another_providers_blocks_are_passed_over():
    foreign = [{"type": kind} for kind in ("redacted_thinking", "server_tool_use", "web_search_tool_result")]
    signed = [
        {"type": "thinking", "thinking": "", "signature": each} for each in ("QUJD", "headway1:é", "headway1:/w==")
    ]
    turns = user(text("A")), user(text("B")), assistant(*foreign, *signed), assistant(text("C")), user(text("D"))
    expected = [("user", "A\nB"), ("assistant", "C"), ("user", "D")]
    assert (await conversation(*turns)).messages == [{"role": role, "content": said} for role, said in expected]


async def test_system_message_for_one_turn_is_cleared_by_the_next():
    once = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    assert await contents(user(text("A")), once) == [("user", "A"), ("system", "Hurry.")]
    assert "Hurry." not in str(await contents(user(text("A")), once, assistant(text("B")), user(text("C"))))


@pytest.mark.parametrize(
    ("last", "is_continued", "count"), [(text("Well"), True, 2), (text(""), False, 1), (use("a"), False, 2)]
)
async def test_only_a_final_text_is_continued(last, is_continued, count):
    found = await conversation(user(text("Hi")), assistant(last))
    assert (found.continue_final_message, len(found.messages)) == (is_continued, count)


async def test_deferred_tool_is_listed_if_no_search_could_find_it_or_it_is_demanded():
    search, later = tool("search"), tool("later", defer_loading=True)
    hosted_search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert (await conversation(tools=[search, later])).unlisted_tools == {"later"}
    assert not (await conversation(tools=[later])).unlisted_tools
    assert not (await conversation(tools=[search, later, hosted_search])).unlisted_tools
    assert not (await conversation(tools=[search, later], tool_choice={"type": "tool", "name": "later"})).unlisted_tools


async def test_found_tool_is_described_once_with_its_examples():
    found = user(result("a", 1000 * [{"type": "tool_reference", "tool_name": "later"}]))
    tools = [tool("search"), tool("later", defer_loading=True, input_examples=[{"at": 7}])]
    said = (await contents(assistant(use("a")), found, tools=tools))[-1][1]
    assert (said.count("About later"), said.count("Example input")) == (1, 1)


async def test_system_turn_may_offer_and_withdraw_tools_and_change_the_effort():
    changes = [
        {"type": kind, "tool": {"type": "tool_reference", "name": name}}
        for kind, name in [("tool_addition", "later"), ("tool_removal", "search")]
    ]
    turns = {"role": "system", "content": changes}, {"role": "system", "output_config": {"effort": "low"}}
    settings = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
    found = await conversation(
        user(text("Hi")), *turns, tools=[tool("search"), tool("later", defer_loading=True)], **settings
    )
    offered, withdrawn = found.messages[-1]["content"].split("\n")
    assert ("About later" in offered, withdrawn) == (True, "You can no longer call this function: search")
    assert found.reasoning_effort == "low"


@pytest.mark.parametrize(
    ("thinking", "effort", "expected"),
    [
        (None, "high", "none"),
        ({"type": "adaptive"}, None, "medium"),
        ({"type": "enabled", "budget_tokens": 1024}, None, "low"),
        ({"type": "enabled", "budget_tokens": 31999}, None, "high"),
        ({"type": "enabled", "budget_tokens": 31999}, "low", "low"),
    ],
)
async def test_thinking_becomes_an_effort(thinking, effort, expected):
    assert (await conversation(thinking=thinking, output_config={"effort": effort})).reasoning_effort == expected


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        (
            {"messages": [user(text("See"), IMAGE)]},
            r"Could not process image in messages\[0\].content\[1\].*only text",
        ),
        ({"messages": [user(PDF)]}, "Could not process document"),
        ({"messages": [user({"type": "audio"})]}, r"messages\[0\].content\[0\]: must be a text, .* block"),
        ({"messages": [user({"type": ["text"]})]}, "must be a text, .* block"),
        ({"messages": [user("Hi")]}, "must be a text, .* block"),
        ({"messages": [user(use("a"))]}, "tool_use block, which needs the role 'assistant'"),
        ({"messages": [assistant(use("a") | {"input": {"at": float("nan")}})]}, "not a finite number"),
        ({"messages": [user(NOTE | {"citations": {"enabled": True}})]}, "citations.enabled: must be false"),
        ({"messages": [assistant()]}, "from 1 to 20000 turns and tool results, not 0"),
        ({"messages": [user(*(MAX_MESSAGES + 1) * [result("a", None)])]}, "not 20001"),
        ({"messages": [{"role": "user"}]}, "needs content"),
        ({"system": [IMAGE]}, r"system\[0\].type"),
        ({"tools": [{"name": "f"}]}, "input_schema: Field required"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "type: Input should be 'custom'"),
        ({"tools": [tool("f")], "tool_choice": {"type": "tool"}}, "must have a name"),
        ({"tools": [tool("f")], "tool_choice": {"type": "tool", "name": "g"}}, "not among the tools"),
        ({"thread": {"type": "create"}}, "keeps no conversation"),
    ],
)
async def test_bad_body_is_refused_with_its_cause(fields, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        await conversation(**fields)
