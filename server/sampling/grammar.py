"""Every constraint as a grammar in llguidance's Lark, so that they can be combined."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

from headway.errors import InvalidRequestError, one_line
from headway.sampling.schemas import without_unlisted_keys
from headway.sampling.structured import StructuredOutputs
from headway.text import well_formed

# Enough for indented JSON. With no bound, a model that is at a loss writes whitespace until its tokens run out.
WHITESPACE = r" |\n[ \t]{0,24}"
LONGEST_GBNF = 2**16  # converting it takes time that grows with the square of its rules
LONGEST_PROBLEM = 300
# llguidance quotes the lines of our Lark and its parser's state. A place in that Lark says nothing about a schema.
CONTEXT_OF_A_PROBLEM = re.compile(
    r"^ *\d* \|.*|\n<state>(?s:.*)|at \d+\(\d+\): (?=failed to compile JSON)", re.MULTILINE
)


class GrammarError(Exception):
    """The message says what is wrong with a grammar."""

    def __init__(self, problem: str) -> None:
        reason = " ".join(CONTEXT_OF_A_PROBLEM.sub("", problem).split())
        reason = "it leads to a point at which no token is allowed." if "NoExtensionBias" in reason else reason
        super().__init__(f"{reason:.{LONGEST_PROBLEM}}")


def blame(param: str, problem: str) -> InvalidRequestError:
    """`param` is the field of the request that the grammar came from."""
    return InvalidRequestError(f"{param} can't be enforced: {problem}", param)


@contextmanager
def blaming(param: str) -> Iterator[None]:
    try:
        yield
    except GrammarError as error:
        raise blame(param, str(error)) from None


def to_lark(form: StructuredOutputs) -> str:
    if form.json is not None:
        grammar = f"start: %json {_schema_text(form.json, form.whitespace_pattern)}"
    elif form.choice is not None:
        # One terminal: as rules, a long list would exceed the parser's limits.
        grammar = "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(well_formed(text)) for text in form.choice)
    elif form.regex is not None:
        grammar = f"start: /{regex_to_lark(well_formed(form.regex), '')}/"
    else:
        grammar = _from_lark_or_gbnf(form.grammar or "")
    return well_formed(grammar)


def nested(grammar: str) -> str:
    """A whole grammar as a part of a rule. It keeps its names to itself."""
    return f"%lark {{\n{grammar}\n}}"


def either(first: str, second: str) -> str:
    return f"start: first | second\nfirst: {nested(first)}\nsecond: {nested(second)}"


def _from_lark_or_gbnf(text: str) -> str:
    lines = filter(None, (line.strip() for line in text.split("\n")))
    if is_lark_syntax("\n".join(lines)):  # its regex takes time that grows with the square of blank lines
        return text
    if len(text) > LONGEST_GBNF:
        raise GrammarError(f"it has {len(text)} characters, and the limit for GBNF is {LONGEST_GBNF}.")
    try:
        return gbnf_to_lark(text)
    except Exception as error:  # its parser raises all sorts
        raise GrammarError(f"it is neither Lark with a `start` rule, nor GBNF ({one_line(error)}).") from error


def _schema_text(schema: Mapping[str, Any] | str, whitespace: str | None) -> str:
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else dict(schema)
        if not isinstance(parsed, dict):
            raise GrammarError("a JSON schema must be an object.")
        options = {"whitespace_pattern": WHITESPACE, **parsed.get("x-guidance", {})}
        options |= {} if whitespace is None else {"whitespace_pattern": whitespace}
        return json.dumps(without_unlisted_keys(parsed) | {"x-guidance": options}, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise GrammarError(f"the schema is not valid JSON ({one_line(error)}).") from error
