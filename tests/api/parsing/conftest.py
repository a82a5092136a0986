"""Small templates with the habits of real ones, each with the tokens that its family adds."""

import pytest

from headway.api.parsing.dialect import Dialect

TOOL_LIST = "{% for t in tools or [] %}{{ t.function.description + t.function.parameters | tojson }}{% endfor %}"
PLAIN = "{% for m in messages %}<{{ m.role }}>{{ m.content + '' }}{% endfor %}<assistant>"
STRICT = """
{%- for m in messages %}
    {%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Roles must alternate') }}{% endif -%}
    <{{ m.role }}>{{ m.content }}
{%- endfor %}<assistant>"""
HERMES = """
{%- for m in messages %}<{{ m.role }}>{{ m.content + '' }}
    {%- for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}
{%- endfor %}<assistant>"""
THINKING = "{% if enable_thinking is false %}<think></think>{% endif %}"
LLAMA = """
{%- for m in messages %}<{{ m.role }}>
    {%- if 'tool_calls' in m %}
        {%- if m.tool_calls | length != 1 %}{{ raise_exception('One call a turn') }}{% endif %}
        {%- set f = m.tool_calls[0].function -%}
        {"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}
    {%- else %}{{ m.content }}{% endif %}
{%- endfor %}<assistant>"""
CHECK_IDS = """
{%- for m in messages %}{% for c in m.tool_calls or ([{'id': m.tool_call_id}] if m.role == 'tool' else []) %}
    {%- if c.id | length != 9 %}{{ raise_exception('Ids have 9 characters') }}{% endif %}
{%- endfor %}{% endfor %}"""
MISTRAL = """
{%- for m in messages %}<{{ m.role }}>{{ m.content }}
    {%- if m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}{% endif %}
{%- endfor %}"""
MISTRAL_NAME_FIRST = """
{%- for m in messages %}<{{ m.role }}>{{ m.content }}
    {%- if m.reasoning_content %}[THINK]{{ m.reasoning_content }}[/THINK]{% endif %}
    {%- for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}
{%- endfor %}"""
XML = """
{%- for m in messages %}<{{ m.role }}>{{ m.content }}
    {%- for c in m.tool_calls %}<tool_call><function={{ c.function.name }}>
        {%- for key, value in c.function.arguments | items %}<parameter={{ key }}>{{ value }}</parameter>{% endfor -%}
    </function></tool_call>{% endfor %}
{%- endfor %}<assistant>"""

FAMILIES = {
    "plain": (PLAIN, []),
    "strict": (STRICT, []),
    "hermes": (TOOL_LIST + HERMES, ["<tool_call>", "</tool_call>"]),
    "qwen3": (TOOL_LIST + HERMES + THINKING, ["<tool_call>", "</tool_call>", "<think>", "</think>"]),
    "llama": (TOOL_LIST + LLAMA, ["<|python_tag|>"]),
    "mistral": (TOOL_LIST + CHECK_IDS + MISTRAL, ["[TOOL_CALLS]"]),
    "magistral": (
        TOOL_LIST + CHECK_IDS + MISTRAL_NAME_FIRST,
        ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"],
    ),
    "xml": (TOOL_LIST + XML, ["<tool_call>", "</tool_call>"]),
}


@pytest.fixture(scope="session")
def templates():
    return {family: template for family, (template, _) in FAMILIES.items()}


@pytest.fixture(scope="session")
def added_tokens():
    """Their ids follow those of the 256 bytes and the end of text."""
    return {family: {tag: 257 + index for index, tag in enumerate(tags)} for family, (_, tags) in FAMILIES.items()}


@pytest.fixture(scope="session")
def dialects(templates, added_tokens):
    return {family: Dialect.detect(templates[family], added_tokens[family], None, None) for family in FAMILIES}
