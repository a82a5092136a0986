"""Reads command lines that were written for vLLM."""

from collections import deque
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from typer.core import TyperCommand, TyperOption

MIGRATION_PAGE = "docs/migrating.md"
MODEL_FOLLOWS = "model follows"  # in a context's `meta`: the flag whose second value was taken for the model


class VllmSyntaxCommand(TyperCommand):
    """Takes `--max_model_len` and `--api-key a b`, and says where to look for a flag that only vLLM has."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [param for param in self.get_params(ctx) if isinstance(param, TyperOption)]
        try:
            by_name = {name: option for option in options for name in option.opts + option.secondary_opts}
            args, ctx.meta[MODEL_FOLLOWS] = _respell(args, by_name)
        except ValueError as error:
            ctx.fail(str(error))
        return super().parse_args(ctx, args)


@dataclass
class _Flag:
    name: str
    option: TyperOption
    words: list[str]  # the flag and its value, as typer wants them
    trailing: list[str] = field(default_factory=list)  # the bare words after those


def _respell(args: list[str], options: dict[str, TyperOption]) -> tuple[list[str], str | None]:
    """A bare word after a flag's value is the model, unless that is named already. Then it is one more value."""
    leading, flags, rest = _split(args, options)
    models = leading + [flag.words[-1] for flag in flags if flag.name == "--model"]
    respelled, model_follows = list(leading), None
    for flag in flags:
        respelled += flag.words
        for word in flag.trailing:
            if not models or word in models or flag.option.is_flag or flag.name == "--model":
                respelled.append(word)
                model_follows = flag.name if flag.option.multiple and not models else model_follows
            elif flag.option.multiple:
                respelled += [flag.name, word]
            else:
                raise ValueError(f"{flag.name} takes one value, and the model is already named.")
    return respelled + rest, model_follows


def _split(args: list[str], options: dict[str, TyperOption]) -> tuple[list[str], list[_Flag], list[str]]:
    """The words before the first flag, the flags, and everything from `--` on."""
    leading: list[str] = []
    flags: list[_Flag] = []
    rest = deque(args)
    while rest and rest[0] != "--":
        word = rest.popleft()
        if not word.startswith("-"):
            (flags[-1].trailing if flags else leading).append(word)
            continue
        typed, equals, value = word.partition("=")
        name = typed.replace("_", "-")
        if name not in options:
            raise ValueError(_no_such_flag(name, list(options)))
        if options[name].is_flag:
            words = [name + equals + value]
        else:
            words = [name, value] if equals else [name, rest.popleft()] if rest else [name]
        flags.append(_Flag(name, options[name], words))
    return leading, flags, list(rest)


def _no_such_flag(name: str, known: list[str]) -> str:
    # vLLM takes abbreviations. The high cutoff keeps its own flags from passing for our mistyped ones.
    guesses = [flag for flag in known if flag.startswith(name)] or get_close_matches(name, known, n=2, cutoff=0.8)
    suggestion = f" Did you mean {' or '.join(guesses[:3])}?" if guesses else ""
    return f"No such option: {name!r}.{suggestion} For the flags of vLLM that Headway lacks, see {MIGRATION_PAGE}."
