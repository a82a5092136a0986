"""Reads the formats whose calls are more than JSON after a tag."""

import itertools
import json
import random
import re
import sys

import pytest
from answers import Answer, merge, schema

from headway.api.chat.dialect import Dialect
from headway.api.chat.formats.turn_format import ReasoningPreamble
from headway.api.chat.parsing.json_values import MAX_NESTING
from headway.api.chat.parsing.parts import CallArguments, Content, Tool
from headway.engine.processing.detokenizer import Stops, StopScanner

STRING = {"type": "string"}
TOOLS = [Tool("f", parameters=schema(a=STRING, b={"type": "integer"})), Tool("g")]
F, G = ("f", '{"a": "x", "b": 1}'), ("g", "{}")
XML = ["qwen xml", "glm4.5", "glm4.7"]
FAMILIES = [*XML, "gemma4", "harmony", "deepseek v3", "deepseek v3.1", "kimi"]
CALLS, CALL, SEP, CALL_END, CALLS_END = (
    f"<\uff5ctool▁{name}\uff5c>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
)
NEXT = "<|end|><|start|>assistant"
Q = '<|"|>'


@pytest.fixture
def parse(dialects):
    def whole_and_by_character(family, text, state="optional", tools=TOOLS, **options):
        answer = merge(dialects[family], [text], state, tools=tools, **options)
        assert merge(dialects[family], text, state, tools=tools, **options) == answer
        return answer

    return whole_and_by_character


@pytest.fixture
def spell(dialects):
    return lambda family, *calls: dialects[family].call_format.spell(calls).removeprefix(NEXT)


def qwen(name, *parameters):
    return f"<tool_call>\n<function={name}>\n{''.join(parameters)}</function>\n</tool_call>"


def parameter(key, text):
    return f"<parameter={key}>\n{text}\n</parameter>\n"


def kimi(call_id, arguments):
    return f"<|tool_call_begin|>{call_id}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>"


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen xml", qwen("f", parameter("a", "x"), parameter("b", "1")) + "\n" + qwen("g")),
        ("qwen xml", "<function=f><parameter=a>x</parameter><parameter=b> 1 </parameter></function>" + qwen("g")),
        ("qwen xml", qwen("f", "<parameter=a>\nx\n", "<parameter=b>\n1\n") + qwen("g").removesuffix("</tool_call>")),
        ("qwen xml", f'<tool_call>\n{{"name": "f", "arguments": {F[1]}}}\n</tool_call>' + qwen("g")),
        (
            "glm4.5",
            "\n<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>x</arg_value>\n<arg_key>b</arg_key>\n"
            "<arg_value>1</arg_value>\n</tool_call>\n<tool_call>g\n</tool_call>",
        ),
        (
            "glm4.5",
            "<tool_call>f<arg_key>a</arg_key><arg_value>x</arg_value><arg_key>b</arg_key><arg_value>1</tool_call>"
            "<tool_call>g</tool_call>",
        ),
        ("gemma4", f"<|tool_call>call:f{{a:{Q}x{Q},b:1}}<tool_call|><|tool_call>call:g{{}}<tool_call|>"),
        ("gemma4", f"<|tool_call>call:f{{ {Q}a{Q} : x , b: 1, }}}}<|tool_call>call:g{{}}"),
        ("gemma4", f"<|tool_call>call:f{F[1]}<tool_call|>\n<|tool_call>call:g{{}}<tool_call|>"),
        (
            "harmony",
            f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{F[1]}<|call|>"
            "<|start|>assistant to=functions.g<|channel|>commentary json<|message|>{}",
        ),
        (
            "harmony",
            f" to=functions.f<|channel|>analysis code<|message|>{F[1]}{NEXT}"
            "<|channel|>commentary to=g<|message|><|end|>",
        ),
        (
            "deepseek v3",
            f"{CALLS}{CALL}function{SEP}f\n```json\n{F[1]}\n```{CALL_END}\n"
            f"{CALL}function{SEP}g\n```json\n{{}}\n```{CALL_END}{CALLS_END}",
        ),
        ("deepseek v3", f"{CALL}f{SEP}{F[1]}{CALL_END}{CALL}g{SEP}{CALL_END}"),
        ("deepseek v3.1", f"{CALLS}{CALL}f{SEP}{json.dumps(F[1])}{CALL_END}{CALL}g{SEP}{{}}{CALL_END}{CALLS_END}"),
        (
            "kimi",
            f"<|tool_calls_section_begin|> {kimi(' functions.f:7 ', F[1])} {kimi('g', '{}')} "
            "<|tool_calls_section_end|>",
        ),
    ],
)
def test_calls_are_read_however_the_model_spells_them(parse, family, text):
    assert parse(family, text) == Answer(calls=[F, G])
    assert parse(family, text, parallel=False) == Answer(calls=[F])


