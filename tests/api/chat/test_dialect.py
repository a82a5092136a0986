import copy
import json
import re

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from headway.api.chat.dialect import Dialect, check_parser_names
from headway.api.chat.formats.turn_format import ReasoningTags
from headway.api.chat.parsing.parts import Tool
from headway.errors import StartupError

TOOLS = [Tool("weather", "Tells the weather", {"type": "object", "properties": {"city": {}}}), Tool("now")]
QUESTION = {"role": "user", "content": "Is it warm?"}


def calling(*calls, content=None):
    tool_calls = [
        {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": arguments}}
        for call_id, arguments in calls
    ]
    return {"role": "assistant", "content": content, "tool_calls": tool_calls}


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


HISTORY = [
    QUESTION,
    calling(("call_1", '{"city": "Zürich"}'), ("call_2", '{"city": "Oslo"}')),
    result("call_2", "cold"),
    result("call_1", "mild"),
    {"role": "user", "content": "And tomorrow?"},
]


@pytest.fixture
def render(dialects, templates):
    def prompt(family, messages, tools=TOOLS):
        conversation, described = dialects[family].for_template(messages, tools)
        return render_jinja_template([conversation], described, chat_template=templates[family])[0][0]

    return prompt


@pytest.mark.parametrize(
    ("family", "description"),
    [
        ("plain", "hermes tool calls, prompted by the server; no reasoning"),
        ("hermes", "hermes tool calls, prompted by the chat template; no reasoning"),
        ("qwen3", "hermes tool calls, prompted by the chat template; reasoning between <think> and </think>"),
        ("llama", "llama3_json tool calls, prompted by the chat template; no reasoning"),
        ("mistral", "mistral tool calls, prompted by the chat template; no reasoning"),
        ("magistral", "mistral tool calls, prompted by the chat template; reasoning between [THINK] and [/THINK]"),
        ("phi", "phi4_mini_json tool calls, prompted by the chat template; no reasoning"),
        ("functools", "phi4_mini_json tool calls, prompted by the chat template; no reasoning"),
        ("xml", "hermes tool calls, prompted by the server; no reasoning"),
        ("qwen xml", "qwen3_coder tool calls, prompted by the chat template; reasoning between <think> and </think>"),
        ("glm4.5", "glm45 tool calls, prompted by the chat template; reasoning between <think> and </think>"),
        ("glm4.7", "glm47 tool calls, prompted by the chat template; reasoning between <think> and </think>"),
        ("harmony", "openai tool calls, prompted by the chat template; reasoning in the analysis channel"),
        (
            "gemma4",
            "gemma4 tool calls, prompted by the chat template; reasoning between <|channel>thought and <channel|>",
        ),
        ("deepseek v3", "deepseek_v3 tool calls, prompted by the server; no reasoning"),
        ("deepseek r1", "deepseek_v3 tool calls, prompted by the server; reasoning between <think> and </think>"),
        ("deepseek v3.1", "deepseek_v31 tool calls, prompted by the server; reasoning between <think> and </think>"),
        ("kimi", "kimi_k2 tool calls, prompted by the chat template; no reasoning"),
    ],
)
def test_the_template_tells_the_dialect(dialects, family, description):
    assert dialects[family].description == description


@pytest.mark.parametrize("template", [None, "", "{% broken", "{{ raise_exception('No') }}"])
def test_a_missing_or_broken_template_does_not_stop_the_start(template):
    assert Dialect.detect(template, {}, None, None).call_format.name == "hermes"


def test_a_template_that_only_names_a_tag_keeps_its_own_list_of_tools(templates):
    dialect = Dialect.detect("Call {{ tools }} after [TOOL_CALLS]." + templates["plain"], {}, None, None)
    conversation, described = dialect.for_template(HISTORY, TOOLS)
    assert [tool["function"]["name"] for tool in described] == ["weather", "now"]
    assert conversation[1]["content"].startswith('[TOOL_CALLS][{"name": "weather"')


def test_flags_overrule_the_template(templates):
    dialect = Dialect.detect(templates["plain"], {}, "llama3_json", "deepseek_r1")
    assert dialect.turn_format == ReasoningTags("<think>", "</think>")
    assert '{"name": "function_name", "parameters": ' in dialect.for_template([QUESTION], TOOLS)[0][0]["content"]
    assert Dialect.detect(templates["qwen3"], {}, None, "none").description.endswith("no reasoning")


@pytest.mark.parametrize(
    ("family", "tool_call_parser", "reasoning_parser"),
    [
        ("qwen3", "qwen3_json", "qwen3"),
        ("qwen xml", "qwen3_coder", "qwen3"),
        ("qwen xml", "qwen3_xml", "deepseek_r1"),
        ("glm4.5", "glm47", "glm47"),
        ("glm4.7", "glm45", "glm45"),
        ("harmony", "openai", "openai_gptoss"),
        ("gemma4", "gemma4", "gemma4"),
        ("deepseek r1", "deepseek_v3", "deepseek_r1"),
        ("deepseek v3.1", "deepseek_v31", "deepseek_v3"),
        ("mistral with ids", "mistral", "mistral"),
    ],
)
def test_vllms_names_give_what_the_template_tells(
    dialects, templates, added_tokens, family, tool_call_parser, reasoning_parser
):
    named = Dialect.detect(templates[family], added_tokens[family], tool_call_parser, reasoning_parser)
    assert (named.call_format, named.turn_format) == (dialects[family].call_format, dialects[family].turn_format)


def test_either_flag_chooses_all_of_harmony_and_no_other_parser_goes_with_it(templates):
    for flags in (("openai", None), (None, "openai_gptoss")):
        assert re.fullmatch("openai tool.*analysis channel", Dialect.detect(templates["plain"], {}, *flags).description)
    with pytest.raises(StartupError, match="--tool-call-parser 'hermes' can't read the harmony format"):
        Dialect.detect(templates["harmony"], {}, "hermes", None)


def test_a_model_with_deepseeks_template_and_qwens_tokens_is_asked_for_hermes_calls(templates):
    assert Dialect.detect(templates["deepseek r1"], {"<tool_call>": 5}, None, None).call_format.name == "hermes"


def test_an_unknown_parser_is_refused_with_the_known_ones():
    with pytest.raises(StartupError, match=r"--tool-call-parser 'pythonic'.*hermes, kimi_k2, llama3_json, mistral"):
        check_parser_names("pythonic", None)
    with pytest.raises(StartupError, match=r"--reasoning-parser 'granite'.*deepseek_r1.*qwen3"):
        check_parser_names("hermes", "granite")


def test_markers_are_the_added_tokens_of_the_dialect_alone(templates):
    added = {"<s>": 1, "[TOOL_CALLS]": 5, "[ARGS]": 6, "[THINK]": 7, "<tool_call>": 8}
    dialect = Dialect.detect(templates["magistral"], added, None, None)
    assert (dialect.markers([Tool("f")]), dialect.markers([])) == ({5, 6, 7}, {7})


@pytest.mark.parametrize(("family", "shape"), [("hermes", "call_[A-Za-z0-9]{24}"), ("mistral", "[A-Za-z0-9]{9}")])
def test_call_ids_are_unique_and_fit_the_template(dialects, family, shape):
    ids = {dialects[family].call_format.new_call_id() for _ in range(100)}
    assert len(ids) == 100
    assert all(re.fullmatch(shape, call_id) for call_id in ids)


@pytest.mark.parametrize("family", ["plain", "strict", "hermes", "llama", "mistral", "magistral", "xml", "phi"])
def test_every_template_shows_the_tools_the_calls_and_the_results(render, family):
    before = copy.deepcopy(HISTORY)
    prompt = render(family, HISTORY)
    for text in [
        "Tells the weather",
        "Is it warm?",
        '{"city": "Zürich"}',
        '{"city": "Oslo"}',
        "cold",
        "mild",
        "And to",
    ]:
        assert prompt.count(text) == 1
    assert before == HISTORY


@pytest.mark.parametrize("family", ["plain", "hermes", "llama", "mistral", "nemo", "xml", "phi"])
def test_text_beside_a_call_and_broken_arguments_are_replayed(render, family):
    prompt = render(family, [QUESTION, calling(("a", '{"city": "Os'), content="Let me see."), result("a", "Error")])
    assert prompt.count("Let me see.") == 1
    assert '"{\\"city\\": \\"Os"' in prompt


@pytest.mark.parametrize("arguments", ["", " ", "null", "{}"])
def test_no_arguments_are_an_empty_object(dialects, arguments):
    (message,), _ = dialects["hermes"].for_template([calling(("a", arguments))], [])
    assert message["tool_calls"][0]["function"]["arguments"] == {}


@pytest.mark.parametrize("family", ["plain", "hermes", "llama", "mistral"])
def test_a_conversation_without_tools_is_unchanged(dialects, family):
    answer = {"role": "assistant", "content": "Yes", "reasoning_content": "Hm"}
    messages = [QUESTION, QUESTION, answer | {"tool_calls": [], "name": None}]
    assert dialects[family].for_template(messages, []) == ([QUESTION, QUESTION, answer], None)


def test_parallel_calls_take_turns_where_the_template_has_one_a_turn(render):
    assert re.findall("Zürich|Oslo|cold|mild", render("llama", HISTORY)) == ["Zürich", "mild", "Oslo", "cold"]


@pytest.mark.parametrize("family", ["plain", "hermes"])
def test_results_take_the_order_of_their_calls(render, family):
    assert re.findall("Zürich|Oslo|cold|mild", render(family, HISTORY)) == ["Zürich", "Oslo", "mild", "cold"]


def test_results_with_unknown_or_repeated_ids_are_all_kept(render):
    messages = [QUESTION, calling(("a", "{}"), ("a", "{}")), result("b", "R1"), result("a", "R2"), result("a", "R3")]
    assert re.findall(r"R\d", render("llama", messages)) == ["R2", "R3", "R1"]


def test_short_ids_still_pair_calls_with_results(dialects):
    messages = [calling(("abcdefghi", "{}"), ("x_123456789", "{}"), ("y_123456789", "{}")), result("y_123456789", "")]
    (turn, answer), _ = dialects["mistral"].for_template(messages, [])
    ids = [call["id"] for call in turn["tool_calls"]]
    assert ids[0] == "abcdefghi"
    assert len(set(ids)) == 3
    assert answer["tool_call_id"] == ids[2]


def test_written_tools_join_the_system_message(dialects):
    (system, question), described = dialects["plain"].for_template(
        [{"role": "system", "content": "Be brief."}, QUESTION], TOOLS
    )
    assert system["content"].startswith("Be brief.\n\nYou can call")
    assert (question, described) == (QUESTION, None)


def test_phi_gets_its_tools_in_the_system_message_and_its_calls_in_its_own_tags(render):
    head, tools, tail = re.split(r"<\|/?tool\|>", render("phi", [{"role": "system", "content": "Be brief."}, *HISTORY]))
    assert head == "<system>Be brief."
    assert [tool["name"] for tool in json.loads(tools)] == ["weather", "now"]
    calls = ", ".join(f'{{"name": "weather", "arguments": {{"city": "{city}"}}}}' for city in ("Zürich", "Oslo"))
    assert f"<assistant><|tool_call|>[{calls}]<|/tool_call|><tool>mild<tool>cold<user>And" in tail


def test_tools_in_a_system_message_alone_do_not_make_a_model_phi(templates):
    template = templates["phi"].replace("|", "")
    assert Dialect.detect(template, {}, None, None).description.startswith("hermes tool calls, prompted by the server")


OWN_FORMATS = ["qwen xml", "glm4.5", "harmony", "gemma4", "deepseek v3", "deepseek r1", "deepseek v3.1", "kimi"]


@pytest.mark.parametrize("family", OWN_FORMATS)
def test_rounds_of_calls_are_replayed_in_order_and_in_the_familys_own_format(dialects, render, family):
    messages = [QUESTION, calling(("a", '{"city": "C1"}'), content="B1"), result("a", "R1")]
    messages += [{"role": "assistant", "content": "A1"}, QUESTION]
    messages += [calling(("b", '{"city": "C2"}'), content="B2") | {"reasoning_content": "Hm."}, result("b", "R2")]
    prompt = render(family, messages).partition(QUESTION["content"])[2]
    assert re.findall(r"[A-Z]\d", prompt) == ["B1", "C1", "R1", "A1", "B2", "C2", "R2"]
    assert prompt.count(dialects[family].call_format.opener) == 2
    assert "<tool_response>" not in prompt


@pytest.mark.parametrize("family", OWN_FORMATS)
def test_broken_arguments_and_a_result_without_its_call_are_shown(render, family):
    messages = [QUESTION, result("lost", "R1"), QUESTION, calling(("a", '{"city": "C2')), result("a", "R2")]
    assert re.findall(r"[A-Z]\d", render(family, messages)) == ["R1", "C2", "R2"]


def test_kimis_ids_name_the_tool_and_count_through_the_conversation(render):
    prompt = render("kimi", [*HISTORY, calling(("call_1", "{}")), result("call_1", "hot")])
    assert re.findall(r"functions.weather:(\d)(\w*)", prompt) == [
        *[("0", ""), ("1", ""), ("0", "mild"), ("1", "cold")],
        *[("2", ""), ("2", "hot")],
    ]


def test_harmony_gets_reasoning_as_analysis_and_the_text_beside_it_as_commentary(render):
    prompt = render("harmony", [QUESTION, calling(("a", "{}"), content="One moment.") | {"reasoning_content": "Hm."}])
    assert "analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>One moment.<|end|>" in prompt


def test_harmonys_template_gets_a_default_that_it_can_print(render):
    tool = Tool("f", parameters={"properties": {"level": {"enum": [1, 2], "default": 2}}})
    assert "default 2" in render("harmony", [QUESTION], [tool])


@pytest.mark.parametrize(("effort", "level"), [("none", "low"), ("minimal", "low"), ("low", "low"), ("max", "high")])
def test_harmony_gets_only_the_efforts_that_its_models_know(templates, effort, level):
    assert prompt_at(effort, templates["harmony"]).startswith(f"Effort: {level}.")


def thinking_unless(condition):
    return "{% if " + condition + " %}<think></think>{% else %}<think>{% endif %}"


def prompt_at(effort, template):
    dialect = Dialect.detect(template, {}, None, None)
    conversation, _ = dialect.for_template([QUESTION], [], effort)
    return render_jinja_template([conversation], chat_template=template, **dialect.variables_for(effort))[0][0]


@pytest.mark.parametrize(
    "is_off",
    [
        "enable_thinking is false",
        "not enable_thinking",
        "thinking is defined and not thinking",
        "not (thinking if thinking is defined else enable_thinking)",
        "thinking_mode == 'disabled'",
        "thinking_budget == 0",
        "reasoning_effort == 'none'",
        "reasoning_effort == 'no_think'",
        "reasoning_effort in ['low', 'minimal']",
        "messages[0].role == 'system' and '/no_think' in messages[0].content",
    ],
)
def test_no_effort_turns_thinking_off_and_a_high_one_on(templates, is_off):
    template = templates["plain"] + thinking_unless(is_off)
    assert prompt_at("none", template).endswith("<think></think>")
    assert prompt_at("high", template).endswith("<think>")


@pytest.mark.parametrize(
    ("effort", "level"), [("none", "low"), ("minimal", "low"), ("medium", "medium"), ("max", "high"), (None, "medium")]
)
def test_an_effort_that_the_template_refuses_becomes_the_nearest_that_it_takes(templates, effort, level):
    template = """{% set level = reasoning_effort | default('medium') %}
        {%- if level not in ['low', 'medium', 'high'] %}{{ raise_exception('No') }}{% endif %}{{ level }}"""
    assert prompt_at(effort, template + templates["plain"]).startswith(level + "<user>")


@pytest.mark.parametrize("effort", ["none", "low", "max"])
@pytest.mark.parametrize("extra", ["", "<think>", "{# no thinking, no /no_think #}"])
def test_an_effort_changes_nothing_where_the_template_has_no_setting(templates, effort, extra):
    assert prompt_at(effort, templates["plain"] + extra) == prompt_at(None, templates["plain"] + extra)
