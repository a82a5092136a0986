"""The calls into llguidance that compile a grammar, and the program of a process that makes them for the frontend.

This file imports nothing of Headway's, so that it starts quickly as a script.
"""

import json
import sys
import threading
import time
from collections.abc import Callable

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# llguidance recurses once for each rule or $ref in a chain, and an overflow would kill the process. The deepest
# grammars that we could write took 1,200 bytes for each character. Only the pages that are used take memory.
STACK_BYTES, STACK_BYTES_PER_CHARACTER = 8 << 20, 2048
LIMITS = LLParserLimits(max_items_in_row=20_000, verbose_errors=False)  # an optional property is four items
# Else it works out all text that a grammar forces. That can take a second, and fails on a special token's text.
OPTIONS = '\n%llguidance {"no_forcing": true}'
BYTES = LLTokenizer("byte", slices=[])
NO_MEMORY = "there is too little memory to compile it."

Validation = tuple[str, float]  # llguidance's problem with a grammar, if any, and the CPU's seconds that it took

_stack_size_lock = threading.Lock()


class DeepThread(threading.Thread):
    """A thread whose stack is deep enough to compile a grammar."""

    def __init__(self, work: Callable[[], object], grammar: str) -> None:
        super().__init__(target=work, name="grammar", daemon=True)
        self._stack_bytes = STACK_BYTES + (STACK_BYTES_PER_CHARACTER * len(grammar) >> 20 << 20)

    def start(self) -> None:
        with _stack_size_lock:
            usual = threading.stack_size(self._stack_bytes)
            try:
                super().start()
            finally:
                threading.stack_size(usual)


def matcher_for(grammar: str, vocabulary: LLTokenizer) -> LLMatcher:
    return LLMatcher(vocabulary, grammar + OPTIONS, log_level=0, limits=LIMITS)


def validate(grammar: str, to_first_byte: bool) -> Validation:
    """Call it on a new `DeepThread`. Going on to the first byte finds more, but knows no special tokens."""
    try:
        if not to_first_byte:
            return LLMatcher.validate_grammar(grammar + OPTIONS, limits=LIMITS), time.thread_time()
        matcher = matcher_for(grammar, BYTES)
        matcher.compute_bitmask()
        return matcher.get_error(), time.thread_time()
    except BaseException as error:  # a panic in Rust is no `Exception`
        return str(error) or type(error).__name__, time.thread_time()


def answer(grammar: str, to_first_byte: bool) -> None:
    thread = DeepThread(lambda: print(json.dumps(validate(grammar, to_first_byte)), flush=True), grammar)
    try:
        thread.start()
    except RuntimeError:
        print(json.dumps([NO_MEMORY, 0]), flush=True)
    else:
        thread.join()


if __name__ == "__main__":
    for line in sys.stdin.buffer:
        answer(*json.loads(line))
