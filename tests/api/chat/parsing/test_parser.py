import json
import random
import sys

import pytest
from answers import TOOLS, Answer, merge

from headway.api.chat.parsing.parts import CallArguments, CallStart, Content

F, G = ("f", '{"a": 1}'), ("g", "{}")
F_JSON, G_JSON = '{"name": "f", "arguments": {"a": 1}}', '{"name": "g", "arguments": {}}'


def tagged(text):
    return f"<tool_call>\n{text}\n</tool_call>"


@pytest.fixture
def parse(dialects):
    def whole_and_by_character(family, text, *arguments, **options):
        answer = merge(dialects[family], [text], *arguments, **options)
        assert merge(dialects[family], text, *arguments, **options) == answer
        return answer

    return whole_and_by_character


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", f"\n{tagged(F_JSON)}\n{tagged(G_JSON)}\n"),
        ("hermes", tagged(f"[{F_JSON}, {G_JSON}]")),
        ("hermes", tagged(f"{F_JSON}\n{G_JSON}")),
        ("hermes", f"<tool_call>{F_JSON}<tool_call>{G_JSON}"),
        ("hermes", tagged(F_JSON + "}") + tagged(G_JSON[:-1])),
        ("hermes", tagged('{"arguments": {"a": 1}, "name": "f"}') + tagged('{"name": "g"}')),
        ("hermes", tagged('{"name":"f","parameters":{"a": 1}}') + tagged('{"name": "g", "arguments": null}')),
        ("hermes", tagged(r'{"name": "f", "arguments": "{\"a\": 1}"}') + tagged('{"name": "g", "arguments": ""}')),
        ("hermes", tagged('{ "id" : 7 , "name" : "\\u0066" , "arguments" : {"a": 1} , "x" : [1] }') + tagged(G_JSON)),
        ("llama", f" {F_JSON}; {G_JSON}"),
        ("llama", f"[{F_JSON}, {G_JSON}]"),
        ("llama", '<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": 1}}<|python_tag|>' + G_JSON),
        ("mistral", f"[TOOL_CALLS] [{F_JSON}, {G_JSON}]"),
        ("mistral", f'[TOOL_CALLS][{F_JSON[:-1]}, "id": "abcdefghi"}}][TOOL_CALLS][{G_JSON}]'),
        ("magistral", '[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]g[ARGS]{}'),
        ("magistral", '[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"a": 1}\n[TOOL_CALLS]g{}'),
        ("magistral", '[TOOL_CALLS]f[ARGS]"{\\"a\\": 1}"[TOOL_CALLS]g[ARGS]null'),
        ("magistral", f"[TOOL_CALLS][{F_JSON}, {G_JSON}]"),
        ("phi", f"<|tool_call|>[{F_JSON}, {G_JSON}]<|/tool_call|>"),
        ("phi", f"<|tool_call|>{F_JSON}<|/tool_call|><|tool_call|>[{G_JSON}]"),
        ("phi", f"[{F_JSON}, {G_JSON}]<|/tool_call|>"),
        ("phi", f'<|tool_call|>[{{"type": "function", "function": {F_JSON}}}, {{"function": {G_JSON}}}]<|/tool_call|>'),
        ("functools", f"functools[{F_JSON}, {G_JSON}]"),
    ],
)
def test_calls_are_read_however_the_model_spells_them(parse, family, text):
    assert parse(family, text) == Answer(calls=[F, G])
    assert parse(family, text, parallel=False) == Answer(calls=[F])


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", " 1 < 2, and <tool_cal \n"),
        ("hermes", "Use the <tool_call> tag, then </tool_call>. "),
        ("hermes", "It starts with <tool_call>"),
        ("hermes", F_JSON),
        ("hermes", tagged("{'name': 'f'}")),
        ("hermes", tagged('{"name": "f", "city": "Paris"}')),
        ("hermes", tagged('{"name": 3, "arguments": {}}')),
        ("hermes", tagged('{"name": "f", "arguments": [1]}')),
        ("hermes", tagged('{"name": "f", "arguments": "one"}')),
        ("hermes", tagged('{"arguments": {"a": }, "name": "f"}')),
        ("hermes", tagged('{"arguments": {"a": 1}}')),
        ("hermes", tagged('{"arguments": ' + "[" * 2000 + "]" * 2000 + ', "name": "f"}')),
        ("hermes", json.dumps({"example": tagged(F_JSON)})),
        ("hermes", tagged("<function=f>\n<parameter=a>\n1\n</parameter>\n</function>")),
        ("llama", '{"name": "Ada", "age": 36}'),
        ("llama", '{"name": "Ada", "parameters": {}}'),
        ("llama", '{"name": "f", "description": "A tool", "parameters": {}}'),
        ("llama", f'{{"example": {F_JSON}}}'),
        ("llama", f"Write {F_JSON} to call it."),
        ("llama", "\n[1, 2] {}"),
        ("llama", '{"name": "f'),
        ("mistral", "[TOOL] [1]"),
        ("phi", '[{"name": "Ada", "arguments": {}}]'),
        ("phi", '{"function": "f"}'),
        ("functools", "import functools\nfunctools.cache"),
    ],
    ids=lambda value: value[:40],
)
def test_text_that_only_looks_like_a_call_is_content(parse, family, text):
    assert parse(family, text) == Answer(text)


