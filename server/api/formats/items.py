"""The items of a response's output, each with the events that build it up in a client."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from headway.api.formats.base import new_id
from headway.api.wire import Deferred, Json


class Item(ABC):
    def __init__(self, id_prefix: str, index: int) -> None:
        self._id = new_id(id_prefix)
        self._index = index
        self._pieces: list[str] = []
        self._status = "in_progress"

    def opened(self) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": self._index, "item": self.to_json()}

    def extended(self, text: str) -> Json:
        self._pieces.append(text)
        return self._event("delta", delta=text)

    def closed(self, status: str) -> Iterator[Json]:
        self._status = status
        yield from self._closing_events()
        yield {"type": "response.output_item.done", "output_index": self._index, "item": self.to_json()}

    def to_json(self) -> Json:
        return {"id": self._id, "status": self._status, **self._fields()}

    @property
    def _text(self) -> str:
        return "".join(self._pieces)

    @property
    def _place(self) -> Json:
        return {"item_id": self._id, "output_index": self._index}

    @abstractmethod
    def _event(self, stage: str, **fields: object) -> Json: ...

    @abstractmethod
    def _closing_events(self) -> Iterator[Json]: ...

    @abstractmethod
    def _fields(self) -> Json: ...


class CallItem(Item):
    def __init__(self, index: int, name: str, call_id: str) -> None:
        super().__init__("fc_", index)
        self._name = name
        self._call_id = call_id

    def _event(self, stage: str, **fields: object) -> Json:
        return {"type": f"response.function_call_arguments.{stage}", **self._place, **fields}

    def _closing_events(self) -> Iterator[Json]:
        yield self._event("done", name=self._name, arguments=self._text)

    def _fields(self) -> Json:
        return {"type": "function_call", "call_id": self._call_id, "name": self._name, "arguments": self._text}


class TextItem(Item):
    """It has one content part."""

    part_type: str

    def opened(self) -> Iterator[Json]:
        yield from super().opened()
        yield self._part_event("added")

    def _event(self, stage: str, **fields: object) -> Json:
        return {"type": f"response.{self.part_type}.{stage}", **self._place, "content_index": 0, **fields}

    def _closing_events(self) -> Iterator[Json]:
        yield self._event("done", text=self._text)
        yield self._part_event("done")

    def _part_event(self, stage: str) -> Json:
        return {"type": f"response.content_part.{stage}", **self._place, "content_index": 0, "part": self._part()}

    def _part(self) -> Json:
        return {"type": self.part_type, "text": self._text}

    def _content(self) -> list[Json]:
        return [] if self._status == "in_progress" else [self._part()]


class ReasoningItem(TextItem):
    part_type = "reasoning_text"

    def __init__(self, index: int) -> None:
        super().__init__("rs_", index)

    def _fields(self) -> Json:
        return {"type": "reasoning", "summary": [], "content": self._content()}


class MessageItem(TextItem):
    part_type = "output_text"

    def __init__(self, index: int) -> None:
        super().__init__("msg_", index)
        self.logprobs: list[Deferred] = []

    def _event(self, stage: str, **fields: object) -> Json:
        return super()._event(stage, **fields, logprobs=self.logprobs if stage == "done" else [])

    def _part(self) -> Json:
        return super()._part() | {"annotations": [], "logprobs": list(self.logprobs)}

    def _fields(self) -> Json:
        return {"type": "message", "role": "assistant", "content": self._content()}
