"""Compiles grammars with llguidance, within limits that keep one request from harming the rest."""

import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from headway.errors import one_line

MAX_GRAMMAR_CHARACTERS = 2**19
# llguidance recurses once for each rule or $ref in a chain, and an overflow would kill the process. The deepest
# grammars that we could write took 1,200 bytes for each character. Only the pages that are used take memory.
STACK_BYTES, STACK_BYTES_PER_CHARACTER = 8 << 20, 2048
LIMITS = LLParserLimits(max_items_in_row=20_000, verbose_errors=False)  # an optional property is four items
# Else it works out all text that a grammar forces. That can take a second, and fails on a special token's text.
OPTIONS = '\n%llguidance {"no_forcing": true}'
BYTES = LLTokenizer("byte", slices=[])
MAX_PROBLEM_CHARACTERS = 300
# llguidance quotes the lines of our Lark and its parser's state. A place in that Lark says nothing about a schema.
CONTEXT_OF_A_PROBLEM = re.compile(
    r"^ *\d* \|.*|^ *\^+$|\n<state>(?s:.*)|<non-verbose/>|at \d+\(\d+\): failed to compile JSON schema:"
    r"|^ *while processing .*|json-schema:///|(?<=regex parse error:\n.{80}).+",
    re.MULTILINE,
)
TOO_COMPLEX = "it is too complex. Use fewer alternatives, shorter repetitions or simpler patterns."
# Its words for these are about its own insides, or advise options that a request can't set.
PLAIN_WORDS = {
    "NoExtensionBias": "it leads to a point at which no token is allowed.",
    "coerce_one_of": "the alternatives of a oneOf may overlap. Use anyOf.",
    "recursion limit exceeded": "it holds JSON that is nested more than 127 levels deep.",
    "circular references with sibling keys": "it is combined with a $ref that leads back to it.",
    "intersection stack level": "it combines schemas that refer to themselves.",
    "lookarounds not supported yet": r"a regex can't have \b or \B, nor ^ or $ other than at its ends.",
    "Failed to generate regex for": "a number's bound must lie within the range of a 64-bit integer.",
    "Too many items|Current row has": "it is too ambiguous: too many of its rules match the same text.",
    r"fuel|too many (states|expressions)|limits\.|too (big|large)|determine if": TOO_COMPLEX,
}

T = TypeVar("T")
_stack_size_lock = threading.Lock()


class GrammarError(Exception):
    """A grammar can't be enforced. The message says why."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{' '.join(problem.split()):.{MAX_PROBLEM_CHARACTERS}}")


def explained(problem: str) -> GrammarError:
    """The error for a message of llguidance's, in words that a user can act on."""
    problem = CONTEXT_OF_A_PROBLEM.sub("", problem)
    own_words = re.sub(r"""(?s)regex parse error:.*|".*?"|'(?!coerce_one_of).*?'""", "", problem[:2000])
    return GrammarError(next((plain for sign, plain in PLAIN_WORDS.items() if re.search(sign, own_words)), problem))


def check_grammar(grammar: str) -> None:
    """Finds all faults but those that depend on the vocabulary. It may take a second, without the GIL."""
    if problem := _on_a_deep_stack(lambda: LLMatcher.validate_grammar(grammar + OPTIONS, limits=LIMITS), grammar):
        raise explained(problem)


def try_grammar(grammar: str) -> tuple[str | None, float]:
    """What keeps a grammar without special tokens from its first byte, and the CPU's seconds that it took to know."""

    def attempt() -> tuple[str | None, float]:
        matcher = LLMatcher(BYTES, grammar + OPTIONS, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()
        return str(explained(matcher.get_error())) if matcher.is_error() else None, time.thread_time()

    try:
        return _on_a_deep_stack(attempt, grammar)
    except GrammarError as error:
        return str(error), 0


def new_matcher(grammar: str, vocabulary: LLTokenizer) -> LLMatcher:
    """Compile a grammar, which is as slow as `check_grammar`. A fault leaves the matcher in its error state."""
    return _on_a_deep_stack(lambda: LLMatcher(vocabulary, grammar + OPTIONS, log_level=0, limits=LIMITS), grammar)


def _on_a_deep_stack(work: Callable[[], T], grammar: str) -> T:
    if len(grammar) > MAX_GRAMMAR_CHARACTERS:
        raise GrammarError(f"as a grammar it has {len(grammar)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}.")
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:  # a panic in Rust is no `Exception`
            result.set_exception(GrammarError(one_line(error)))

    with _stack_size_lock:
        usual = threading.stack_size(STACK_BYTES + (STACK_BYTES_PER_CHARACTER * len(grammar) >> 20 << 20))
        try:
            threading.Thread(target=run, daemon=True).start()
        except RuntimeError as error:
            raise GrammarError("there is too little memory to compile it.") from error
        finally:
            threading.stack_size(usual)
    return result.result()
