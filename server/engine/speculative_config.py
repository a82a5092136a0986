"""Reads --speculative-config, which is vLLM's JSON."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, Literal

from headway.errors import StartupError

Method = Literal["ngram", "draft_model", "mtp"]

MAX_DRAFT_TOKENS, DEFAULT_DRAFT_TOKENS = 64, 8
MAX_NGRAM = 256
NGRAM_NAMES = ("ngram", "[ngram]", "ngram_gpu")
KEYS: dict[Method, tuple[str, ...]] = {
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
    "draft_model": ("revision", "code_revision", "quantization", "max_model_len", "enforce_eager"),
    "mtp": ("max_model_len", "enforce_eager"),
}
COMMON_KEYS = ("method", "model", "num_speculative_tokens")
# Keys that change no answer, with the values that are accepted. Headway chooses these things itself.
HINTS: dict[str, tuple[object, ...]] = {
    "disable_padded_drafter_batch": (False, True),
    "draft_sample_method": ("greedy", "probabilistic", "gumbel"),
    "draft_tensor_parallel_size": (1,),
    "parallel_drafting": (False,),
    "rejection_sample_method": ("standard", "strict", "probabilistic", "block"),
    "use_heterogeneous_vocab": (False,),
    "use_local_argmax_reduction": (False, True),
}


@dataclass(frozen=True)
class Speculation:
    """How drafts are made. The fields have vLLM's names."""

    method: Method
    num_speculative_tokens: int = DEFAULT_DRAFT_TOKENS
    prompt_lookup_min: int = 2
    prompt_lookup_max: int = 4
    model: str | None = None
    revision: str | None = None
    quantization: Any = None  # `EngineConfig` checks it, as it does its own
    max_model_len: int | None = None
    enforce_eager: bool | None = None

    @property
    def ngrams(self) -> tuple[int, ...]:
        """The lengths to look up, longest first. Each costs an index, so each is half of the one before."""
        halves = (self.prompt_lookup_max >> shift for shift in range(self.prompt_lookup_max.bit_length()))
        return *(length for length in halves if length > self.prompt_lookup_min), self.prompt_lookup_min


def normalized(given: object) -> dict[str, Any]:
    """A copy that JSON can carry, with underscores in its keys, and without the keys that are null."""
    if not (isinstance(given, Mapping) and all(isinstance(key, str) for key in given)):
        raise StartupError(f"--speculative-config must be a mapping from keys to values, not {given!r:.200}.")
    if len(fields := {key.replace("-", "_"): value for key, value in given.items()}) < len(given):
        raise StartupError("--speculative-config has a key twice, in different spellings.")
    plain = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in fields.items()}
    return {key: value for key, value in plain.items() if value is not None}


def read_speculation(fields: Mapping[str, Any]) -> Speculation:
    """Takes the result of `normalized`."""
    for key in ("method", "model", "revision", "code_revision"):
        is_text = isinstance(value := fields.get(key, "?"), str) and value == value.encode(errors="ignore").decode()
        _require(fields, key, is_text and bool(value), "text")
    method = _method_of(fields)
    _refuse_other_keys(fields, method)
    for key, accepted in HINTS.items():
        is_accepted = any(type(each) is type(fields.get(key)) and each == fields.get(key) for each in accepted)
        _require(fields, key, is_accepted, " or ".join(map(json.dumps, accepted)))
    for key, most in (
        ("num_speculative_tokens", MAX_DRAFT_TOKENS),
        ("prompt_lookup_min", MAX_NGRAM),
        ("prompt_lookup_max", MAX_NGRAM),
        ("max_model_len", 2**31),
    ):
        _require(fields, key, type(fields.get(key)) is int and 1 <= fields[key] <= most, f"an integer from 1 to {most}")
    _require(fields, "enforce_eager", isinstance(fields.get("enforce_eager"), bool), "true or false")
    _require(fields, "code_revision", fields.get("code_revision") == fields.get("revision", "main"), "its revision")

    values = {key: value for key, value in fields.items() if key not in (*HINTS, "method", "code_revision")}
    if either := fields.get("prompt_lookup_min") or fields.get("prompt_lookup_max"):  # as in vLLM, one sets both
        values = {"prompt_lookup_min": either, "prompt_lookup_max": either} | values
        _require(fields, "prompt_lookup_min", either <= values["prompt_lookup_max"], "at most its prompt_lookup_max")
    return Speculation(method, **values)


def _method_of(fields: Mapping[str, Any]) -> Method:
    model = fields.get("model")
    name = fields.get("method") or ("ngram" if model in NGRAM_NAMES else "draft_model")
    if name in NGRAM_NAMES:
        _require(fields, "model", model in NGRAM_NAMES, "left out with the method ngram")
        return "ngram"
    if name == "mtp" or name.endswith("_mtp"):  # vLLM has a name for each family's
        return "mtp"
    _require(fields, "method", name == "draft_model", "ngram, draft_model or mtp")
    if not model:
        raise StartupError('--speculative-config needs a "model" that drafts, or the "method" ngram or mtp.')
    return "draft_model"


def _refuse_other_keys(fields: Mapping[str, Any], method: Method) -> None:
    known = (*COMMON_KEYS, *KEYS[method], *HINTS)
    if others := [key for key in fields if key not in known]:
        guesses = get_close_matches(others[0], known, n=1, cutoff=0.8)
        advice = f"Did you mean {guesses[0]!r}?" if guesses else "docs/speculation.md lists the keys."
        listed = ", ".join(map(repr, others))
        raise StartupError(f"With the method {method}, --speculative-config can't have {listed:.300}. {advice}")


def _require(fields: Mapping[str, Any], key: str, holds: bool, wanted: str) -> None:
    if key in fields and not holds:
        raise StartupError(f"In --speculative-config, {key} must be {wanted}, not {fields[key]!r:.200}.")
