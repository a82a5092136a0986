"""The limits on a chat template's work and size."""

import itertools
import tracemalloc

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from headway import Chat, InvalidRequestError, StartupError
from headway.api.chat.dialect import Dialect
from headway.engine.processing import chat_template
from headway.engine.processing.chat_template import MAX_TEMPLATE_CHARACTERS, TemplateLimitError, limited
from headway.engine.processing.tokenizer import ModelTokenizer, check_chat_template

HELLO = [{"role": "user", "content": "Hello"}]
ECHO = "{% for m in messages %}{{ m.content }};{% endfor %}"
FOR_EVER = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


def render(template, messages=HELLO, **options):
    return render_jinja_template([messages], chat_template=template, **options)[0][0]


def doubling(start, twice):
    return f"{{% set n = namespace(x={start}) %}}{{% for _ in range(99) %}}{{% set n.x = {twice} %}}{{% endfor %}}"


@pytest.fixture(autouse=True)
def stopped_clock(monkeypatch):
    monkeypatch.setattr(chat_template, "thread_time", lambda: 0)


@pytest.fixture
def few_steps(monkeypatch):
    monkeypatch.setattr(chat_template, "MAX_STEPS", 20_000)


@pytest.mark.parametrize(
    "template",
    [
        FOR_EVER,
        "{% set r = range(99999) %}{% for a in range(99) %}{% for b in r if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% for a in [1, 2] recursive %}{% if loop.depth < 60 %}{{ loop([1, 2]) }}{% endif %}{% endfor %}",
        "{% macro f(x) %}{{ f(x[1:]) }}{% endmacro %}{{ f('x' * 2000000) }}",
    ],
)
def test_endless_work_is_stopped(few_steps, template):
    with pytest.raises(TemplateLimitError, match="takes more than 20000 steps"):
        render(limited(template))


def test_slow_steps_are_stopped_by_the_clock(monkeypatch):
    monkeypatch.setattr(chat_template, "thread_time", itertools.count().__next__)
    with pytest.raises(TemplateLimitError, match="takes more than 2 seconds"):
        render(limited(FOR_EVER))


@pytest.mark.parametrize(
    "template",
    [
        *(
            "{% set k = 'x' * 10000 %}{{ " + expression + " }}"
            for expression in [
                *("'x' * 10 ** 8", "10 ** 7 * [0]", "7 ** 10000000", "1 | round(-1000000)"),
                *("'x' | center(100000000)", "'x'.ljust(10 ** 8)", "'\t'.expandtabs(10 ** 8)"),
                *("'%100000000d' % 1", "'%*d' | format(10 ** 8, 1)", "'{:100000000}'.format(1)"),
                *("'{:{}}'.format(1, 10 ** 8)", "('{0}' * 10000).format(k)", "k.translate({120: k})"),
                *("k | replace('x', k)", "k.replace('', k)", "k | join(k)", "k.join(k | map('upper'))"),
                *("k | join('\n') | indent(10000)", "k | wordwrap(1, wrapstring=k)", "[1] | tojson(indent=10 ** 8)"),
                "[1] | batch(10 ** 7, 0) | list",
            ]
        ),
        *(doubling("'x'", twice) for twice in ("n.x + n.x", "n.x ~ n.x", "[n.x, n.x]", "dict(a=n.x, b=n.x)")),
        doubling("3", "n.x * n.x"),
        "{% for _ in range(99999) %}" + "x" * 1000 + "{% endfor %}",
        "{% set text %}{% for _ in range(99999) %}" + "x" * 1000 + "{% endfor %}{% endset %}",
    ],
    ids=lambda template: template.removeprefix("{% set k = 'x' * 10000 %}")[:80],
)
def test_a_huge_value_is_refused_before_it_takes_the_memory(template):
    limited(ECHO)  # imports
    tracemalloc.start()
    try:
        with pytest.raises(TemplateLimitError, match=r"builds .*more than \d+ (characters|bits)"):
            render(limited(template))
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("options", [{"add_generation_prompt": True}, {"continue_final_message": True}])
def test_a_template_within_the_limits_renders_as_in_transformers(options):
    template = """
    {% macro quote(text, mark='"') %}{{ mark ~ text ~ mark }}{% endmacro %}
    {% set ns = namespace(seen=[]) %}{% set a, b = 1, 2 ** 3 % 5 %}
    {{ bos_token }}{{ missing }}{{ none }}{{ [a, (b, 1.5 * 2)] }}{{ '%s-%03d' % ('é', 7) }}{{ '{:>4}'.format(a) }}
    {{ tools | tojson(indent=2) | indent(4) }}{{ strftime_now('%%') }}{{ range }}
    {% for m in messages[::-1] if m.role %}{% set ns.seen = ns.seen + [m.role] %}{{ loop.revindex }}{% endfor %}
    {{ ', '.join(ns.seen) }}{{ messages | map(attribute='role') | join('|') | replace('|', '<') }}
    {% for m in messages %}
        {% if loop.index > 5 %}{% break %}{% endif %}
        {% generation %}{{ quote(m.content.replace('l', 'L', 1) if loop.first else m.content) }}{% endgeneration %}
    {% endfor %}{{ add_generation_prompt }}"""
    messages = [*HELLO, {"role": "assistant", "content": "Hi"}]
    options = options | {"tools": [{"name": "ü", "n": [1]}], "bos_token": "<s>", "range": "shadowed"}
    assert render(limited(template), messages, **options) == render(template, messages, **options)


def test_a_namespace_does_not_spell_out_what_it_holds():
    assert render(limited(doubling("'x'", "namespace(a=n.x, b=n.x)") + "{{ n.x }}")) == "<Namespace>"


def test_the_limits_grow_with_the_chat(few_steps):
    long = [{"role": "user", "content": "x" * 3_000_000}]
    assert len(render(limited(ECHO), long)) == 3_000_001
    pairs = "{% for a in messages %}{% for b in messages %}{% endfor %}{% endfor %}done"
    assert render(limited(pairs), HELLO * 200) == "done"


@pytest.mark.parametrize("flaw", [FOR_EVER, "{{ 'x' * 10 ** 10 }}"])
def test_the_model_still_loads_and_a_chat_is_told_the_limit(few_steps, tiny_model, flaw):
    tokenizer = ModelTokenizer(str(tiny_model), ECHO + flaw + "{{ enable_thinking }}")
    for messages, code in ((HELLO, None), (HELLO * 100, "context_length_exceeded")):
        fitted, _ = Dialect.detect(tokenizer.chat_template, {}, None, None).for_template(messages, [])
        with pytest.raises(InvalidRequestError, match=r"The chat template \w+ more than \d+ \w+, which is") as raised:
            tokenizer.render_chat(Chat(fitted))
        assert (raised.value.param, raised.value.code) == ("messages", code)


def test_a_template_that_is_too_long_is_refused_at_the_start():
    with pytest.raises(StartupError, match=f"--chat-template has more than {MAX_TEMPLATE_CHARACTERS} characters"):
        check_chat_template("x" * (MAX_TEMPLATE_CHARACTERS + 1))
