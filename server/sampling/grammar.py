"""Structured output: writes a schema, regex, choice or GBNF in llguidance's Lark, and masks tokens by that grammar."""

import itertools
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

from headway.errors import InvalidRequestError, one_line
from headway.sampling.json_schema.enforcement import TOO_DEEP, Enforcer
from headway.sampling.matchers import GrammarError, explained, new_matcher
from headway.sampling.params import StructuredOutputs
from headway.text import well_formed
from headway.turns import in_turns

# Enough for indented JSON. With no bound, a model that is at a loss writes whitespace until its tokens run out.
WHITESPACE = r" |\n[ \t]{0,24}"
MAX_GBNF_CHARACTERS = 2**16  # converting it takes time that grows with the square of its rules
MAX_BRACKETS_TRIED = 64  # as the start of JSON in a prefill
JSON_SPACING = re.compile(r'("(?:[^"\\]|\\.?)*+"?)|\s+')  # a string, which may be unfinished, or whitespace outside one


class Grammar(NamedTuple):
    """What one sequence's output must follow."""

    lark: str
    prefill: str = ""  # what the prompt already has of the answer


class Guide:
    """Follows one sequence through its grammar. It depends on the output alone, so a resume has nothing to restore."""

    def __init__(self, matcher: LLMatcher, eos_token_ids: Collection[int], vocab_size: int) -> None:
        self.eos_token_ids = eos_token_ids
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._followed = 0

    @staticmethod
    def compiled(grammar: Grammar, vocabulary: LLTokenizer, vocab_size: int) -> "Guide":
        """Compile one: slow, but without the GIL. `vocab_size` is the model's, which may be below the tokenizer's."""
        matcher = new_matcher(grammar.lark, vocabulary)
        guide = Guide(_after(grammar.prefill, matcher, vocabulary), vocabulary.eos_tokens, vocab_size)
        guide.allowed_after([])  # the first mask costs the most, and shows a grammar that allows nothing
        return guide

    def copy(self) -> "Guide":
        """A guide for another sequence. Copy only one that has followed no tokens yet."""
        return Guide(self._matcher.deep_copy(), self.eos_token_ids, self._vocab_size)

    def allowed_after(self, output: Sequence[int], avoiding: Collection[int] = ()) -> bytes:
        """A bit for each token, lowest first. Those to avoid are left out, unless the grammar allows no others."""
        self._matcher.consume_tokens(list(output[self._followed :]))
        self._followed = len(output)
        allowed = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise explained(self._matcher.get_error())
        allowed = self._within_the_model(allowed)
        if avoiding:
            rest = bytearray(allowed)
            for token_id in avoiding:
                rest[token_id // 8] &= ~(1 << token_id % 8)
            if rest.count(0) < len(rest):
                return bytes(rest)
        return allowed

    def _within_the_model(self, allowed: bytes) -> bytes:
        whole, bits = divmod(self._vocab_size, 8)
        if int.from_bytes(allowed[whole:], "little") >> bits:
            allowed = (allowed[:whole] + bytes([allowed[whole] % (1 << bits)])).ljust(len(allowed), b"\0")
            if allowed.count(0) == len(allowed):
                raise GrammarError("it asks for a token that the tokenizer has, but the model doesn't.")
        return allowed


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
        grammar = "start: CHOICE\nCHOICE: " + " | ".join(
            json.dumps(well_formed(text)) for text in in_turns(form.choice)
        )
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


def _after(prefill: str, fresh: LLMatcher, vocabulary: LLTokenizer) -> LLMatcher:
    """The form goes on from the prefill, or from the JSON at its end. Any other prefill is a lead-in to the form."""
    brackets = itertools.islice(re.finditer(r"[{[]", prefill), MAX_BRACKETS_TRIED)
    as_json = (JSON_SPACING.sub(r"\1", prefill[bracket.start() :]) for bracket in brackets)
    for text in itertools.chain([prefill, prefill.lstrip()] if prefill else [], as_json):
        matcher, rest = _follow(text, fresh, vocabulary)
        if not rest or matcher.is_error():
            return matcher
        is_broken_object = text.startswith('{"') and rest != text and not matcher.is_accepting()
        if is_broken_object and text == JSON_SPACING.sub(r"\1", prefill):
            raise GrammarError(f"the message to be continued begins an object, but breaks it at {rest[:20]!r}.")
    return fresh


def _follow(text: str, fresh: LLMatcher, vocabulary: LLTokenizer) -> tuple[LLMatcher, str]:
    """A matcher that has taken as much of the text as it allows, and the rest."""
    matcher = fresh.deep_copy()
    for count, character in enumerate(text):  # one by one, so that it doesn't matter how the tokenizer joins them
        token_ids = vocabulary.greedy_tokenize(character)
        if matcher.try_consume_tokens(token_ids) < len(token_ids):
            return matcher, text[count:]
    return matcher, ""
