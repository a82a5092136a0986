"""A request's sampling parameters and the form that its output must have, with their checks."""

import math
import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from headway.errors import InvalidRequestError
from headway.turns import in_turns, slices

KINDS = {
    "json": (Mapping | str, "a JSON schema, as an object or as text"),
    "regex": (str, "a string"),
    "choice": (list | tuple, "a list of strings"),
    "grammar": (str, "a string"),
}

MAX_N = 128
MAX_LOGPROBS = 20
MAX_STOPS = 2**17
MAX_STOP_LENGTH = 2**12  # text that may begin one is held back, and scanned again at each token
MAX_STOP_CHARACTERS = 2**22
INT64_MAX = 2**63 - 1
GREEDY_BELOW = 1e-5
ENTRIES_IN_A_SLICE = 4096


@dataclass(frozen=True, kw_only=True)
class StructuredOutputs:
    """The form that an output must have. Give exactly one of `json`, `regex`, `choice` and `grammar`."""

    json: Mapping[str, Any] | str | None = None  # a JSON schema
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # in Lark or GBNF
    whitespace_pattern: str | None = None  # a regex for what may stand between the parts of JSON
    strict: bool = True  # if not, the keywords of `json` that can't be enforced are passed over, and logged

    def __post_init__(self) -> None:
        given = [name for name in KINDS if getattr(self, name) is not None]
        if len(given) != 1:
            raise _refusal(f"needs exactly one of {', '.join(KINDS)}, but has {' and '.join(given) or 'none'}")
        (name,) = given
        kind, wanted = KINDS[name]
        if not isinstance(getattr(self, name), kind):
            raise _refusal(f"needs {name} to be {wanted}")
        if self.choice is not None and not (self.choice and all(isinstance(text, str) for text in self.choice)):
            raise _refusal("needs choice to be a list of at least one string")
        if self.whitespace_pattern is not None and not (name == "json" and isinstance(self.whitespace_pattern, str)):
            raise _refusal("takes whitespace_pattern only as a string, beside json")
        if not isinstance(self.strict, bool):
            raise _refusal("needs strict to be True or False")


def _refusal(problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"structured_outputs {problem}.", "structured_outputs")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to sample a request's tokens, as in OpenAI's and vLLM's APIs. Bad values raise `InvalidRequestError`."""

    n: int = 1  # how many choices to generate for the prompt
    max_tokens: int | None = None  # None, or more than fits, means up to the end of the context
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 and -1 keep every token
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # how many alternatives to report beside the chosen token's logprob
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    min_tokens: int = 0
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None  # keep so many of the prompt's last tokens; -1 keeps what fits
    prompt_logprobs: int | None = None  # like `logprobs`, for the prompt's tokens. With it, max_tokens may be 0
    structured_outputs: StructuredOutputs | None = None

    def __post_init__(self) -> None:
        self._check_numbers()
        for name, kind, wanted in (
            ("ignore_eos", bool, "true or false"),
            ("include_stop_str_in_output", bool, "true or false"),
            ("skip_special_tokens", bool, "true or false"),
            ("structured_outputs", (StructuredOutputs, type(None)), "a StructuredOutputs"),
            ("logit_bias", Mapping, "a mapping from token ids to numbers"),
            ("stop", Collection, "a string or a list of strings"),
            ("stop_token_ids", Collection, "a list of token ids"),
        ):
            if not isinstance(getattr(self, name), kind):
                _refuse(name, wanted, getattr(self, name))
        logit_bias = _checked_biases(self.logit_bias)
        if not _all_within(self.stop_token_ids, int, 0, INT64_MAX):
            for token_id in in_turns(self.stop_token_ids):
                check_integer("stop_token_ids", token_id, 0)
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
        _check_stops(stop)
        # Copies, so that a caller's later edits can't get around the checks.
        object.__setattr__(self, "stop", stop)
        object.__setattr__(self, "stop_token_ids", tuple(self.stop_token_ids))
        object.__setattr__(self, "logit_bias", logit_bias)

    @cached_property
    def _bias_arrays(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        return np.fromiter(self.logit_bias, np.int64), np.fromiter(self.logit_bias.values(), np.float64)

    def _check_numbers(self) -> None:
        for name, lowest, highest in (
            ("temperature", 0, math.inf),
            ("top_p", 0, 1),
            ("min_p", 0, 1),
            ("presence_penalty", -2, 2),
            ("frequency_penalty", -2, 2),
            ("repetition_penalty", 0, math.inf),
        ):
            _check_number(name, getattr(self, name), lowest, highest)
            object.__setattr__(self, name, float(getattr(self, name)))
        if self.repetition_penalty == 0:
            _refuse("repetition_penalty", "above 0", self.repetition_penalty)
        check_integer("n", self.n, 1, MAX_N)
        check_integer("top_k", self.top_k, -1)
        for name, least, most in (
            ("max_tokens", 1 if self.prompt_logprobs is None else 0, INT64_MAX),
            ("seed", -(2**63), 2**64 - 1),
            ("logprobs", 0, MAX_LOGPROBS),
            ("prompt_logprobs", 0, MAX_LOGPROBS),
            ("truncate_prompt_tokens", -1, INT64_MAX),
        ):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), least, most)
        check_integer("min_tokens", self.min_tokens, 0, INT64_MAX if self.max_tokens is None else self.max_tokens)
        if self.truncate_prompt_tokens == 0:
            _refuse("truncate_prompt_tokens", "-1 or at least 1", 0)


