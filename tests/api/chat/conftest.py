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
UNKNOWN_XML = XML.replace("function=", "invoke=")
QWEN_XML = r"""
{%- for m in messages %}<{{ m.role }}>{{ m.content }}
    {%- for c in m.tool_calls %}{{ '<tool_call>\n<function=' + c.function.name + '>\n' }}
        {%- for key, value in c.function.arguments | items %}
            {{- '<parameter=' + key + '>\n' ~ value ~ '\n</parameter>\n' }}
        {%- endfor %}{{ '</function>\n</tool_call>' }}
    {%- endfor %}
{%- endfor %}<assistant>{{ '<think>\n\n</think>\n\n' if enable_thinking is false else '<think>\n' }}"""
GLM = r"""
{%- for m in messages %}<{{ m.role }}>{{ br ~ '<think></think>' if m.role == 'assistant' }}{{ m.content }}
    {%- for c in m.tool_calls %}{{ br }}<tool_call>{{ c.function.name ~ br }}
        {%- for key, value in c.function.arguments | items -%}
            <arg_key>{{ key }}</arg_key>{{ br }}<arg_value>{{ value }}</arg_value>{{ br }}
        {%- endfor %}</tool_call>
    {%- endfor %}
{%- endfor %}<assistant>{{ br ~ '<think></think>' if enable_thinking is false }}"""
HARMONY = """Effort: {{ reasoning_effort | default('medium') }}.
{%- for t in tools or [] %}{% for p in t.function.parameters.properties.values() if p.enum and 'default' in p %}
    {{- 'default ' + p.default }}
{%- endfor %}{% endfor %}
{%- for m in messages %}
    {%- if m.tool_calls %}
        {%- if m.content and m.thinking %}{{ raise_exception('Not both') }}{% endif %}
        {%- set later = messages[loop.index:] | selectattr('role', '==', 'assistant') | rejectattr('tool_calls') %}
        {%- if (m.content or m.thinking) and not later | list -%}
            <|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>
        {%- endif %}
        {%- set f = m.tool_calls[0].function -%}
        <|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson -}}
        <|call|>
    {%- else -%}
        <|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>
    {%- endif %}
{%- endfor %}<|start|>assistant"""
GEMMA4 = r"""
{%- for m in messages if m.role != 'tool' %}<{{ m.role }}>
    {%- if m.reasoning %}{{ '<|channel>thought\n' + m.reasoning + '<channel|>' }}{% endif %}
    {%- for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ '{' }}
        {%- for key, value in c.function.arguments | items %}{{ key }}:<|"|>{{ value }}<|"|>{% endfor -%}
        }<tool_call|>
        {%- for r in messages if r.tool_call_id == c.id %}<|tool_response>{{ r.content }}{% endfor %}
    {%- endfor %}{{ m.content }}
{%- endfor %}<assistant>"""
SECTIONS = r"""
{%- for m in messages %}<{{ m.role }}>{{ m.tool_call_id if 'functions' in m.tool_call_id | default('') }}{{ m.content }}
    {%- for c in m.tool_calls %}{{ 'SECTION' if loop.first }}CALL{{ 'END' if loop.last }}{% endfor %}
{%- endfor %}<assistant>"""
DEEPSEEK_TAGS = [f"<\uff5ctool▁{name}\uff5c>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")]
KIMI_TAGS = [
    f"<|tool_{name}|>"
    for name in ("calls_section_begin", "call_begin", "call_argument_begin", "call_end", "calls_section_end")
]
THINK_TAGS = ["<think>", "</think>"]
GLM_TAGS = ["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<|observation|>"]


def with_sections(tags, before_divider, after_divider):
    call = f"{tags[1]}{before_divider}{tags[2]}{after_divider}{tags[3]}"
    return SECTIONS.replace("SECTION", tags[0]).replace("CALL", call).replace("END", tags[4])


# DeepSeek's take the arguments as text, and list no tools.
FENCED = r"{{ c.function.name + '\n```json\n' + c.function.arguments + '\n```' }}"
DEEPSEEK_V3 = with_sections(DEEPSEEK_TAGS, "function", FENCED)
DEEPSEEK_V31 = with_sections(DEEPSEEK_TAGS, "{{ c.function.name }}", "{{ c.function.arguments + '' }}") + "</think>"
DEEPSEEK_R1 = DEEPSEEK_V3.replace(
    "loop.first", "loop.first and m is sameas (messages | selectattr('tool_calls') | first)"
)
KIMI = with_sections(KIMI_TAGS, "{{ c.id }}", "{{ c.function.arguments | tojson }}")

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
    "xml": (TOOL_LIST + UNKNOWN_XML, ["<tool_call>", "</tool_call>"]),
    "mistral with ids": (
        TOOL_LIST + MISTRAL_NAME_FIRST.replace("[ARGS]", "[CALL_ID]{{ c.id }}[ARGS]"),
        ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"],
    ),
    "qwen xml": (TOOL_LIST + QWEN_XML, ["<tool_call>", "</tool_call>", *THINK_TAGS]),
    "glm4.5": (r"{% set br = '\n' %}" + TOOL_LIST + GLM, GLM_TAGS + THINK_TAGS),
    "glm4.7": ("{% set br = '' %}" + TOOL_LIST + GLM, GLM_TAGS + THINK_TAGS),
    "harmony": (
        TOOL_LIST + HARMONY,
        [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call", "return")],
    ),
    "gemma4": (
        TOOL_LIST + GEMMA4,
        ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_response>"],
    ),
    "deepseek v3": (DEEPSEEK_V3, DEEPSEEK_TAGS),
    "deepseek v3.1": (DEEPSEEK_V31, DEEPSEEK_TAGS + THINK_TAGS),
    "deepseek r1": (DEEPSEEK_R1, DEEPSEEK_TAGS + THINK_TAGS),
    "kimi": (TOOL_LIST + KIMI, KIMI_TAGS),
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
