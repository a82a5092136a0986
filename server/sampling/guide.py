"""Guided decoding: gives the mask of the tokens that a grammar allows next."""

import itertools
import re
from collections.abc import Collection, Sequence

from llguidance import LLMatcher, LLTokenizer

from headway.sampling.grammar import Grammar
from headway.sampling.matchers import GrammarError, explained, new_matcher

MAX_BRACKETS_TRIED = 64  # as the start of JSON in a prefill
JSON_SPACING = re.compile(r'("(?:[^"\\]|\\.?)*+"?)|\s+')  # a string, which may be unfinished, or whitespace outside one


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