@pytest.mark.parametrize(
    ("family", "text", "content"),
    [
        ("llama", "<|python_tag|>print(1)", "print(1)"),
        ("mistral", "[TOOL_CALLS]I can't.", "I can't."),
        ("magistral", "a[ARGS]b[/THINK]c[TOOL_CALLS][TOOL_CALLS][ARGS]d", "abcd"),
        ("magistral", "[TOOL_CALLS][THINK]a", "a"),
    ],
)
def test_control_tokens_are_never_content(dialects, parse, family, text, content):
    assert parse(family, text).content == content
    assert merge(dialects[family], [text], calls="none").content == content


@pytest.mark.parametrize(
    ("text", "content"),
    [
        (f"Let me see.\n\n{tagged(F_JSON)}\n", "Let me see."),
        (f"\n{tagged(F_JSON)}\n\nDone. ", "Done. "),
        (f"Before\n{tagged(F_JSON)}\nafter", "Before\nafter"),
        (f"Before{tagged(F_JSON)} after", "Before after"),
        (f"<tool_call>oops {tagged(F_JSON)}", "<tool_call>oops"),
    ],
)
def test_text_beside_a_call_is_kept_without_the_padding(parse, text, content):
    assert parse("hermes", text) == Answer(content, [F])


def test_tags_and_brackets_inside_a_string_are_arguments(parse):
    arguments = json.dumps({"text": '} " \\ </tool_call> <tool_call> </think> é', "list": [{"b": [1]}]})
    assert parse("qwen3", tagged(f'{{"name": "f", "arguments": {arguments}}}')) == Answer(calls=[("f", arguments)])


def test_a_missing_bracket_does_not_swallow_the_next_call(parse):
    answer = parse("hermes", '<tool_call>{"name": "f", "arguments": {"a": [1</tool_call>' + tagged(G_JSON))
    assert answer == Answer(calls=[("f", '{"a": [1'), G])


def test_a_tagged_call_of_an_unknown_tool_goes_out(parse):
    assert parse("hermes", tagged('{"name": "h", "arguments": {}}')).calls == [("h", "{}")]


def test_half_a_surrogate_pair_in_quoted_arguments_stays_escaped(parse):
    answer = parse("hermes", tagged(r'{"name": "f", "arguments": "{\"a\": \"\ud83d\"}"}'))
    assert answer.calls == [("f", r'{"a": "\ud83d"}')]


@pytest.mark.parametrize(
    ("family", "head"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": '),
        ("llama", '{"name": "f", "parameters": '),
        ("mistral", '[TOOL_CALLS][{"name": "f", "arguments": '),
        ("magistral", "[TOOL_CALLS]f[ARGS]"),
    ],
)
def test_arguments_stream_as_they_are_written(dialects, family, head):
    parser = dialects[family].parser(TOOLS, "closed", calls="auto")
    assert parser.feed(head + "{") == [CallStart("f"), CallArguments("{")]
    for piece in ['"a', '": "<', "\\", 'n"', ", "]:
        assert parser.feed(piece) == [CallArguments(piece)]
    assert parser.finish() == []
    assert parser.is_inside_call


@pytest.mark.parametrize("family", ["hermes", "llama", "mistral", "magistral"])
def test_a_forced_call_cut_anywhere_is_whole_or_known_to_be_cut(dialects, family):
    text = dialects[family].call_format.spell([F])
    whole_from = text.index(F[1]) + len(F[1])
    for length in range(1, len(text) + 1):
        answer = merge(dialects[family], [text[:length]], "closed", calls="forced")
        assert answer.content == ""
        assert answer.is_inside_call == (length < whole_from)
        assert (answer.calls == [F]) == (length >= whole_from)


