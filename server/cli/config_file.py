"""Reads the YAML file of `--config`.

Values stay text, for their flags to read. YAML's own guesses would make `no` false, `010` eight and `12:30` 750.
No message quotes a value, which may be a secret.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import yaml  # type: ignore[import-untyped, unused-ignore]

from headway.cli.values import json_object_of
from headway.errors import StartupError

VERSION = "1"
NULL_TAG = "tag:yaml.org,2002:null"
BOOL_TAG = "tag:yaml.org,2002:bool"
PLAIN_TAG = re.compile(r"tag:yaml\.org,2002:(str|int|float|bool|null|timestamp|value|merge)")
QUOTATION = re.compile(r"(,? but (found|got))? ?(['\"]).*\3")


@dataclass(frozen=True)
class Entry:
    key: str  # as it is written
    values: list[str]  # none, if the key is left empty
    place: str
    is_nested: bool = False  # then a value is JSON, which only some flags take


def read_config_file(path: Path) -> list[Entry]:
    root = _parse(path)
    if root is None or root.tag == NULL_TAG:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise StartupError(f"The config file {str(path)!r} must hold lines like 'max-num-seqs: 16'.")
    entries = [_entry(key, value, f"{str(path)!r}, line {key.start_mark.line + 1}") for key, value in root.value]
    for entry in entries:
        if entry.key == "version" and entry.values != [VERSION]:
            raise StartupError(f"{entry.place}: 'version' must be {VERSION}. Another needs a newer Headway.")
    return [entry for entry in entries if entry.key != "version"]


def _parse(path: Path) -> "yaml.Node | None":
    try:
        root: yaml.Node | None = yaml.compose(path.expanduser().read_bytes(), yaml.SafeLoader)
        return root
    except yaml.MarkedYAMLError as error:
        problem = _describe(error)
    except yaml.YAMLError:
        problem = "it isn't text in UTF-8 or UTF-16"
    except RecursionError:
        problem = "it is nested too deeply"
    except (ValueError, OverflowError):
        problem = "it has an escape, such as \\U, that names no character"
    except (OSError, RuntimeError) as error:  # the latter is for an unknown ~user
        problem = getattr(error, "strerror", None) or str(error).rstrip(".")
    raise StartupError(f"Can't use the config file {str(path)!r}: {problem}.")


def _describe(error: "yaml.MarkedYAMLError") -> str:
    marks = [mark for mark in (error.context_mark, error.problem_mark) if mark]
    lines = " to ".join(dict.fromkeys(f"line {mark.line + 1}" for mark in marks))
    if "'\\t'" in str(error.problem):
        return f"{lines} has a tab, where YAML takes only spaces"
    reason = ", ".join(QUOTATION.sub("", part) for part in (error.context, error.problem) if part)
    return f"{lines} isn't valid YAML ({reason}). Write 'key: value', with quotes around a value that has punctuation"


def _entry(key: "yaml.Node", value: "yaml.Node", place: str) -> Entry:
    if not isinstance(key, yaml.ScalarNode) or not re.fullmatch(r"[\w-]+(\.\w+)*", key.value):
        raise StartupError(f"{place}: a key must be a flag's name, as in 'max-num-seqs: 16'.")
    items = value.value if isinstance(value, yaml.SequenceNode) else [value]
    is_nested = not all(isinstance(item, yaml.ScalarNode) for item in items)
    if not is_nested and not all(PLAIN_TAG.fullmatch(item.tag) for item in items):
        raise StartupError(not_plain(key.value, place))
    for mapping in (item for item in items if isinstance(item, yaml.MappingNode)):
        if len({_field_text(name) for name, _ in mapping.value}) < len(mapping.value):
            raise StartupError(f"{place}: {key.value!r} has a nested key twice. Remove one.")
    return Entry(key.value, [_text_of(item) for item in items if item.tag != NULL_TAG], place, is_nested)


def not_plain(key: str, place: str) -> str:
    return (
        f"{place}: {key!r} must have a plain value or a list of them. Put quotes around text that starts "
        "with { or !, and don't nest keys."
    )


def _text_of(node: "yaml.Node") -> str:
    if isinstance(node, yaml.MappingNode):
        return json_object_of({_field_text(key): _field_text(value) for key, value in node.value})
    return _field_text(node) if isinstance(node, yaml.SequenceNode) else str(node.value)


def _field_text(node: "yaml.Node") -> str:
    if not isinstance(node, yaml.ScalarNode):
        return "(nested)"  # no flag takes more than one level
    if node.tag == BOOL_TAG:
        return "true" if node.value.lower() in ("true", "yes", "on") else "false"
    return "null" if node.tag == NULL_TAG else str(node.value)
