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
JSON_FLAGS = ("override-generation-config", "speculative-config")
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
        example = '{"method": "ngram"}' if flag == "--speculative-config" else '{"temperature": 0.5}'
        raise StartupError(f"{flag} must be a JSON object like '{example}', not {text!r:.200}.") from None


def json_object_of(fields: Mapping[str, str]) -> str:
    """The JSON for a flag whose fields were given one by one, as `--flag.key value` or as nested keys."""
    return json.dumps({key: _json_value_of(text) for key, text in fields.items()})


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
