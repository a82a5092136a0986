"""Writes any structured output (a schema, regex, choice or GBNF) in llguidance's Lark, so that they can be combined."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

from headway.errors import InvalidRequestError, one_line
from headway.sampling.json_schema.enforcement import TOO_DEEP, Enforcer
from headway.sampling.matchers import GrammarError
from headway.sampling.params import StructuredOutputs
from headway.text import well_formed

# Enough for indented JSON. With no bound, a model that is at a loss writes whitespace until its tokens run out.
WHITESPACE = r" |\n[ \t]{0,24}"
MAX_GBNF_CHARACTERS = 2**16  # converting it takes time that grows with the square of its rules


class Grammar(NamedTuple):
    """What one sequence's output must follow."""

    lark: str
    prefill: str = ""  # what the prompt already has of the answer


def blame(param: str, problem: str) -> InvalidRequestError:
    """The error for a grammar that can't be used. `param` is the field of the request that it came from."""
    return InvalidRequestError(f"{param} can't be enforced: {problem}", param)


@contextmanager
def blaming(param: str) -> Iterator[None]:
    try:
        yield
    except GrammarError as error:
        raise blame(param, str(error)) from None


def to_lark(form: StructuredOutputs) -> str:
    if form.json is not None:
        grammar = f"start: %json {_schema_text(form.json, form.whitespace_pattern, strict=form.strict)}"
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
    if len(text) > MAX_GBNF_CHARACTERS:
        raise GrammarError(f"it has {len(text)} characters, and the limit for GBNF is {MAX_GBNF_CHARACTERS}.")
    try:
        return gbnf_to_lark(text)
    except Exception as error:  # its parser raises all sorts
        raise GrammarError(f"it is neither Lark with a `start` rule, nor GBNF ({one_line(error)}).") from error


def _schema_text(schema: Mapping[str, Any] | str, whitespace: str | None, *, strict: bool) -> str:
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else dict(schema)
    except RecursionError as error:
        raise GrammarError(TOO_DEEP) from error
    except ValueError as error:
        raise GrammarError(f"the schema is not valid JSON ({one_line(error)}).") from error
    if not isinstance(parsed, dict):
        raise GrammarError("a JSON schema must be an object.")
    enforcer, overrides = Enforcer(), {} if whitespace is None else {"whitespace_pattern": whitespace}
    options = enforcer.options(parsed, {"whitespace_pattern": WHITESPACE}, overrides, strict=strict)
    text = enforcer.schema_text(parsed, options, strict=strict)
    enforcer.log()
    return text
