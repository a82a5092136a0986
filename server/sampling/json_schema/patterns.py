"""Translates JSON Schema's regexes, which are JavaScript's, into the dialect of Rust that llguidance reads."""

import re
import string

ESCAPE = (
    r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}"
    r"|\\[pPux]\{[\w=]{1,60}\}|\\c[A-Za-z]|\\k<\w{1,60}>|\\0[0-7]{0,2}|\\."
)
POSIX_CLASS = r"\[:\^?[a-z]{4,6}:\]"
TOKEN = re.compile(
    rf"{ESCAPE}|\[(?:{POSIX_CLASS}|\\.|[^\]\\])*+\]?|\(\?<?[=!]|\(\?P?<\w{{1,60}}>|\(\?>|\{{[0-9]+(?:,[0-9]*)?\}}|.",
    re.DOTALL,
)
CLASS_TOKEN = re.compile(rf"{ESCAPE}|{POSIX_CLASS}|.", re.DOTALL)
SET_OF_CHARACTERS = re.compile(rf"\\[dDsSwWpP].*|{POSIX_CLASS}")
BACKREFERENCE = re.compile(r"\\[1-9]|\\k<.*")
QUANTIFIER = re.compile(r"[*+?]|\{.+")
LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
ANCHORS = {"^": "^", "$": "$", r"\A": "^", r"\z": "$", r"\Z": "$"}
ANY_CHARACTER = r"[\s\S]"


def translations(pattern: str) -> list[str]:
    """The same regex, and then ever looser ones, without what llguidance has no means for."""
    tokens = TOKEN.findall(pattern)
    exact = [_translated(token) for token in tokens]
    loose = _without_assertions(exact)
    # llguidance takes anchors only at the ends.
    anchored = ["^(?:", *(token for token in loose if token not in ("^", "$")), ")$"]
    return list(dict.fromkeys(map("".join, (exact, loose, anchored))))


def none_of(texts: set[str]) -> str:
    """A regex for every string but these."""
    beginnings: dict[str, set[str]] = {"": set()}
    for text in texts:
        for length in range(len(text)):
            beginnings.setdefault(text[:length], set()).add(text[length])
        beginnings.setdefault(text, set())
    options = []
    for beginning, following in sorted(beginnings.items()):
        other = f"[^{_literal(''.join(sorted(following)))}]" if following else ANY_CHARACTER
        options.append(f"{_literal(beginning)}(?:{other}{ANY_CHARACTER}*){'' if beginning in texts else '?'}")
    return f"^(?:{'|'.join(options)})$"


def _translated(token: str) -> str:
    if token in ANCHORS:
        return ANCHORS[token]
    if token in (r"\b", r"\B") or token in LOOKAROUNDS or BACKREFERENCE.fullmatch(token):
        return token
    if token.startswith("(?"):
        return "(?:"  # a group's name plays no part
    if token.startswith("[") and token.endswith("]"):
        return _class(token[1:-1])
    return _escape(token) if token.startswith("\\") else _literal(token) if token in ("{", "}", "]") else token


def _class(inside: str) -> str:
    """Rust gives `[`, `&&`, `--` and `~~` a meaning in a class, and JavaScript doesn't."""
    if inside in ("", "^"):
        return ANY_CHARACTER if inside else r"[^\s\S]"
    tokens, members = CLASS_TOKEN.findall(inside.removeprefix("^"))[::-1], []
    while tokens:
        members.append(_member(first := tokens.pop()))
        if len(tokens) > 1 and tokens[-1] == "-" and not any(map(SET_OF_CHARACTERS.fullmatch, (first, tokens[-2]))):
            members += [tokens.pop(), _member(tokens.pop())]
    return f"[{'^' * inside.startswith('^')}{''.join(members)}]"


def _member(token: str) -> str:
    if token == r"\b":
        return _literal("\b")
    return _escape(token) if token.startswith("\\") else token if len(token) > 1 else _literal(token)


def _escape(token: str) -> str:
    kind, rest = token[1:2], token[2:]
    if kind == "u" and len(rest) == 10:
        return _literal(bytes.fromhex(rest.replace(r"\u", "")).decode("utf-16-be", "replace"))
    if kind == "0":
        return _literal(chr(int(kind + rest, 8)))
    if kind == "c" and rest:
        return _literal(chr(ord(rest) % 32))
    return token if rest or kind in "dDsSwWfnrtvpP" else _literal(kind)


def _literal(text: str) -> str:
    return "".join(rf"\x{ord(each):02x}" if each in string.punctuation or each < " " else each for each in text)


def _without_assertions(tokens: list[str]) -> list[str]:
    kept: list[str] = []
    depth, has_dropped = 0, False  # the depth of parentheses inside a lookaround
    for token in tokens:
        if depth or token in LOOKAROUNDS:
            depth += token.startswith("(") - (token == ")")
            has_dropped = True
        elif token in (r"\b", r"\B"):
            has_dropped = True
        elif not (has_dropped and QUANTIFIER.fullmatch(token)):
            kept.append(f"(?:{ANY_CHARACTER}*)" if BACKREFERENCE.fullmatch(token) else token)
            has_dropped = False
    return kept