def bias_arrays(params: SamplingParams) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """The token ids and the values of `logit_bias`. They are made once, for all tokens and choices."""
    return params._bias_arrays


def has_penalties(params: SamplingParams) -> bool:
    return bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)


def is_greedy(params: SamplingParams) -> bool:
    """Whether to take the likeliest token. A cut-off to one candidate counts: it would keep 16-bit logits' ties."""
    return params.temperature < GREEDY_BELOW or params.top_k == 1 or params.top_p == 0


def check_integer(name: str, value: object, lowest: int, highest: int = INT64_MAX) -> None:
    if type(value) is not int or not lowest <= value <= highest:
        limit = "2^63 - 1" if highest == INT64_MAX else highest
        _refuse(name, f"an integer from {lowest} to {limit}", value)


def _checked_biases(biases: Mapping[int, float]) -> dict[int, float]:
    if _all_within(biases, int, 0, INT64_MAX) and _all_within(biases.values(), float, -100, 100):
        return dict(biases)
    for token_id, bias in in_turns(biases.items()):
        check_integer("logit_bias", token_id, 0)
        _check_number("logit_bias", bias, -100, 100)
    return {token_id: float(bias) for token_id, bias in in_turns(biases.items())}


def _all_within(values: Iterable[Any], kind: type, lowest: int, highest: int) -> bool:
    """A quick check, with no Python for each value: the engine repeats it between steps, as it decodes a request."""
    return all(
        set(map(type, some)) == {kind} and lowest <= min(some) and max(some) <= highest and not math.isnan(sum(some))
        for some in slices(values, ENTRIES_IN_A_SLICE)
    )


def _check_stops(stops: tuple[str, ...]) -> None:
    if not all(isinstance(text, str) and text for text in in_turns(stops, ENTRIES_IN_A_SLICE)):
        _refuse("stop", "made of strings that aren't empty", list(stops))
    for count, most, what in (
        (len(stops), MAX_STOPS, "strings"),
        (max(map(len, stops), default=0), MAX_STOP_LENGTH, "characters in one string"),
        (sum(map(len, stops)), MAX_STOP_CHARACTERS, "characters in all"),
    ):
        if count > most:
            raise InvalidRequestError(f"stop may have at most {most} {what}, not {count}.", "stop")


def _check_number(name: str, value: object, lowest: float, highest: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not lowest <= value <= min(highest, 1e308):
        bounds = f"of at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
        _refuse(name, f"a finite number {bounds}", value)


def _refuse(name: str, wanted: str, value: object) -> NoReturn:
    raise InvalidRequestError(f"{name} must be {wanted}, not {reprlib.repr(value):.80}.", name)
