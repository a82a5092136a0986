"""Conversations are written as letters: System, User, Assistant, Tool, a Call, and a call with text Beside it."""

import copy
import random
import re
from unittest.mock import Mock

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from headway.api.chat.dialect import Dialect
from headway.api.chat.parsing.parts import Tool
from headway.api.chat.templates import fitting
from headway.api.openai.chat_completions import ChatMessage
from headway.engine.processing.chat_template import TemplateLimitError
from headway.errors import InvalidRequestError

TOOLS = [Tool("weather", "Tells the weather")]
ROLES = {"S": "system", "U": "user", "T": "tool"}
QUIRKY = ["strict", "gemma2", "gemma3", "nemo", "ministral", "r1", "smollm3", "llama3.1", "qwen3.5", "horizon", "phi"]
SHAPES = "S SU SSU USU UASU SUASU SUAS AU SAU UU UAAU SUA SCT SUCT SUCTU SUBTAU SUACTAU SUCTSU UCU UTU".split()  # noqa: SIM905


def chat(letters):
    messages = []
    for index, letter in enumerate(letters):
        message = {"role": ROLES.get(letter, "assistant"), "content": "" if letter == "C" else f"{letter}{index}."}
        if letter in "CB":
            function = {"name": "weather", "arguments": f'{{"city": "C{index}."}}'}
            message["tool_calls"] = [{"id": str(index), "function": function}]
        if letter == "T":
            message["tool_call_id"] = str(index - 1)
        messages.append(message)
    return messages


@pytest.fixture
def render(dialects, templates):
    def prompt(family, messages, tools=(), **options):
        conversation, described = dialects[family].for_template(messages, tools)
        return render_jinja_template([conversation], described, chat_template=templates[family], **options)[0][0]

    return prompt


def texts(value):
    return re.findall(r"[A-Z]\d+\.", str(value))


@pytest.mark.parametrize("tools", [[], TOOLS], ids=["plain", "tools"])
@pytest.mark.parametrize("family", QUIRKY)
def test_every_text_reaches_the_prompt_once_and_in_order(render, family, tools):
    rng = random.Random(0)
    long = ["".join(rng.choices(["S", "U", "A", "UA", "UA", "CT", "BT"], k=40)) for _ in range(3)]
    for letters in SHAPES + long:
        messages = chat(letters)
        before = copy.deepcopy(messages)
        prompt = render(family, messages, tools)
        assert sorted(texts(prompt)) == sorted(texts(messages)), letters
        spoken = [[text for text in texts(each) if text[0] in "UAT"] for each in (prompt, messages)]
        assert spoken[0] == spoken[1], letters
        assert "user: " not in prompt, "a transcript is the last resort"
        assert ("Tells the weather" in prompt) == bool(tools)
        assert messages == before


@pytest.mark.parametrize(
    ("family", "letters", "expected"),
    [
        ("gemma2", "SUAU", "<user>S0.\n\nU1.<assistant>A2.<user>U3.<assistant>"),
        ("gemma2", "SAU", "<user>S0.<assistant>A1.<user>U2.<assistant>"),
        ("gemma3", "SSU", "<user>S0.\n\nS1. U2.<assistant>"),
        ("gemma3", "USU", "<user>U0.\n\nS1.\n\nU2.<assistant>"),
        ("gemma3", "AU", "<user><assistant>A0.<user>U1.<assistant>"),
        ("gemma3", "UAAU", "<user>U0.<assistant>A1.\n\nA2.<user>U3.<assistant>"),
        ("r1", "SUASU", "S0.<user>U1.<assistant>A2.<user>S3.\n\nU4.<assistant>"),
        ("smollm3", "SSUU", "<system>S0.\n\nS1.<user>U2.<user>U3."),
        ("smollm3", "UUAASU", "<user>U0.<user>U1.<assistant>A2.<assistant>A3.<user>S4.\n\nU5."),
        ("nemo", "UTU", "<user>U0.<tool>T1.<assistant><user>U2."),
        ("ministral", "UTU", "<user>U0.<tool>T1.<assistant>...<user>U2."),
        ("last only", "SUAU", "<user>system: S0.\n\nuser: U1.\n\nassistant: A2.\n\nuser: U3."),
    ],
)
def test_only_what_the_template_needs_is_changed(render, family, letters, expected):
    assert render(family, chat(letters)) == expected


@pytest.mark.parametrize(
    ("family", "letters"),
    [
        ("plain", "ASSUUAASU"),
        ("hermes", "SSAUU"),
        ("gemma3", "SUAU"),
        ("nemo", "SUAU"),
        ("r1", "UASUU"),
        ("llama3.1", "AU"),
    ],
)
def test_a_conversation_that_the_template_shows_whole_is_left_alone(dialects, family, letters):
    assert dialects[family].for_template(chat(letters), [])[0] == chat(letters)


