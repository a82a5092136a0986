"""Writes a custom tool's grammar as a JSON schema's `pattern`.

A model writes the tool's input inside a call, where it may be escaped, so the grammar can't be nested as it is. Every
format of calls can enforce a pattern, though. A recursive grammar is unrolled as deeply as the limits allow.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from headway.api.chat.parsing.json_values import decode
from headway.api.openai.responses.tools import InputGrammar
from headway.sampling.matchers import GrammarError
from headway.turns import give_way, in_turns

MAX_CHARACTERS = 2**16  # of a grammar, and of its pattern
MAX_UNROLLED_CHARACTERS = 2**13  # deeper recursion would slow down every token
MAX_BUILT_CHARACTERS = 2**24  # of all the parts that are written on the way
MAX_DEPTH = 60  # of a pattern's groups

IGNORED = "__IGNORED"  # our name for the terminal of all that a grammar ignores
DEFINITION = re.compile(r"[?!]?(\w+)(?:\.-?\d+)?\s*:")
IMPORT = re.compile(r"%import\s+common\s*(?:\.(\w+)(?:\s*->\s*(\w+))?|\(([\w\s,]+)\))\s*")
STRING, REGEX = r'"(?:[^"\\\n]|\\.)*+"', r"/(?:[^/\\\n]|\\.)++/"
STRING_REGEX_OR_COMMENT = re.compile(rf"({STRING}|{REGEX})|(?://|#).*")
REPETITION = r"[?*+]|~\s*\d+(?:\s*\.\.\s*\d+)?|\{\s*\d+\s*(?:,\s*\d*\s*)?\}"
TOKEN = re.compile(rf"{STRING}(?:i\b|\s*\.\.\s*{STRING})?|{REGEX}[a-z]*|->\s*\w+|{REPETITION}|\w+|\S")
INTEGER, SIGN = "[0-9]+", "[+-]?"
DECIMAL, EXPONENT = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)", "[eE][+-]?[0-9]+"
FLOAT = f"(?:{INTEGER}{EXPONENT}|{DECIMAL}(?:{EXPONENT})?)"
COMMON = {
    **{"DIGIT": "[0-9]", "HEXDIGIT": "[0-9A-Fa-f]", "INT": INTEGER, "SIGNED_INT": SIGN + INTEGER},
    **{"DECIMAL": DECIMAL, "FLOAT": FLOAT, "SIGNED_FLOAT": SIGN + FLOAT},
    **{"NUMBER": f"{FLOAT}|{INTEGER}", "SIGNED_NUMBER": f"{SIGN}(?:{FLOAT}|{INTEGER})"},
    **{"LCASE_LETTER": "[a-z]", "UCASE_LETTER": "[A-Z]", "LETTER": "[A-Za-z]", "WORD": "[A-Za-z]+"},
    **{"CNAME": "[A-Za-z_][A-Za-z0-9_]*", "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"'},
    **{"WS_INLINE": r"[ \t]+", "WS": r"[ \t\f\r\n]+", "CR": r"\r", "LF": r"\n", "NEWLINE": r"(?:\r?\n)+"},
}


class Regex(NamedTuple):
    """A regex that may stand beside others without parentheses."""

    text: str
    depth: int = 0


def pattern_of(grammar: InputGrammar) -> str:
    """Raises `GrammarError` for a grammar that is malformed or too large."""
    if len(grammar.definition) > MAX_CHARACTERS:
        raise GrammarError(f"it may have at most {MAX_CHARACTERS} characters.")
    if grammar.syntax == "regex":
        return f"^(?:{grammar.definition.removeprefix('^').removesuffix(_final_anchor(grammar.definition))})$"
    return f"^{_Lark(grammar.definition).unrolled().text}$"


def _final_anchor(regex: str) -> str:
    return "$" if re.sub(r"\\.", "x", regex).endswith("$") else ""


class _TooLargeError(GrammarError):
    def __init__(self) -> None:
        super().__init__(f"as a regex it has more than {MAX_CHARACTERS} characters, or {MAX_DEPTH} levels.")


class _Lark:
    """A grammar's definitions, and the regex that is known of each so far. None stands for no text at all."""

    def __init__(self, source: str) -> None:
        self._bodies: dict[str, list[str]] = {}
        self._known: dict[str, Regex | None] = {}
        self._built_characters = 0
        uncommented = STRING_REGEX_OR_COMMENT.sub(r"\1", source)
        lines = "\n".join(filter(None, map(str.strip, uncommented.splitlines())))
        for line in in_turns(lines.replace("\n|", " |").splitlines()):
            self._read(line)

    def _read(self, line: str) -> None:
        if definition := DEFINITION.match(line):
            if definition[1] in self._bodies:
                raise GrammarError(f"{definition[1]!r:.40} is defined twice.")
            self._bodies[definition[1]] = _with_loops(definition[1], _tokens_of(line[definition.end() :]))
        elif line.startswith("%ignore"):
            ignored = self._bodies.setdefault(IGNORED, [])
            ignored += ["|"] * bool(ignored) + _tokens_of(line.removeprefix("%ignore"))
        elif imported := IMPORT.fullmatch(line):
            for name in re.findall(r"\w+", imported[1] or imported[3]):
                if name not in COMMON:
                    raise GrammarError(f"common.{name:.40} can't be imported. These can: {', '.join(COMMON)}.")
                self._bodies[imported[2] or name] = [f"/{COMMON[name]}/"]
        else:
            raise GrammarError(f"the line {line!r:.60} is no definition, %ignore or %import from common.")

    def unrolled(self) -> Regex:
        """Each pass builds on the one before, and so allows one more level of recursion."""
        order, start = self._in_order_of_use(), None
        for _ in range(MAX_DEPTH):
            before = dict(self._known)
            try:
                for name in order:
                    self._known[name] = self._regex_of(self._bodies[name], is_rule=not name.isupper())
            except _TooLargeError:
                if start:
                    break
                raise
            deeper = self._known["start"]
            if self._known == before or (start and deeper and len(deeper.text) > MAX_UNROLLED_CHARACTERS):
                break
            start = deeper
        if not start:
            raise GrammarError("no text follows it.")
        return start

    def _in_order_of_use(self) -> list[str]:
        """The names that are needed, each after those that it uses, unless it is part of a cycle."""
        order: list[str] = []
        seen: set[str] = set()
        stack = [("", iter([*self._bodies.keys() & {IGNORED}, "start"]))]
        while stack:
            name = next((each for each in stack[-1][1] if each.isidentifier() and each not in seen), None)
            if name is None:
                order.append(stack.pop()[0])
            elif name not in self._bodies:
                raise GrammarError(f"{name!r:.40} is not defined.")
            else:
                seen.add(name)
                stack.append((name, iter(self._bodies[name])))
        return order[:-1]

    def _regex_of(self, tokens: list[str], *, is_rule: bool) -> Regex | None:
        """In a rule, what the grammar ignores may follow each terminal."""
        padding = _repeated(self._known.get(IGNORED) if is_rule else None, "*")
        groups: list[tuple[str, list[list[Regex | None]]]] = [("", [[]])]  # each with its closer and alternatives
        for token in tokens:
            give_way()
            closer, alternatives = groups[-1]
            if token in ("(", "["):
                groups.append((")" if token == "(" else "]", [[]]))
            elif token == closer:
                group = _either(groups.pop()[1])
                groups[-1][1][-1].append(group if token == ")" else _repeated(group, "?"))
            elif token == "|":
                alternatives.append([])
            elif re.fullmatch(REPETITION, token) and alternatives[-1]:
                alternatives[-1].append(_repeated(alternatives[-1].pop(), token))
            elif token.isidentifier() and not token.isupper():
                alternatives[-1].append(self._known.get(token))
            else:
                terminal = self._known.get(token) if token.isidentifier() else _literal(token)
                alternatives[-1].append(_sequence([terminal, padding]))
            self._count(groups[-1][1][-1][-1:])
        if len(groups) > 1:
            raise GrammarError(f"a {groups[-1][0]!r} is missing.")
        return _either(groups[0][1])

    def _count(self, parts: list[Regex | None]) -> None:
        self._built_characters += sum(len(part.text) for part in parts if part)
        if self._built_characters > MAX_BUILT_CHARACTERS:
            raise _TooLargeError


