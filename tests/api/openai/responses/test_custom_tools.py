"""Custom tools: their input out of a call's arguments, and their grammars in each format of calls."""

import json
import random

import pytest
from answers import Model
from llguidance import LLMatcher

from headway.api.chat.dialect import Dialect
from headway.api.openai.responses.custom_input import InputReader
from headway.api.openai.responses.request import ResponsesRequest
from headway.errors import InvalidRequestError
from headway.sampling.compiling import matcher_for

EDITS = r"""
start: "BEGIN" LF edit+ "END" LF?  // one or more
edit: "add " name LF line+ -> addition
    | "drop " name LF
name: /(.+)/
line: ("+" | "\"") /(.*)/ LF
%import common.LF
"""
SUMS = """
?start: sum
sum: sum ("+" | "-") atom | atom
atom: N | "(" sum ")" | "pi"i | ["~"] LETTER ~ 2..3
LETTER: "a".."c"
%import common.INT -> N
%import common (WS_INLINE, CR)
%ignore WS_INLINE
"""
FORMATS = ["hermes", "qwen3_coder", "gemma4"]


def input_in(pieces):
    reader = InputReader()
    return [*map(reader.feed, pieces), reader.finish()]


@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_input_is_streamed_unescaped_wherever_the_arguments_are_cut(ensure_ascii):
    text = 'a "b" \\u0041 \\\\ \n\t天 🌦🌦 /'
    arguments = json.dumps({"input": text, "other": "x"}, ensure_ascii=ensure_ascii)
    for pieces in [list(arguments), *([arguments[:cut], arguments[cut:]] for cut in range(len(arguments)))]:
        *streamed, rest = input_in(pieces)
        assert ("".join(streamed), rest) == (text, "")


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"input": "raw\nbreak \\d \\user"}', "raw\nbreak \\d \\user"),
        ('{"input": "half \\ud83c!"}', "half \ufffd!"),
        ('{"input": "cut \\u00', "cut "),
        ('{"patch": "another key"}', "another key"),
        ('{"first": 1, "input": "second"}', "second"),
        ('{"a": 1}', '{"a": 1}'),
        ("no JSON", "no JSON"),
    ],
)
def test_input_is_found_in_arguments_that_stray(arguments, text):
    assert "".join(input_in(arguments)) == "".join(input_in([arguments])) == text


def functions_for(definition, syntax="lark", tool_choice="required"):
    tool = {"type": "custom", "name": "f", "format": {"type": "grammar", "syntax": syntax, "definition": definition}}
    body = ResponsesRequest.model_validate({"input": "Hi", "tools": [tool], "tool_choice": tool_choice})
    return body.to_conversation()[0].tools


def model_of(parser):
    tags = {
        tag: 257 + index for index, tag in enumerate(["<|tool_call>", "<tool_call|>", '<|"|>'] * (parser == "gemma4"))
    }
    return Model(Dialect.detect("{{ messages }}", tags, parser, None), tags)


@pytest.mark.parametrize("parser", FORMATS)
@pytest.mark.parametrize(
    ("syntax", "definition", "allowed", "refused"),
    [
        ("lark", EDITS, ['BEGIN\nadd a\\b\n+"é"\n"\ndrop c\nEND'], ["BEGIN\nEND", "BEGIN\nadd a\nEND"]),
        ("lark", SUMS, ["1", "(1 + (PI - 23))+ ~abc", "1+" * 99 + "1"], ["(1", "1+", "a", "abca", "ad"]),
        ("regex", r'^\d+"|x\$$', ['12"', "x$"], ['a12"', "x", '1"x$']),
    ],
    ids=["edits", "sums", "regex"],
)
def test_forced_call_follows_the_grammar(parser, syntax, definition, allowed, refused):
    model, tools = model_of(parser), functions_for(definition, syntax)
    fresh, spell = model.matcher(tools, parallel=False), model.dialect.call_format.spell
    calls = {text: spell([("f", json.dumps({"input": text}, ensure_ascii=False))]) for text in allowed + refused}
    assert [text for text, call in calls.items() if model.follows(fresh.deep_copy(), call)] == allowed


def test_whatever_a_forced_call_holds_follows_the_grammar_as_llguidance_reads_it():
    definition = 'start: item ("," item){0,2}\nitem: "[" start "]" | /[ab"]/ | "\\n"'
    model, rng = model_of("hermes"), random.Random(0)
    texts = {model.babble(functions_for(definition), rng)[0][1]["input"] for _ in range(30)}
    assert any("[" in text for text in texts)
    for text in texts:
        assert model.follows(matcher_for(LLMatcher.grammar_from_lark(definition), model.guide), text), text


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        ('rule: "a"', "'start' is not defined"),
        ("start: missing", "'missing' is not defined"),
        ('start: ("a"', r"a '\)' is missing"),
        ('start: "a")', "not Lark"),
        ('start: * "a"', "not Lark"),
        ("start: start", "no text follows it"),
        ('start: "a"\nstart: "b"', "defined twice"),
        ('start: "a"\n%declare X', "is no definition"),
        ("start: X\n%import common.X", "common.X can't be imported"),
        ("start: " + "(" * 5000 + '"a"' + ")*" * 5000, "60 levels"),
        ("start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(99)) + 'r99: "a"', "65536 characters"),
        (f'B: "{"b" * 1000}"\nA: {"B " * 60}\nstart: {"A " * 30_000}', "65536 characters"),
        ("start: " + '"a" ' * 20_000, "at most 65536"),
        ("start: /(?=a)b/", "can't be enforced"),
    ],
    ids=lambda value: value[:20],
)
def test_grammar_that_cannot_be_enforced_is_refused_only_in_a_forced_call(definition, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        model_of("hermes").matcher(functions_for(definition), parallel=False)
    (shown,) = functions_for(definition, tool_choice="auto")
    assert definition in shown.parameters["properties"]["input"]["description"]
