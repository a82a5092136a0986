"""Every format that Headway knows, by the names of vLLM's parsers."""

from dataclasses import replace

from headway.api.chat.formats import json_calls, sections, xml_calls
from headway.api.chat.formats.call_format import CallFormat
from headway.api.chat.formats.gemma import GEMMA4
from headway.api.chat.formats.harmony import HARMONY, HARMONY_CALLS
from headway.api.chat.formats.turn_format import ReasoningTags, TurnFormat

# The formats of one row have one reader, and differ only in their spelling. A template's calls are tried on the rows in
# this order, so those that read more than their own format come late.
CALL_FORMATS: tuple[tuple[CallFormat, ...], ...] = (
    (json_calls.HERMES,),
    (json_calls.MISTRAL, json_calls.MISTRAL_NAME_FIRST, json_calls.MISTRAL_WITH_IDS),
    (xml_calls.QWEN3_CODER,),
    (xml_calls.GLM45, xml_calls.GLM47),
    (sections.DEEPSEEK_V3, sections.DEEPSEEK_V31),
    (sections.KIMI_K2,),
    (GEMMA4,),
    (HARMONY_CALLS,),
    (json_calls.LLAMA,),
    (json_calls.PHI,),
)
TOOL_CALL_PARSERS = {each.name: each for row in CALL_FORMATS for each in reversed(row)} | {
    "qwen3_json": json_calls.HERMES,
    "qwen3_xml": xml_calls.QWEN3_CODER,
}

NO_REASONING = TurnFormat()
THINK = ReasoningTags("<think>", "</think>")
# A template has the first of these whose tags it holds.
REASONING_PARSERS: dict[str, TurnFormat] = {
    "openai_gptoss": HARMONY,
    "gemma4": ReasoningTags("<|channel>", "<channel|>", label="thought", may_recur=True),
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "glm45", "glm47", "kimi_k2", "qwen3"), THINK),
    "mistral": ReasoningTags("[THINK]", "[/THINK]"),
    "none": NO_REASONING,
}


def spellings_of(call_format: CallFormat) -> tuple[CallFormat, ...]:
    """The formats that share its reader, itself among them."""
    return next(row for row in CALL_FORMATS if call_format in row)


def plainest_turn_of(call_format: CallFormat) -> TurnFormat:
    """Harmony's calls stand only in its own turns, and those of any other format in any other."""
    return replace(HARMONY, splits_reasoning=False) if call_format is HARMONY_CALLS else NO_REASONING
