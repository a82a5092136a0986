"""Fills in the flags that the command line leaves out: from `HEADWAY_*` variables, and then from the config file."""

import logging
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from typer import BadParameter
from typer.core import TyperOption

from headway.cli.config_file import Entry, not_plain, read_config_file
from headway.cli.values import JSON_FLAGS
from headway.cli.vllm_compat import ADVICE, ALIASES, FixedFlag, findings_of, is_fixed, reason_of
from headway.errors import StartupError

logger = logging.getLogger(__name__)

# If one of these is empty, a secret has probably failed to arrive, and the server must not start unprotected.
GUARDS = ("api-key", "api-keys-file", "config", "ssl-certfile", "ssl-cert-reqs")

PREFIX = "HEADWAY_"
VLLM_PREFIX = "VLLM_"
VLLM_API_KEY = "VLLM_API_KEY"
# What Kubernetes gives every pod for a Service whose name is, or starts with, headway or vllm.
SERVICE_LINK = re.compile(
    r"(\w+_)?(SERVICE_(HOST|PORT\w*)=|PORT=(tcp|udp|sctp)://|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?=)"
)


@dataclass(frozen=True)
class _OptionName:
    option: TyperOption
    negated: bool  # as in no-enable-prefix-caching

    @property
    def name(self) -> str:
        return str(self.option.name)


def is_typed(ctx: Any, name: str) -> bool:
    """Whether the command line itself has this parameter."""
    return bool(ctx.get_parameter_source(name).name == "COMMANDLINE")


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
        self._entries: dict[str, Entry] = {}  # by their flags' names
        self.refusals: list[str] = []
        self.fixed_flags: list[FixedFlag] = []
        self.has_unknown_keys = False

    def fill(self) -> None:
        for key in sorted(self._flags, key=_log_format_first):
            if (text := self._variables.get(variable_for(key))) is not None:
                self._set(key, self._values_in(key, text), variable_for(key))
        if path := self._ctx.params["config_file"]:
            for entry in read_config_file(Path(path)):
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
        is_json_list = key == "allowed-origins" and text.lstrip().startswith("[")
        return text.split() if self._flags[key].option.multiple and not is_json_list else [text]

    def _take(self, entry: Entry) -> None:
        spelling = "--" + entry.key.replace("_", "-")
        key = ALIASES.get(spelling, spelling).removeprefix("--")
        if key == "config":
            raise StartupError(f"{entry.place}: 'config' can't be a key: one file can't include another.")
        if key in self._flags:
            if entry.is_nested and key not in JSON_FLAGS:
                raise StartupError(not_plain(entry.key, entry.place))
            if (first := self._entries.setdefault(self._flags[key].name, entry)) is not entry:
                raise StartupError(f"{entry.place}: {entry.key!r} is set already, in {first.place}. Remove one.")
            self._set(key, entry.values, f"{entry.key!r} in {entry.place}")
        elif is_fixed(key):
            self.fixed_flags += [FixedFlag(key, value, entry.key, entry.place) for value in entry.values if value]
        elif key not in self._commands["serve"]:  # run-batch takes a server's file
            self.has_unknown_keys = True
            raise StartupError(f"{entry.place}: the key {entry.key!r} is unknown. {self._advice(key, entry)}".rstrip())

    def _advice(self, key: str, entry: Entry) -> str:
        if key in ADVICE:
            return ADVICE[key]
        if guess := _closest(key, self._flags):
            return f"Did you mean {guess!r}?"
        return "If it only groups settings, don't nest keys." if entry.is_nested else ""

    def _take_vllm_key(self) -> None:
        """As in vLLM, it holds one key, and gives way to every other source of --api-key."""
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


def _flags_of(command: Any) -> dict[str, _OptionName]:
    """By their long names, without the dashes in front."""
    return {
        name.removeprefix("--"): _OptionName(option, negated=name in option.secondary_opts)
        for option in command.params
        for name in option.opts + option.secondary_opts
        if name.startswith("--")
    }


def _log_format_first(key: str) -> bool:
    """An order in which a fault in any other variable is reported in that format."""
    return key != "log-format"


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
