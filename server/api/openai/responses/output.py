"""The items of a response's output, each with the events that build it up in a client."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from headway.api.chat.packed_reasoning import pack_reasoning
from headway.api.chat.parsing.json_values import decode
from headway.api.http.schema import check_plain_json
from headway.api.http.wire import Deferred, Json
from headway.api.openai.responses.custom_input import InputReader
from headway.api.openai.responses.toolbox import Callee

RESPONSE_PREFIX = "resp_"
ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})[0-9a-f]+")


def item_id(prefix: str, response_id: str, number: int) -> str:
    """It names the response, so that a reference to the item can be followed without a table of items."""
    return f"{prefix}{response_id.removeprefix(RESPONSE_PREFIX)}{number:04x}"


def response_id_in(item_id: str) -> str | None:
    found = ITEM_ID.fullmatch(item_id)
    return RESPONSE_PREFIX + found[1] if found else None


class Place(NamedTuple):
    """Where an item stands in the output."""

    response_id: str
    output_index: int


class OutputItem(ABC):
    id_prefix: ClassVar[str]
    subject: ClassVar[str]  # of its events

    def __init__(self, place: Place) -> None:
        self._id = item_id(self.id_prefix, place.response_id, place.output_index)
        self._index = place.output_index
        self._place = {"item_id": self._id, "output_index": self._index}
        self._pieces: list[str] = []
        self._status = "in_progress"

    def opened(self) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": self._index, "item": self.to_json()}

    def extended(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return [self._event("delta", delta=text)] if text else []

    def closed(self, status: str) -> Iterator[Json]:
        self._status = status
        yield from self._closing_events()
        yield {"type": "response.output_item.done", "output_index": self._index, "item": self.to_json()}

    def to_json(self) -> Json:
        return {"id": self._id, "status": self._status, **self._fields()}

    @property
    def _text(self) -> str:
        return "".join(self._pieces)

    def _event(self, stage: str, **fields: object) -> Json:
        return {"type": f"response.{self.subject}.{stage}", **self._place, **fields}

    @abstractmethod
    def _closing_events(self) -> Iterator[Json]: ...

    @abstractmethod
    def _fields(self) -> Json: ...


class OutputCall(OutputItem):
    id_prefix = "fc_"
    subject = "function_call_arguments"

    def __init__(self, place: Place, callee: Callee, call_id: str) -> None:
        super().__init__(place)
        self._call_id = call_id
        self._names = {"name": callee.name} | ({"namespace": callee.namespace} if callee.namespace else {})

    def _closing_events(self) -> Iterator[Json]:
        yield self._event("done", name=self._names["name"], arguments=self._text)

    def _fields(self) -> Json:
        return {"type": "function_call", "call_id": self._call_id, **self._names, "arguments": self._text}


class OutputCustomCall(OutputCall):
    id_prefix = "ctc_"
    subject = "custom_tool_call_input"

    def __init__(self, place: Place, callee: Callee, call_id: str) -> None:
        super().__init__(place, callee, call_id)
        self._reader = InputReader()

    def extended(self, text: str) -> list[Json]:
        return super().extended(self._reader.feed(text))

    def _closing_events(self) -> Iterator[Json]:
        yield from super().extended(self._reader.finish())
        yield self._event("done", input=self._text)

    def _fields(self) -> Json:
        return {"type": "custom_tool_call", "call_id": self._call_id, **self._names, "input": self._text}


class OutputSearchCall(OutputCall):
    """Its arguments are an object and no text, so they come only with the finished item."""

    id_prefix = "tsc_"

    def extended(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return []

    def _closing_events(self) -> Iterator[Json]:
        yield from ()

    def _fields(self) -> Json:
        return {"type": "tool_search_call", "call_id": self._call_id, "execution": "client"} | self._arguments()

    def _arguments(self) -> Json:
        """Broken ones go out as text, so that the client can tell the model."""
        try:
            value = check_plain_json(decode(self._text or "{}"))
        except ValueError:
            value = None
        return {"arguments": value if isinstance(value, dict) else self._text}


CALLS = {"function": OutputCall, "custom": OutputCustomCall, "tool_search": OutputSearchCall}


class OutputText(OutputItem):
    """An item that has one content part."""

    def opened(self) -> Iterator[Json]:
        yield from super().opened()
        yield self._part_event("added")

    def _event(self, stage: str, **fields: object) -> Json:
        return super()._event(stage, content_index=0, **fields)

    def _closing_events(self) -> Iterator[Json]:
        yield self._event("done", text=self._text)
        yield self._part_event("done")

    def _part_event(self, stage: str) -> Json:
        return {"type": f"response.content_part.{stage}", **self._place, "content_index": 0, "part": self._part()}

    def _part(self) -> Json:
        return {"type": self.subject, "text": self._text}

    def _content(self) -> list[Json]:
        return [] if self._status == "in_progress" else [self._part()]


class OutputReasoning(OutputText):
    id_prefix = "rs_"
    subject = "reasoning_text"

    def __init__(self, place: Place, *, is_packed: bool) -> None:
        super().__init__(place)
        self._is_packed = is_packed

    def _fields(self) -> Json:
        packed = {"encrypted_content": pack_reasoning(self._text)} if self._is_packed and self._text else {}
        return {"type": "reasoning", "summary": [], "content": self._content(), **packed}


class OutputMessage(OutputText):
    id_prefix = "msg_"
    subject = "output_text"

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self.logprobs: list[Deferred] = []

    def _event(self, stage: str, **fields: object) -> Json:
        return super()._event(stage, **fields, logprobs=self.logprobs if stage == "done" else [])

    def _part(self) -> Json:
        return super()._part() | {"annotations": [], "logprobs": list(self.logprobs)}

    def _fields(self) -> Json:
        return {"type": "message", "role": "assistant", "content": self._content()}
