"""Parses the values of flags that typer has no type for: counts, JSON objects, adapters, paths and origins."""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from headway.errors import StartupError

UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?")
# Each with an example.
JSON_FLAGS = {
    "limit-mm-per-prompt": '{"image": 4}',
    "mm-processor-kwargs": '{"max_pixels": 1048576}',
    "override-generation-config": '{"temperature": 0.5}',
    "pooler-config": '{"pooling_type": "MEAN"}',
    "speculative-config": '{"method": "ngram"}',
}
# vLLM's old --task, as --runner and --convert.
TASKS: dict[str, dict[str, str]] = {
    "auto": {},
    "generate": {"runner": "generate"},
    "embed": {"runner": "pooling", "convert": "embed"},
    "embedding": {"runner": "pooling", "convert": "embed"},
    "classify": {"runner": "pooling", "convert": "classify"},
    "score": {"runner": "pooling"},
}
MAX_JSON_LEVELS = 3  # as in --mm-processor-kwargs.images_kwargs.size.longest_edge
OLD_LIMITS = re.compile(r"\w+=[0-9]{1,9}(,\w+=[0-9]{1,9})*")
SPECULATION_SHORTCUTS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
ROOT_PATH = re.compile(r"(/(?!\.\.?(/|$))[\w.~:@!$&'()*+,;=-]+)*", re.ASCII)


def parse_count(name: str, text: str) -> int:
    """Reads a count like 4k. As in vLLM, small letters are powers of 1,000, and capitals of 1,024."""
    try:
        return round(float(text[:-1]) * UNITS[text[-1]]) if text[-1:] in UNITS else int(text)
    except (ValueError, OverflowError):
        examples = "500000000, 500m or 2G" if name.endswith("bytes") else "4096, 4k or 4K"
        raise StartupError(f"--{name.replace('_', '-')} must be like {examples}, not {text!r}.") from None


def parse_json_object(flag: str, text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        example = JSON_FLAGS.get(flag.removeprefix("--"), '{"name": "a", "path": "owner/a"}')
        raise StartupError(f"{flag} must be a JSON object like '{example}', not {text!r:.200}.") from None


def json_object_of(fields: Mapping[str, str]) -> str:
    """The JSON for a flag whose fields were given one by one, as `--flag.key value` or as nested keys."""
    whole: dict[str, Any] = {}
    for path, text in fields.items():
        *outer_keys, key = path.split(".", MAX_JSON_LEVELS - 1)
        inner = whole
        for outer in outer_keys:
            if not isinstance(inner.get(outer), dict):
                inner[outer] = {}
            inner = inner[outer]
        inner[key] = _json_value_of(text)
    return json.dumps(whole)


def _json_value_of(text: str) -> object:
    for read in (json.loads, int, float):
        with contextlib.suppress(ValueError, RecursionError):
            return read(text)
    return text


def parse_speculative_config(text: str | None, shortcuts: Mapping[str, object]) -> dict[str, Any] | None:
    """`shortcuts` has the values of vLLM's flags for single keys. As there, the word None turns speculation off."""
    fields = None if text in (None, "", "None", "null") else parse_json_object("--speculative-config", str(text))
    for flag, value in shortcuts.items():
        if value is not None:
            key = SPECULATION_SHORTCUTS[flag]
            if (fields := {key: value} | (fields or {}))[key] != value:
                raise StartupError(f"--{flag.replace('_', '-')} and the {key} in --speculative-config disagree.")
    return fields


def parse_mm_limits(text: str) -> dict[str, Any]:
    """JSON or, as in vLLM's older releases, text like image=4,video=0."""
    if OLD_LIMITS.fullmatch(text):
        return {kind: int(count) for kind, count in (each.split("=") for each in text.split(","))}
    limits = parse_json_object("--limit-mm-per-prompt", text)
    return {kind: 0 if limit == 0 else limit for kind, limit in limits.items()}  # however that is spelled


def parse_task(task: str, settings: Mapping[str, object]) -> dict[str, str]:
    """The values of --runner and --convert that it stands for. `settings` has their own."""
    for name, value in TASKS[task].items():
        if settings[name] not in ("auto", value):
            raise StartupError(f"--task {task} and --{name} {settings[name]} disagree.")
    return TASKS[task]


def parse_lora_modules(values: list[str]) -> dict[str, str]:
    """Each is NAME=PATH or, as vLLM allows too, a JSON object with a name and a path."""
    paths: dict[str, str] = {}
    for value in values:
        name, _, path = value.partition("=")
        if value.lstrip().startswith("{"):
            fields = parse_json_object("--lora-modules", value)
            name, path = fields.get("name", ""), fields.get("path", "")
        if not all(each and isinstance(each, str) for each in (name, path)):
            raise StartupError(f"--lora-modules takes NAME=PATH, not {value!r:.200}.")
        if paths.setdefault(name, path) != path:
            raise StartupError(f"--lora-modules gives the name {name!r} to two adapters.")
    return paths


def parse_root_path(text: str) -> str:
    path = f"/{text.strip('/')}".rstrip("/")
    if not ROOT_PATH.fullmatch(path):
        raise StartupError(f"--root-path must be the path of a URL, like /llm, not {text!r}.")
    return path


def parse_endpoints(values: list[str]) -> tuple[str, ...]:
    paths = tuple(path for value in values for path in value.replace(",", " ").split())
    if not all(path.startswith("/") for path in paths):
        raise StartupError("--disable-access-log-for-endpoints takes paths with commas, like /version,/v1/models.")
    return paths


def parse_json_list(name: str, text: str) -> list[str]:
    try:
        return msgspec.json.decode(text, type=list[str])
    except (msgspec.DecodeError, UnicodeError):
        raise StartupError(f"""{name} must be a JSON list of strings, like '["a", "b"]'.""") from None


def parse_origins(values: list[str]) -> tuple[str, ...]:
    return tuple(_as_browsers_send_it(origin) for value in values for origin in _listed_origins(value))


def _listed_origins(value: str) -> list[str]:
    if not value.lstrip().startswith("["):
        return [value]
    try:
        return msgspec.json.decode(value, type=list[str])
    except (msgspec.DecodeError, UnicodeError):
        raise StartupError(f"""--allowed-origins must be a JSON list like '["*"]', not {value!r}.""") from None


def _as_browsers_send_it(text: str) -> str:
    """Origins are compared as text, so any other spelling would never match."""
    origin = text.strip().lower().removesuffix("/")
    if not ORIGIN.fullmatch(origin):
        raise StartupError(f"--allowed-origins takes * or origins like https://example.com:3000, not {text!r}.")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")