def test_nemos_system_prompt_stays_where_it_was_before_the_call(render):
    before, after = (texts(render("nemo", chat(letters), TOOLS)) for letters in ("SUAU", "SUAUCT"))
    assert after == [*before, "C4.", "T5."]


def test_a_later_system_message_neither_changes_the_start_nor_adds_a_users_turn_after_a_result(templates):
    gathers_systems = "{{ messages | selectattr('role', '==', 'system') | join(' ', 'content') }}" + templates[
        "hermes"
    ].replace("in messages", "in messages if m.role != 'system'")
    dialect = Dialect.detect(gathers_systems, {}, None, None)
    conversation, _ = dialect.for_template(chat("SUSCTS"), [])
    assert [(each["role"], texts(each["content"])) for each in conversation] == [
        ("system", ["S0."]),
        ("user", ["U1.", "S2."]),
        ("assistant", []),
        ("tool", ["T4.", "S5."]),
    ]


def test_a_greeting_is_not_put_into_the_users_mouth(render):
    assert render("llama3.1", chat("AU"), TOOLS).endswith("<user><assistant>A0.<user>U1.<assistant>")


def test_a_final_message_is_still_continued(render):
    assert render("gemma2", chat("SUUA"), continue_final_message=True).endswith("U2.<assistant>A3.")


def test_an_empty_final_message_is_continued_and_loses_no_text(render):
    prompt = render("ministral", [*chat("SU"), {"role": "assistant", "content": ""}], continue_final_message=True)
    assert texts(prompt) == ["S0.", "U1."]
    assert prompt.endswith("<assistant>")


def test_a_template_that_exceeds_a_limit_is_tried_only_once(dialects, monkeypatch):
    render = Mock(side_effect=TemplateLimitError("loops", has_long_input=False))
    monkeypatch.setattr(fitting, "render_or_raise", render)
    fitter = fitting.TemplateFitter("", dialects["plain"].call_format, with_tools=False)
    assert [fitter.fitted(chat("SU")) for _ in range(3)] == [chat("SU")] * 3
    assert render.call_count == 1


def test_merged_messages_keep_their_names_and_reasoning(dialects):
    extras = [{"name": "Ada"}, {"name": "Bo"}, {"reasoning_content": "Hm"}, {"reasoning_content": "Ah"}]
    users, answers = dialects["gemma3"].for_template([a | b for a, b in zip(chat("UUAA"), extras, strict=True)], [])[0]
    assert users == {"role": "user", "content": "Ada: U0.\n\nBo: U1."}
    assert answers["reasoning_content"] == "Hm\n\nAh"


def test_one_flaw_deep_in_a_long_chat_is_found_with_short_sketches_that_are_remembered(templates, monkeypatch):
    def spy(template, messages, *rest):
        lengths.append(len(messages))
        return real(template, messages, *rest)

    lengths, real = [], fitting.render_or_raise
    monkeypatch.setattr(fitting, "render_or_raise", spy)
    dialect = Dialect.detect(templates["gemma3"], {}, None, None)
    conversation, _ = dialect.for_template(chat("UA" * 500 + "U" + "UA" * 500 + "U"), [])
    assert conversation[1000]["content"] == "U1000.\n\nU1001."
    assert 0 < max(lengths) < 20
    lengths.clear()
    dialect.for_template(chat("UA" * 400 + "U" + "UA" * 600 + "U"), [])
    assert not lengths


def test_chats_without_tools_are_fitted_to_the_default_template(templates):
    dialect = Dialect.detect(templates["hermes"], {}, None, None, templates["gemma2"])
    assert [len(dialect.for_template(chat("SU"), tools)[0]) for tools in (TOOLS, [])] == [2, 1]


def test_text_that_no_shape_can_show_is_an_error():
    dialect = Dialect.detect("{{ messages[0].content }}", {}, None, None)
    with pytest.raises(InvalidRequestError, match="leaves out some of the messages' text"):
        dialect.for_template(chat("UA"), [])


@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "Hm.", "signature": "x"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
        {"type": "reasoning", "text": "Hm."},
    ],
)
def test_a_thinking_part_is_the_messages_reasoning(render, part):
    message = ChatMessage(role="assistant", content=[part, {"type": "text", "text": "Red."}]).for_template()
    assert message == ChatMessage(role="assistant", content="Red.", reasoning_content="Hm.").for_template()
    for family in ("magistral", "ministral"):  # as a field, and as a part
        assert "[THINK]Hm.[/THINK]" in render(family, [*chat("U"), message, *chat("U")])
    assert ChatMessage(role="user", content=[part]).for_template()["content"] == "Hm."


def test_a_refusal_beside_content_is_kept():
    assert ChatMessage(role="assistant", content="Well.", refusal="No.").for_template()["content"] == "Well.\nNo."
