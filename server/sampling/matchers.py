"""Compiles grammars with llguidance, within limits that keep one request from harming the rest."""

import re
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from llguidance import LLMatcher, LLTokenizer

from headway import turns
from headway.errors import one_line
from headway.sampling.compiling import NO_MEMORY, DeepThread, Validation, matcher_for, validate
from headway.sampling.validator_process import validate_in_turns

MAX_GRAMMAR_CHARACTERS = 2**19
MAX_CHARACTERS_ON_A_THREAD = 2**13  # as a schema, about 20 ms of compiling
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
_recently_validated: deque[str] = deque(maxlen=4)  # by `try_grammar`, so that a check needn't compile them again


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
    if grammar not in _recently_validated and (problem := _validate(grammar, to_first_byte=False)[0]):
        raise explained(problem)


def try_grammar(grammar: str) -> tuple[str | None, float]:
    """What keeps a grammar without special tokens from its first byte, and the CPU's seconds that it took to know."""
    try:
        problem, cpu_s = _validate(grammar, to_first_byte=True)
    except GrammarError as error:
        return str(error), 0
    if not problem:
        _recently_validated.append(grammar)
    return str(explained(problem)) if problem else None, cpu_s


def new_matcher(grammar: str, vocabulary: LLTokenizer) -> LLMatcher:
    """Compile a grammar, which is as slow as `try_grammar`. A fault leaves the matcher in its error state."""
    _check_length(grammar)
    return _on_a_deep_stack(partial(matcher_for, grammar, vocabulary), grammar)


def _validate(grammar: str, *, to_first_byte: bool) -> Validation:
    _check_length(grammar)
    if len(grammar) <= MAX_CHARACTERS_ON_A_THREAD or not turns.is_taking_turns():
        return _on_a_deep_stack(partial(validate, grammar, to_first_byte), grammar)
    try:
        return validate_in_turns(grammar, to_first_byte)
    except BrokenPipeError:
        raise GrammarError("the process that compiled it died, perhaps for lack of memory.") from None


def _check_length(grammar: str) -> None:
    if len(grammar) > MAX_GRAMMAR_CHARACTERS:
        raise GrammarError(f"as a grammar it has {len(grammar)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}.")


def _on_a_deep_stack(work: Callable[[], T], grammar: str) -> T:
    turns.give_way()
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:  # a panic in Rust is no `Exception`
            result.set_exception(GrammarError(one_line(error)))

    if isinstance(threading.current_thread(), DeepThread):
        run()
    else:
        try:
            DeepThread(run, grammar).start()
        except RuntimeError as error:
            raise GrammarError(NO_MEMORY) from error
    return result.result()
