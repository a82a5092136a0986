"""Small templates with the habits of real ones, each with the tokens that its family adds."""

import pytest

from headway.api.chat.dialect import Dialect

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

GEMMA3 = """
{%- set system = messages[0].content ~ ' ' if messages[0].role == 'system' else '' %}
{%- for m in (messages[1:] if system else messages) %}
    {%- if (m.role == 'user') != loop.index is odd %}{{ raise_exception('Roles must alternate') }}{% endif -%}
    <{{ m.role }}>{{ system if loop.first }}{{ m.content }}
{%- endfor %}<assistant>"""
GEMMA2 = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + GEMMA3
NEMO = """
{%- set system = messages[0].content ~ ' ' if messages[0].role == 'system' else '' %}
{%- set rest = messages[1:] if system else messages %}
{%- for m in rest if m.role != 'tool' and not m.tool_calls %}
    {%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Roles must alternate') }}{% endif %}
{%- endfor %}
{%- for m in rest %}<{{ m.role }}>
    {%- if m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}
    {%- else %}{{ system if loop.last and m.role == 'user' }}
        {{- m.content if m.content is string else m.content[-1].text }}
    {%- endif %}
{%- endfor %}"""
MINISTRAL = """
{%- for m in messages %}
    {%- if not (m.content or m.tool_calls) %}{{ raise_exception('A message needs content') }}{% endif %}
    {%- for part in m.content if part.type == 'thinking' %}[THINK]{{ part.thinking }}[/THINK]{% endfor %}
{%- endfor %}"""
R1 = """
{{- messages | selectattr('role', '==', 'system') | map(attribute='content') | list | last }}
{%- for m in messages if m.role != 'system' %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"""
SMOLLM3 = (
    "{% for m in messages if m.role != 'system' or m is sameas messages[0] %}<{{ m.role }}>{{ m.content }}{% endfor %}"
)
LLAMA_OPENING = """
{%- set start = 1 if messages[0].role == 'system' else 0 %}
{%- if tools %}
    {%- set messages = messages[:start] + [dict(messages[start], role='user')] + messages[start + 1:] %}
{%- endif %}"""
NEEDS_QUERY = """
{%- set ns = namespace(found=false) %}
{%- for m in messages if m.role == 'user' and not m.content.startswith('<tool_response>') %}
    {%- set ns.found = true %}
{%- endfor %}
{%- if not ns.found %}{{ raise_exception('No query') }}{% endif %}"""
NEEDS_REASONING = """
{%- for m in messages if m.role == 'assistant' and m.reasoning_content is undefined %}
    {{- raise_exception('No reasoning') }}
{%- endfor %}"""
PHI = """
{%- for m in messages %}<{{ m.role }}>{{ m.content }}
    {%- if m.role == 'system' and m.tools %}{{ '<|tool|>' + m.tools + '<|/tool|>' }}{% endif %}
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
    "gemma2": (GEMMA2, []),
    "gemma3": (GEMMA3, []),
    "nemo": (TOOL_LIST + CHECK_IDS + NEMO, ["[TOOL_CALLS]"]),
    "ministral": (TOOL_LIST + MINISTRAL + NEMO, ["[TOOL_CALLS]"]),
    "r1": (R1, []),
    "smollm3": (SMOLLM3, []),
    "llama3.1": (TOOL_LIST + LLAMA_OPENING + LLAMA, ["<|python_tag|>"]),
    "qwen3.5": (NEEDS_QUERY + TOOL_LIST + XML, []),
    "horizon": (NEEDS_REASONING + PLAIN, []),
    "last only": ("<{{ messages[-1].role }}>{{ messages[-1].content }}", []),
    "phi": (PHI, ["<|tool_call|>", "<|/tool_call|>"]),
    "functools": ("{% if tools %}Answer with functools[...].{% endif %}" + TOOL_LIST + PLAIN, []),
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
