"""Has llguidance compile a grammar, within limits that keep one request from harming the rest."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from headway.errors import one_line
from headway.sampling.grammar import GrammarError

LONGEST_GRAMMAR = 2**19
# llguidance recurses once for each rule or $ref in a chain, and an overflow would kill the process. The deepest
# grammars that we could write took 1,200 bytes for each character. Only the pages that are used take memory.
STACK_BYTES, STACK_BYTES_PER_CHARACTER = 8 << 20, 2048
LIMITS = LLParserLimits(max_items_in_row=20_000, verbose_errors=False)  # an optional property is four items
# Else it works out all text that a grammar forces. That can take a second, and fails on a special token's text.
OPTIONS = '\n%llguidance {"no_forcing": true}'

T = TypeVar("T")
_stack_size_lock = threading.Lock()


def check_grammar(grammar: str) -> None:
    """Finds all faults but those that depend on the vocabulary. It may take a second, without the GIL."""
    if problem := _on_a_deep_stack(lambda: LLMatcher.validate_grammar(grammar + OPTIONS, limits=LIMITS), grammar):
        raise GrammarError(problem)


def new_matcher(grammar: str, vocabulary: LLTokenizer) -> LLMatcher:
    """As slow. A fault leaves the matcher in its error state."""
    return _on_a_deep_stack(lambda: LLMatcher(vocabulary, grammar + OPTIONS, log_level=0, limits=LIMITS), grammar)


def _on_a_deep_stack(work: Callable[[], T], grammar: str) -> T:
    if len(grammar) > LONGEST_GRAMMAR:
        raise GrammarError(f"as a grammar it has {len(grammar)} characters, and the limit is {LONGEST_GRAMMAR}.")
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