TEXTS = [
    *[
        "",
        " a ",
        "\n\na\n\n",
        "123",
        "null",
        '{"k": 1}',
        "\"q' \\ \\n \t",
        "é 天気 🌦",
        "<b>1 &lt; 2</b>",
        "a,b:c}]",
        "```",
    ],
    *["</parameter>", "a\n</parameter>\nb", "<parameter=b>", "\n<parameter=z>\n", "</function>\n</tool_call>"],
    *["</arg_value>", "<arg_key>", "</tool_call><tool_call>", "</arg_value></tool_call> a", "</think>"],
    *[qwen("g", parameter("b", "2")), "<tool_call>g<arg_key>b</arg_key><arg_value>2</arg_value></tool_call>"],
    *[f"a {Q} b<tool_call|>", "<|call|><|end|>", CALL_END, "<|tool_call_end|>"],
]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_string_may_hold_any_text_and_even_the_formats_own_tags(parse, spell, family):
    for text in TEXTS:
        calls = [("f", {"a": text, "b": 1}), ("f", {"a": text})]
        answer = parse(family, spell(family, *((name, json.dumps(each, ensure_ascii=False)) for name, each in calls)))
        assert [(name, json.loads(arguments)) for name, arguments in answer.calls] == calls
        assert answer == Answer(calls=answer.calls)


@pytest.mark.parametrize(
    ("declared", "text", "value"),
    [
        (STRING, "true", "true"),
        ({"type": "STRING"}, "1.50", "1.50"),
        ({"type": "integer"}, "\n-12 ", -12),
        ({"type": "integer"}, "a dozen", "a dozen"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "False", False),
        ({"type": "array"}, ' [1, "</parameter>\\n</function>"] ', [1, "</parameter>\n</function>"]),
        ({"type": "object"}, "{'k': [True, None]}", {"k": [True, None]}),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "123", "123"),
        ({"type": ["string", "null"]}, " null", " null"),
        ({"type": "string", "nullable": True}, "null", None),
        ({"anyOf": [STRING, {"type": "integer"}]}, "12", 12),
        ({"anyOf": [STRING, {"type": "integer"}]}, "1.5", "1.5"),
        ({"oneOf": [STRING, {"type": "array"}]}, "[1]", [1]),
        ({"oneOf": [STRING, {"type": "array"}]}, "[1] a", "[1] a"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"$ref": "#/$defs/Text"}, "12", "12"),
        ({"allOf": [{"$ref": "#/$defs/Text"}, {}]}, "12", "12"),
        ({"$ref": "#/properties/a"}, "12", 12),
        ({}, '"a"', '"a"'),
        ({}, '{"k": 1}', {"k": 1}),
    ],
    ids=str,
)
def test_bare_text_gets_the_type_that_the_schema_gives_it(parse, declared, text, value):
    defined = {"$defs": {"Text": STRING, "Arguments": schema(a=declared)}}
    for parameters in (schema(a=declared), {"$ref": "#/$defs/Arguments"}):
        answer = parse("qwen xml", qwen("f", parameter("a", text)), tools=[Tool("f", parameters=parameters | defined)])
        assert json.dumps(json.loads(answer.calls[0][1])) == json.dumps({"a": value})


def test_gemmas_values_nest_and_carry_their_own_types(parse):
    answer = parse("gemma4", f"<|tool_call>call:g{{a b:[1.5,{{xml:lang:{Q}1{Q}}},[]],c:None,d:true}}<tool_call|>")
    assert answer.calls == [("g", '{"a b": [1.5, {"xml:lang": "1"}, []], "c": null, "d": true}')]


def test_what_is_nested_beyond_the_limit_stays_as_it_was_written(parse):
    def arguments(depth):
        return parse("gemma4", f"<|tool_call>call:g{{a:{'[' * depth}{Q}x{Q}{']' * depth}}}<tool_call|>").calls[0][1]

    assert json.loads(arguments(MAX_NESTING - 1))
    assert f"[{Q}x{Q}]" in arguments(MAX_NESTING)
    deep = "[" * 2000 + "]" * 2000
    assert json.loads(parse("qwen xml", qwen("g", parameter("a", deep))).calls[0][1]) == {"a": deep}


