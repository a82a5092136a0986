"""Fills in the flags that the command line leaves out: from `HEADWAY_*` variables, and then from the file of --config.

The file's values stay text, for their flags to read. YAML's own guesses would make `no` false, `010` eight and `12:30`
750. No message quotes a value, which may be a secret.
"""

import logging
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped, unused-ignore]
from typer import BadParameter
from typer.core import TyperOption

from headway.cli.values import JSON_FLAGS, MAX_JSON_LEVELS, json_object_of, parse_json_list
from headway.cli.vllm_compat import ADVICE, ALIASES, FixedFlag, findings_of, is_fixed, reason_of
from headway.errors import StartupError

logger = logging.getLogger(__name__)

JSON_OPENERS = {"allowed-origins": "[", "lora-modules": "{"}  # such a value is not split at its spaces
JSON_LISTS = ("priority-rule", "served-model-name")  # their values may hold spaces, so a variable may list them in JSON
# If one of these is empty, a secret has probably failed to arrive, and the server must not start unprotected.
GUARDS = ("api-key", "api-keys-file", "config", "ssl-certfile", "ssl-cert-reqs")

PREFIX = "HEADWAY_"
VLLM_PREFIX = "VLLM_"
VLLM_API_KEY = "VLLM_API_KEY"
# What Kubernetes gives every pod for a Service whose name is, or starts with, headway or vllm.
SERVICE_LINK = re.compile(
    r"(\w+_)?(SERVICE_(HOST|PORT\w*)=|PORT=(tcp|udp|sctp)://|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?=)"
)

VERSION = "1"
NULL_TAG = "tag:yaml.org,2002:null"
BOOL_TAG = "tag:yaml.org,2002:bool"
PLAIN_TAG = re.compile(r"tag:yaml\.org,2002:(str|int|float|bool|null|timestamp|value|merge)")
QUOTATION = re.compile(r"(,? but (found|got))? ?(['\"]).*\3")


@dataclass(frozen=True)
class ConfigEntry:
    key: str  # as it is written
    values: list[str]  # none, if the key is left empty
    place: str
    is_nested: bool = False  # then a value is JSON, which only some flags take


@dataclass(frozen=True)
class _OptionName:
    option: TyperOption
    negated: bool  # as in no-enable-prefix-caching

    @property
    def name(self) -> str:
        return str(self.option.name)