def _tokens_of(body: str) -> list[str]:
    """Leaves out aliases, which only name the nodes of a parser's tree."""
    return [token for token in TOKEN.findall(body) if not token.startswith("->")]


def _with_loops(name: str, tokens: list[str]) -> list[str]:
    """Writes `a: a x | y a | z` as `a: (y)* (z) (x)*`, so that a list needs no unrolling."""
    alternatives: list[list[str]] = [[]]
    depth = 0
    for token in in_turns(tokens):
        depth += (token in ("(", "[")) - (token in (")", "]"))
        if token == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(token)
    before: list[str] = []
    middle: list[str] = []
    after: list[str] = []
    for each in alternatives:
        if each[:1] == [name] and not re.fullmatch(REPETITION, "".join(each[1:2])):
            after += ["|", *each[1:]]
        elif each[-1:] == [name]:
            before += ["|", *each[:-1]]
        else:
            middle += ["|", *each]
    if not (middle and (before or after)):
        return tokens
    before, after = (["(", *loop[1:], ")", "*"] if loop else [] for loop in (before, after))
    return [*before, "(", *middle[1:], ")", *after]


def _literal(token: str) -> Regex:
    if token.startswith("/") and len(token) > 1:
        regex, _, flags = token[1:].rpartition("/")
        return Regex(f"(?{flags}:{regex})", 1)
    texts = [decode(each) for each in re.findall(STRING, token)]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise GrammarError(f"{token!r:.40} is not Lark that can be read.")
    spelled = [re.sub(r"[^\w \x80-\U0010ffff]", lambda found: rf"\x{ord(found[0]):02x}", text) for text in texts]
    if len(texts) == 2:
        return Regex(f"[{'-'.join(spelled)}]")
    return Regex(f"(?i:{spelled[0]})", 1) if token.endswith("i") else Regex(spelled[0])


def _sequence(parts: list[Regex | None]) -> Regex | None:
    present = [part for part in parts if part is not None]
    return _joined(present, "") if len(present) == len(parts) else None


def _either(alternatives: Iterable[list[Regex | None]]) -> Regex | None:
    possible = [each for each in map(_sequence, alternatives) if each is not None]
    return _grouped(_joined(possible, "|")) if len(possible) > 1 else next(iter(possible), None)


def _repeated(part: Regex | None, repetition: str) -> Regex | None:
    suffix = re.sub(r"\s", "", repetition)
    suffix = f"{{{suffix[1:].replace('..', ',')}}}" if suffix.startswith("~") else suffix
    if part is None:
        return Regex("") if re.match(r"[?*]|\{0+\b", suffix) else None
    return _grouped(part, suffix)


def _joined(parts: list[Regex], separator: str) -> Regex:
    if sum(len(part.text) for part in parts) > MAX_CHARACTERS:
        raise _TooLargeError
    return Regex(separator.join(part.text for part in parts), max((part.depth for part in parts), default=0))


def _grouped(part: Regex, suffix: str = "") -> Regex:
    if part.depth >= MAX_DEPTH:
        raise _TooLargeError
    return Regex(f"(?:{part.text}){suffix}", part.depth + 1)