@pytest.mark.parametrize("declared", [STRING, {"type": ["string", "null"]}, {"type": "array"}], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_arguments_stream_as_they_are_written(dialects, spell, family, declared):
    value = ["Dear Ada, MORE"] if declared["type"] == "array" else "Dear Ada, MORE"
    parser = dialects[family].parser([Tool("f", parameters=schema(a=declared))], "optional", calls="auto")
    assert parser.feed(spell(family, ("f", json.dumps({"a": value}))).partition("MORE")[0])[-1].text.endswith("Ada, ")
    for piece in ["how", " are", " you"]:
        assert parser.feed(piece) == [CallArguments(piece)]


@pytest.mark.parametrize("calls", ["auto", "forced"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_cut_anywhere_is_whole_or_known_to_be_cut_and_loses_no_text(dialects, spell, family, calls):
    call = ("f", '{"a": "XYZ", "b": 789}')
    text = spell(family, call)
    for length in range(1 if calls == "forced" else text.index("XYZ"), len(text) + 1):
        answer = merge(dialects[family], [text[:length]], tools=TOOLS, calls=calls)
        assert (answer.content, answer.reasoning) == ("", ""), text[:length]
        assert answer.is_inside_call == (answer.calls != [call]), text[:length]
        assert all(each in str(answer.calls) for each in "XYZ789" if each in text[:length])


@pytest.mark.parametrize(
    ("family", "text", "answer"),
    [
        ("qwen xml", "Use <tool_call> or <function=h>.", None),
        ("qwen xml", "<tool_call>\n<function=f>\nno idea\n</function>\n</tool_call>", None),
        ("glm4.5", "The <tool_call> tag, then <arg_key>.", None),
        ("glm4.5", "The <tool_call> tag", None),
        ("qwen xml", "<tool_call>\n<function=f", Answer("<tool_call>\n<function=f", is_inside_call=True)),
        ("qwen xml", f"Look.\n\n{qwen('g')}\nDone.", Answer("Look.\n\nDone.", [G])),
        ("qwen xml", qwen("h", parameter("a", "1")) + " Done.", Answer("Done.", [("h", '{"a": 1}')])),
        ("glm4.7", "<tool_call>f<arg_key>a</arg_key>x</tool_call>", Answer(calls=[("f", "{<arg_key>a</arg_key>x")])),
        ("gemma4", "<|tool_call>I can't.<tool_call|>", Answer("I can't.")),
        ("gemma4", "<|tool_call>call:f{b:1,oops}<tool_call|>", Answer(calls=[("f", '{"b": 1, oops}')])),
        ("deepseek v3.1", f"{CALLS}{CALL}f{SEP}oops{CALL_END}{CALLS_END}", Answer("foops")),
        ("kimi", "<|tool_calls_section_begin|>No.<|tool_calls_section_end|>", Answer("No.")),
        ("harmony", "<|channel|>commentary to=functions.f<|message|>a=1", Answer(calls=[("f", "a=1")])),
        ("harmony", " Just text, to=you", None),
        ("harmony", "<|channel|>final Hello there", Answer("Hello there")),
        ("harmony", "<|channel|>analysis to=python<|message|>print(1)", Answer(reasoning="print(1)")),
    ],
)
def test_malformed_calls_lose_no_text(parse, family, text, answer):
    assert parse(family, text) == (answer or Answer(text))


@pytest.mark.parametrize(
    ("family", "state", "text", "answer"),
    [
        ("qwen xml", "open", f"Hm.\n</think>\n\n{qwen('g')}", Answer("", [G], "Hm.")),
        ("qwen xml", "open", f"Say {qwen('g')}</think>No.", Answer("No.", [], f"Say {qwen('g')}")),
        ("qwen xml", "open", f"Hm.\n{qwen('g')}\n", Answer("", [G], "Hm.")),
        ("qwen xml", "open", f"Say {qwen('g')} or", Answer("", [], f"Say {qwen('g')} or")),
        ("glm4.5", "optional", "\n<think>Hm.</think>\nHi", Answer("Hi", [], "Hm.")),
        ("glm4.5", "just closed", "\nHi", Answer("Hi")),
        ("gemma4", "optional", "<|channel>thought\nHm.\n<channel|>Hi", Answer("Hi", [], "Hm.")),
        ("gemma4", "open", "thought\n<channel|>Hi", Answer("Hi", [], "thought")),
        ("gemma4", "closed", "<|channel>thought<channel|>A<|channel>thought\nHm<channel|>B", Answer("AB", [], "Hm")),
        (
            "harmony",
            "optional",
            f"<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>final<|message|> Hi\n<|return|>",
            Answer(" Hi\n", [], "Hm."),
        ),
        (
            "harmony",
            "open",
            f"A{NEXT}<|channel|>analysis<|message|>B{NEXT}<|channel|>commentary<|message|>Wait.{NEXT}"
            "<|channel|>commentary to=functions.g<|message|>{}",
            Answer("Wait.", [G], "A\nB"),
        ),
        ("harmony", "closed", " there", Answer(" there")),
    ],
)
def test_reasoning_is_split_from_content_and_calls(parse, family, state, text, answer):
    assert parse(family, text, state) == answer
    if not answer.calls:
        assert parse(family, text, state, tools=[]) == answer


def test_without_a_reasoning_parser_harmonys_analysis_is_content(templates, added_tokens):
    parser = Dialect.detect(templates["harmony"], added_tokens["harmony"], None, "none").parser(
        [], "open", calls="auto"
    )
    assert parser.feed(f"Hm.{NEXT}<|channel|>final<|message|>Hi") == [Content("Hm.\nHi")]


@pytest.mark.parametrize(
    ("family", "ending", "state"),
    [
        ("qwen xml", "<think>\n", "open"),
        ("qwen xml", "</think>\n\n", "closed"),
        ("glm4.5", "</think>", "just closed"),
        ("glm4.7", "</think>", "closed"),
        ("gemma4", "<|channel>thought\n", "open"),
        ("gemma4", "<|channel>thought\n<channel|>", "closed"),
        ("harmony", "<|start|>assistant", "optional"),
        ("harmony", "<|channel|>final<|message|>", "closed"),
    ],
)
def test_the_prompts_ending_tells_where_the_answer_begins(dialects, family, ending, state):
    assert dialects[family].turn_format.state_after(ending) == state


@pytest.mark.parametrize(
    ("family", "preamble"),
    [
        ("harmony", f"<|channel|>analysis<|message|>a cat{NEXT}<|channel|>final<|message|>"),
        ("gemma4", "<|channel>thought\na cat<channel|>"),
    ],
)
def test_stop_strings_apply_only_after_the_reasoning_and_its_markup(dialects, family, preamble):
    scanner = StopScanner(Stops(["a"]), preamble=ReasoningPreamble(dialects[family].turn_format, "optional"))
    assert "".join(map(scanner.add, preamble + "the ca")) == preamble + "the c"
    assert scanner.found == "a"


@pytest.mark.parametrize("family", FAMILIES)
def test_the_answer_does_not_depend_on_how_the_text_is_cut(dialects, spell, family):
    rng, dialect = random.Random(family), dialects[family]
    tags = [*dialect.call_format.tags, *dialect.turn_format.tags]
    pieces_of_call = re.split(f"({'|'.join(map(re.escape, tags))})", spell(family, F))
    beginnings = list(itertools.accumulate(pieces_of_call))
    scraps = [
        *tags,
        *tags,
        *beginnings,
        "call:",
        "thought",
        "analysis",
        "final",
        "function",
        "null",
        *'fgab1{}[]<>",: \n',
    ]
    for _ in range(150):
        text = "".join(rng.choices(scraps, k=rng.randrange(12)))
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(len(text) + 1)))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        state = rng.choice(["open", "closed", "optional"])
        options = {"calls": rng.choice(["auto", "auto", "forced", "none"]), "parallel": rng.random() < 0.7}
        answer = merge(dialect, [text], state, tools=TOOLS, **options)
        assert merge(dialect, pieces, state, tools=TOOLS, **options) == answer, text
        assert not any(token in answer.content + answer.reasoning for token in dialect.control_tokens), text


@pytest.mark.parametrize(
    ("family", "head", "repeated"),
    [
        ("qwen xml", "<function=f>", "<parameter=a>\n\n<parameter=z>\n</parameter>\n"),
        ("qwen xml", "<function=f><parameter=a></parameter>", " "),
        ("glm4.7", "", "<tool_call>g<arg_key>a</arg_key><arg_value><arg_key></arg_value></tool_call>"),
        ("gemma4", "", "<|channel><|tool_call><tool_call|>"),
        ("gemma4", "<|tool_call>call:f{", "a:"),
        ("harmony", "", "<|channel|>a "),
    ],
)
def test_work_grows_in_proportion_to_the_text(dialects, family, head, repeated):
    def calls_made(count):
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            merge(dialects[family], [head, *[repeated] * count], tools=TOOLS)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls_made(160) < 4.6 * calls_made(40)
