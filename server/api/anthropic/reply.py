"""The content blocks of a reply, each with the deltas that build it up in a client."""

import contextlib
from abc import ABC, abstractmethod

from headway.api.chat.packed_reasoning import pack_reasoning
from headway.api.chat.parsing.json_values import decode, encode
from headway.api.generation.adapter import new_id
from headway.api.http.schema import check_plain_json
from headway.api.http.wire import Json

INVALID_INPUT_KEY = "INVALID_JSON"


class OutputBlock(ABC):
    """A block that holds its text back still sends empty deltas, by which clients know that the model is at work."""

    def __init__(self, *, is_held_back: bool = False) -> None:
        self._is_held_back = is_held_back
        self._pieces: list[str] = []

    def extended(self, text: str) -> Json:
        self._pieces.append(text)
        return self._delta("" if self._is_held_back else text)

    def last_deltas(self) -> list[Json]:
        return []

    @abstractmethod
    def empty(self) -> Json:
        """The block as a stream opens it."""

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def _delta(self, text: str) -> Json: ...

    @property
    def _text(self) -> str:
        return "".join(self._pieces)


class OutputTextBlock(OutputBlock):
    def empty(self) -> Json:
        return {"type": "text", "text": ""}

    def whole(self) -> Json:
        return {"type": "text", "text": self._text}

    def _delta(self, text: str) -> Json:
        return {"type": "text_delta", "text": text}


class OutputThinking(OutputBlock):
    """Reasoning. If that is held back, it travels in the signature."""

    def empty(self) -> Json:
        return {"type": "thinking", "thinking": "", "signature": ""}

    def whole(self) -> Json:
        shown, hidden = ("", self._text) if self._is_held_back else (self._text, "")
        return {"type": "thinking", "thinking": shown, "signature": pack_reasoning(hidden)}

    def last_deltas(self) -> list[Json]:
        return [{"type": "signature_delta", "signature": self.whole()["signature"]}]

    def _delta(self, text: str) -> Json:
        return {"type": "thinking_delta", "thinking": text}


class OutputToolUse(OutputBlock):
    """A call. If its input is held back, that goes out at the end as an object, whatever the model wrote."""

    def __init__(self, name: str, *, is_held_back: bool) -> None:
        super().__init__(is_held_back=is_held_back)
        self._identity = {"type": "tool_use", "id": new_id("toolu_"), "name": name}

    def empty(self) -> Json:
        return self._identity | {"input": {}}

    def whole(self) -> Json:
        return self._identity | {"input": self._input()}

    def last_deltas(self) -> list[Json]:
        return [self._delta(encode(self._input()))] if self._is_held_back else []

    def _delta(self, text: str) -> Json:
        return {"type": "input_json_delta", "partial_json": text}

    def _input(self) -> Json:
        """Broken arguments are quoted. An empty object in their place might pass the tool's check, and be run."""
        with contextlib.suppress(ValueError):
            if isinstance(value := check_plain_json(decode(self._text)), dict):
                return value
        return {INVALID_INPUT_KEY: self._text}