class Sources:
    """Writes settings from variables and the file into `ctx.params`, and remembers where each came from.

    What the file has wrong is gathered in `refusals`, so that one error can list it all.
    """

    def __init__(self, ctx: Any) -> None:
        self._ctx = ctx
        self._flags = _flags_of(ctx.command)
        self._commands = {name: _flags_of(command) for name, command in ctx.parent.command.commands.items()}
        self._variables = read_variables()
        self._vllm_variables = read_variables(VLLM_PREFIX)
        self._origins: dict[str, str] = {}
        self._entries: dict[str, ConfigEntry] = {}  # by their flags' names
        self.refusals: list[str] = []
        self.fixed_flags: list[FixedFlag] = []
        self.has_unknown_keys = False

    def fill(self) -> None:
        # The log's format comes first, so that a fault in any other variable is reported in it.
        for key in sorted(self._flags, key=lambda key: key != "log-format"):
            if (text := self._variables.get(variable_for(key))) is not None:
                self._set(key, self._values_in(key, text), variable_for(key))
        if path := self._ctx.params["config_file"]:
            for entry in _join_dotted(_read_config_file(Path(path))):
                try:
                    self._take(entry)
                except StartupError as error:
                    self.refusals.append(str(error))
        if not self.refusals:
            self._take_vllm_key()

    def warn_of_unknown_variables(self) -> None:
        known = [*self._flags, *self._commands["serve"], *self._commands["run-batch"]]
        for name in sorted(self._variables.keys() - set(map(variable_for, known))):
            guess = _closest(name.partition("_")[2], self._flags)
            suggestion = f" Did you mean {variable_for(guess)}?" if guess else ""
            is_guard = guess in GUARDS and self._ctx.command.name == "serve"
            if is_guard and guess and not self._is_set(self._flags[guess].name):
                raise StartupError(f"The variable {name!r} is not a setting.{suggestion} Correct it or unset it.")
            logger.warning("The variable %r is not a setting, and is ignored.%s", name, suggestion)
        if ignored := [name for name in self._vllm_variables if name not in self._origins.values()]:
            logger.warning("Ignoring these variables of vLLM's: %s", ", ".join(map(repr, ignored)))

    def explain(self, message: str) -> str:
        """Errors speak of flags. This adds the origin of those that weren't typed."""
        for key, flag in self._flags.items():
            if flag.name in self._origins and not flag.negated and self._is_about(key, message):
                message += f" --{key} was set by {self._origins[flag.name]}."
        return message

    def _is_about(self, key: str, message: str) -> bool:
        wordings = {"model": repr(self._ctx.params["model_flag"]), "api-key": "The API key", "config": "config file"}
        return bool(re.search(rf"--{key}(?![\w-])", message)) or (key in wordings and wordings[key] in message)

    def _values_in(self, key: str, text: str) -> list[str]:
        if key in JSON_LISTS and re.match(r'\s*\[\s*["\]]', text):
            return parse_json_list(variable_for(key), text)
        if key == "served-model-name":  # one name, whatever spaces it has
            return [text]
        is_json = key in JSON_OPENERS and text.lstrip().startswith(JSON_OPENERS[key])
        return text.split() if self._flags[key].option.multiple and not is_json else [text]

    def _take(self, entry: ConfigEntry) -> None:
        spelling = "--" + entry.key.replace("_", "-")
        key = ALIASES.get(spelling, spelling).removeprefix("--")
        if key == "config":
            raise StartupError(f"{entry.place}: 'config' can't be a key: one file can't include another.")
        if key in self._flags:
            if entry.is_nested and key not in JSON_FLAGS:
                raise StartupError(_not_plain(entry.key, entry.place))
            if (first := self._entries.setdefault(self._flags[key].name, entry)) is not entry:
                raise StartupError(f"{entry.place}: {entry.key!r} is set already, in {first.place}. Remove one.")
            self._set(key, entry.values, f"{entry.key!r} in {entry.place}")
        elif is_fixed(key):
            self.fixed_flags += [FixedFlag(key, value, entry.key, entry.place) for value in entry.values if value]
        elif key not in self._commands["serve"]:  # run-batch takes a server's file
            self.has_unknown_keys = True
            raise StartupError(f"{entry.place}: the key {entry.key!r} is unknown. {self._advice(key, entry)}".rstrip())

    def _advice(self, key: str, entry: ConfigEntry) -> str:
        if key in ADVICE:
            return ADVICE[key]
        if guess := _closest(key, self._flags):
            return f"Did you mean {guess!r}?"
        return "If it only groups settings, don't nest keys." if entry.is_nested else ""

    def _take_vllm_key(self) -> None:
        """Applies VLLM_API_KEY. As in vLLM, it holds one key, and gives way to every other source of --api-key."""
        if (secret := self._vllm_variables.get(VLLM_API_KEY)) is None:
            return
        if secret.strip() or not self._ctx.params.get("api_keys_file"):
            self._set("api-key", [secret.strip()], VLLM_API_KEY)

    def _set(self, key: str, values: list[str], origin: str) -> None:
        flag = self._flags[key]
        if key == "model" and any(values) and (earlier := findings_of(self._ctx).model_follows):  # it may be a secret
            raise StartupError(
                f"{origin} names the model, so the second word after {earlier} is ambiguous. "
                f"Repeat {earlier} for each value, or put the model first."
            )
        if self._is_set(flag.name):
            return
        if not any(values):
            if key in GUARDS and self._ctx.command.name == "serve":
                raise StartupError(f"{origin} is empty. Unset it to serve without that protection.")
            return
        # Any of a server's keys will do for its client.
        if len(values) > 1 and not flag.option.multiple and key != "api-key":
            raise StartupError(f"{origin} takes one value, not a list.")
        try:
            value = flag.option.process_value(self._ctx, values if flag.option.multiple else values[0])
        except BadParameter as error:
            raise StartupError(f"{origin} has a bad value: {reason_of(error)}.") from None
        self._ctx.params[flag.name] = not value if flag.negated else value
        self._origins[flag.name] = origin

    def _is_set(self, name: str) -> bool:
        return name in self._origins or is_typed(self._ctx, name) or (name == "model_flag" and self._is_set("model"))


def is_typed(ctx: Any, name: str) -> bool:
    """Whether the command line itself has this parameter."""
    return bool(ctx.get_parameter_source(name).name == "COMMANDLINE")