def test_a_call_cut_before_its_arguments_is_content(parse):
    assert parse("hermes", '<tool_call>{"name": "f", "ar') == Answer(
        '<tool_call>{"name": "f", "ar', is_inside_call=True
    )


def test_a_cut_in_a_call_that_is_not_wanted_does_not_count(parse):
    for length in range(len("<tool_call>\n{"), len(tagged(G_JSON))):
        assert parse("hermes", tagged(F_JSON) + tagged(G_JSON)[:length], parallel=False) == Answer(calls=[F])


def test_calls_are_content_when_tool_choice_is_none(parse):
    assert parse("qwen3", f"<think>a</think>{tagged(F_JSON)}", calls="none") == Answer(tagged(F_JSON), reasoning="a")


@pytest.mark.parametrize("family", ["plain", "qwen3", "llama", "magistral"])
def test_without_tools_and_reasoning_text_is_neither_changed_nor_delayed(dialects, family):
    parser = dialects[family].parser([], "closed", calls="auto")
    for piece in [" ", "{", "<", "[1", "<think>", "<tool_call>", F_JSON, "\n"]:
        assert parser.feed(piece) == [Content(piece)]
    assert parser.finish() == []


@pytest.mark.parametrize(
    ("state", "text", "reasoning", "content"),
    [
        ("optional", "\n<think>\nOne.\n\nTwo.\n</think>\n\nThree. ", "One.\n\nTwo.", "Three. "),
        ("optional", "<think>\n\n</think>\n\nHi", "", "Hi"),
        ("optional", " Say <think>a</think>", "", " Say <think>a</think>"),
        ("optional", "<thin", "", "<thin"),
        ("optional", "</think>\nHi", "", "Hi"),
        ("optional", f"<think>{tagged(F_JSON)}</think>No.", tagged(F_JSON), "No."),
        ("open", "Hm.</think> a</think>", "Hm.", "a</think>"),
        ("open", "<think>Hm.</think>Hi", "Hm.", "Hi"),
        ("open", "Cut </thi", "Cut </thi", ""),
        ("closed", "<think>a</think>", "", "<think>a</think>"),
    ],
)
@pytest.mark.parametrize("tools", [TOOLS, []])
def test_reasoning_is_split_from_the_answer(parse, tools, state, text, reasoning, content):
    assert parse("qwen3", text, state, tools=tools) == Answer(content, reasoning=reasoning)


def test_calls_follow_reasoning(parse):
    assert parse("magistral", '[THINK]Hm.[/THINK][TOOL_CALLS]f[ARGS]{"a": 1}') == Answer("", [F], "Hm.")


SCRAPS = [
    *["<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"],
    *["[THINK]", "[/THINK]", "<tool_", "[TOOL", F_JSON, G_JSON, F_JSON[:-2], '{"name": "f"', ', "arguments": '],
    *['"name": ', '"{}"', "null", "word", "é", *'f{}[]<>",;:\\ \n'],
]


@pytest.mark.parametrize("family", ["plain", "qwen3", "llama", "mistral", "magistral"])
def test_the_answer_does_not_depend_on_how_the_text_is_cut(dialects, added_tokens, family):
    rng = random.Random(family)
    dialect = dialects[family]
    control_tokens = [tag for tag in added_tokens[family] if tag.startswith(("[", "<|"))]
    for _ in range(600):
        text = "".join(rng.choices([*SCRAPS, *[dialect.call_format.opener] * 5], k=rng.randrange(14)))
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(len(text) + 1)))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        state = rng.choice(["open", "closed", "optional"])
        options = {"calls": rng.choice(["auto", "auto", "forced"]), "parallel": rng.random() < 0.7}
        answer = merge(dialect, [text], state, **options)
        assert merge(dialect, pieces, state, **options) == answer, text
        assert not any(token in answer.content + answer.reasoning for token in control_tokens), text
        if not answer.calls and options["calls"] == "auto" and (state == "closed" or not dialect.turn_format.tags):
            for token in control_tokens:
                text = text.replace(token, "")
            assert answer.content == text


@pytest.mark.parametrize(
    ("head", "repeated"),
    [
        ("", " "),
        ("<think>", "</thin"),
        ("", '<tool_call>{"id": ['),
        ('<tool_call>{"arguments": {"a": "', "x"),
        ('<tool_call>{"name": "f", "arguments": {"a": ', "["),
    ],
)
def test_work_grows_in_proportion_to_the_text(dialects, head, repeated):
    def calls_made(count):
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            merge(dialects["qwen3"], [head, *[repeated] * count])
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls_made(400) < 4.5 * calls_made(100)
