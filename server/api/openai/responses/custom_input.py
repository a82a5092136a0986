"""Reads a custom tool's input out of the JSON arguments that the model writes for it, while they arrive."""

import re

from headway.api.chat.parsing.json_values import decode
from headway.api.openai.responses.toolbox import INPUT
from headway.text import well_formed

OPENING = re.compile(rf'\s*\{{\s*"{INPUT}"\s*:\s*"')
MAX_OPENING_CHARACTERS = 100
HEX = "[0-9a-fA-F]"
FIRST_HALF = rf"\\u[dD][89abAB]{HEX}{{2}}"  # of a surrogate pair
PIECE = re.compile(rf'(?P<escape>(?:{FIRST_HALF})?\\u{HEX}{{4}}|\\["\\/bfnrt])|[^"\\]+|\\')
UNFINISHED_ESCAPE = re.compile(rf"(?:{FIRST_HALF})?(?:\\(?:u{HEX}{{0,3}})?)?")


class InputReader:
    """Hands on the text of `{"input": "…"}` piece by piece. Arguments of any other shape are read at their end."""

    def __init__(self) -> None:
        self._held: list[str] = []
        self._characters = 0
        self._is_in_string = False
        self._is_done = False

    def feed(self, arguments: str) -> str:
        if self._is_done:
            return ""
        self._held.append(arguments)
        may_open, self._characters = self._characters < MAX_OPENING_CHARACTERS, self._characters + len(arguments)
        if may_open and not self._is_in_string and (opening := OPENING.match(held := "".join(self._held))):
            self._held, self._is_in_string = [held[opening.end() :]], True
        return self._unescaped() if self._is_in_string else ""

    def finish(self) -> str:
        """A model that chose another key, or no JSON at all, still meant its text as the input."""
        if self._is_in_string:
            return ""
        members = decode(arguments := "".join(self._held))
        values = [members[INPUT]] if isinstance(members, dict) and INPUT in members else _values_of(members)
        return well_formed(values[0]) if len(values) == 1 and isinstance(values[0], str) else arguments

    def _unescaped(self) -> str:
        """It takes raw line breaks and unknown escapes as they are, since models write both."""
        held, at, texts = "".join(self._held), 0, []
        while not UNFINISHED_ESCAPE.fullmatch(held, at):
            if not (piece := PIECE.match(held, at)):
                self._is_done = True  # at the closing quote
                break
            texts.append(decode(f'"{piece[0]}"') if piece["escape"] else piece[0])
            at = piece.end()
        self._held = [held[at:]]
        return well_formed("".join(texts))


def _values_of(members: object) -> list[object]:
    return list(members.values()) if isinstance(members, dict) else []