def _flags_of(command: Any) -> dict[str, _OptionName]:
    """A command's flags by their long names, without the dashes in front."""
    return {
        name.removeprefix("--"): _OptionName(option, negated=name in option.secondary_opts)
        for option in command.params
        for name in option.opts + option.secondary_opts
        if name.startswith("--")
    }


def _closest(name: str, keys: Iterable[str]) -> str | None:
    return next(iter(get_close_matches(name.lower().replace("_", "-").strip("-"), list(keys), cutoff=0.75)), None)


def variable_for(key: str) -> str:
    return PREFIX + key.upper().replace("-", "_")


def read_variables(prefix: str = PREFIX) -> dict[str, str]:
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(prefix) and not SERVICE_LINK.match(f"{name.removeprefix(prefix)}={value}")
    }


def _read_config_file(path: Path) -> list[ConfigEntry]:
    root = _parse_yaml(path)
    if root is None or root.tag == NULL_TAG:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise StartupError(f"The config file {str(path)!r} must hold lines like 'max-num-seqs: 16'.")
    entries = [_entry(key, value, f"{str(path)!r}, line {key.start_mark.line + 1}") for key, value in root.value]
    for entry in entries:
        if entry.key == "version" and entry.values != [VERSION]:
            raise StartupError(f"{entry.place}: 'version' must be {VERSION}. Another needs a newer Headway.")
    return [entry for entry in entries if entry.key != "version"]


def _join_dotted(entries: list[ConfigEntry]) -> list[ConfigEntry]:
    """Makes one entry of those that each give a key of a flag's JSON, like `speculative-config.method`."""
    joined: list[ConfigEntry] = []
    dotted: dict[str, dict[str, ConfigEntry]] = {}
    for entry in entries:
        stem, _, key = entry.key.partition(".")
        if not (key and (flag := stem.replace("_", "-")) in JSON_FLAGS and len(entry.values) == 1):
            joined.append(entry)
        elif (first := dotted.setdefault(flag, {}).setdefault(key, entry)) is not entry:
            raise StartupError(f"{entry.place}: {entry.key!r} is set already, in {first.place}. Remove one.")
    for flag, parts in dotted.items():
        text = json_object_of({key: entry.values[0] for key, entry in parts.items()})
        joined.append(ConfigEntry(flag, [text], next(iter(parts.values())).place))
    return joined


def _parse_yaml(path: Path) -> "yaml.Node | None":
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


def _entry(key: "yaml.Node", value: "yaml.Node", place: str) -> ConfigEntry:
    if not isinstance(key, yaml.ScalarNode) or not re.fullmatch(r"[\w-]+(\.\w+)*", key.value):
        raise StartupError(f"{place}: a key must be a flag's name, as in 'max-num-seqs: 16'.")
    items = value.value if isinstance(value, yaml.SequenceNode) else [value]
    is_nested = not all(isinstance(item, yaml.ScalarNode) for item in items)
    if not is_nested and not all(PLAIN_TAG.fullmatch(item.tag) for item in items):
        raise StartupError(_not_plain(key.value, place))
    for mapping in (item for item in items if isinstance(item, yaml.MappingNode)):
        if len({_field_text(name) for name, _ in mapping.value}) < len(mapping.value):
            raise StartupError(f"{place}: {key.value!r} has a nested key twice. Remove one.")
    return ConfigEntry(key.value, [_text_of(item) for item in items if item.tag != NULL_TAG], place, is_nested)


def _not_plain(key: str, place: str) -> str:
    return (
        f"{place}: {key!r} must have a plain value or a list of them. Put quotes around text that starts "
        "with { or !, and don't nest keys."
    )


def _text_of(node: "yaml.Node") -> str:
    return str(node.value) if isinstance(node, yaml.ScalarNode) else _field_text(node, MAX_JSON_LEVELS)


def _field_text(node: "yaml.Node", levels: int = 0) -> str:
    if isinstance(node, yaml.MappingNode) and levels:
        return json_object_of({_field_text(key): _field_text(value, levels - 1) for key, value in node.value})
    if not isinstance(node, yaml.ScalarNode):
        return "(nested)"  # deeper than any flag goes
    if node.tag == BOOL_TAG:
        return "true" if node.value.lower() in ("true", "yes", "on") else "false"
    return "null" if node.tag == NULL_TAG else str(node.value)
