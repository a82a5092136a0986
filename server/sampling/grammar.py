"""Every constraint as a grammar in llguidance's Lark, so that they can be combined."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from llguidance import LLMatcher, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from headway.errors import InvalidRequestError, one_line
from headway.sampling.structured import StructuredOutputs
from headway.text import well_formed

# Enough for indented JSON. With no bound, a model that is at a loss writes whitespace until its tokens run out.
WHITESPACE = r" |\n[ \t]{0,24}"
SYNTAX = str.maketrans("", "", '\\"[]() ')  # what a grammar may put between the characters of a text
LONGEST_PROBLEM = 300
# llguidance quotes the lines of our Lark and its parser's state. A place in that Lark says nothing about a schema.
CONTEXT_OF_A_PROBLEM = re.compile(
    r"^ *\d* \|.*|\n<state>(?s:.*)|at \d+\(\d+\): (?=failed to compile JSON)", re.MULTILINE
)


class GrammarError(Exception):
    """The message says what is wrong with a grammar."""

    def __init__(self, problem: str) -> None:
        reason = " ".join(CONTEXT_OF_A_PROBLEM.sub("", problem).split())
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
        try:
            grammar = any_to_lark(form.grammar or "")
        except Exception as error:  # its parser raises all sorts
            raise GrammarError(f"it is neither Lark with a `start` rule, nor GBNF ({one_line(error)}).") from error
    return well_formed(grammar)


def nested(grammar: str) -> str:
    """A whole grammar as a part of a rule. It keeps its names to itself."""
    return f"%lark {{\n{grammar}\n}}"


def either(first: str, second: str) -> str:
    return f"start: first | second\nfirst: {nested(first)}\nsecond: {nested(second)}"


def safe_for(special_tokens: Iterable[str], grammar: str) -> str:
    """llguidance tokenizes the text that a grammar forces, and then fails if that gave a special token, as <s> may."""
    bare = grammar.translate(SYNTAX)
    may_spell_one = any(token.translate(SYNTAX) in bare for token in special_tokens)
    return grammar + '\n%llguidance {"no_forcing": true}' if may_spell_one else grammar


def check_grammar(grammar: str) -> None:
    """Finds all faults but those that depend on the vocabulary. It may take a second, without the GIL."""
    if problem := LLMatcher.validate_grammar(grammar):
        raise GrammarError(problem)


def _schema_text(schema: Mapping[str, Any] | str, whitespace: str | None) -> str:
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else dict(schema)
        if not isinstance(parsed, dict):
            raise GrammarError("a JSON schema must be an object.")
        options = {"whitespace_pattern": WHITESPACE if whitespace is None else whitespace}
        return json.dumps(parsed | {"x-guidance": options}, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise GrammarError(f"the schema is not valid JSON ({one_line(error)}).") from error
