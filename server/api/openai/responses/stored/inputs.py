"""A response's input as the store has it, and the stored items that a new request refers to."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, TypeVar

from pydantic import TypeAdapter, ValidationError

from headway.api.chat.conversation import MAX_MESSAGES
from headway.api.http.bodies import MAX_BODY_BYTES, work_on_body
from headway.api.http.schema import check_plain_json
from headway.api.http.wire import Json, encode_json
from headway.api.openai.responses.items import InputItem, ItemReference
from headway.api.openai.responses.output import item_id, response_id_in
from headway.api.openai.responses.request import ResponsesRequest
from headway.errors import InvalidRequestError, NotFoundError
from headway.priority_executor import Standing
from headway.store import responses
from headway.store.database import Store
from headway.store.paging import StoredRow
from headway.store.response_tables import responses as table
from headway.turns import give_way, in_turns

INPUT_PREFIX = "in_"  # of the ids that we give to input items
MAX_LOADED_BYTES = 4 * MAX_BODY_BYTES  # an item comes with the rest of its response
MAX_REFERRED_RESPONSES = 2000

T = TypeVar("T")
_item_type: TypeAdapter[InputItem] = TypeAdapter(InputItem)


class ReferredItem(NamedTuple):
    item: InputItem
    size_bytes: int


def encode_items(items: Iterable[InputItem], response_id: str) -> bytes:
    """Each gets an id of its own if it has none, and the shape in which OpenAI's API lists it."""
    lines: dict[str, bytes] = {}
    for number, item in enumerate(in_turns(items)):
        fields = {"status": "completed"} | item.model_dump(by_alias=True, exclude_none=True)
        if not item.id or item.id in lines:
            fields["id"] = item_id(INPUT_PREFIX, response_id, number)
        try:
            lines[fields["id"]] = encode_json(check_plain_json(_as_listed(fields)))
        except ValueError as error:
            raise InvalidRequestError(f"input can't be stored: it {error}.", "input") from None
    return b"\n".join(lines.values())


def decode_items(stored: bytes) -> list[Json]:
    return [json.loads(line) for line in in_turns(stored.splitlines())]


def _as_listed(item: Json) -> Json:
    if item.setdefault("type", "message") != "message":
        return item
    parts = [{"type": "text", "text": item["content"]}] if isinstance(item["content"], str) else item["content"]
    kind: Json = {"type": "output_text", "annotations": []} if item["role"] == "assistant" else {"type": "input_text"}
    # A later turn has no use for logprobs, which are many times the size of their text.
    texts = (kind | {"text": part["text"]} if part["type"] in ("text", "output_text") else part for part in parts)
    return item | {"content": [{"detail": "auto"} | each if each["type"] == "input_image" else each for each in texts]}


class InputLoader:
    """Completes one request's input from the store."""

    def __init__(self, store: Store, owner: str, standing: Standing) -> None:
        self.loaded_bytes = 0
        self._store = store
        self._owner = owner
        self._standing = standing

    async def completed(self, body: ResponsesRequest) -> ResponsesRequest:
        """The same request, with the earlier conversation and with items in place of references."""
        earlier = await self._conversation_of(body.previous_response_id) if body.previous_response_id else []
        if len(earlier) + len(body.input) > MAX_MESSAGES:
            raise _too_long(f"{MAX_MESSAGES} items")
        referred = await self._items_with({item.id for item in body.input if isinstance(item, ItemReference)})
        # An item counts each time that it is named, since it is stored and rendered as often.
        if sum(referred[item.id].size_bytes for item in body.input if isinstance(item, ItemReference)) > MAX_BODY_BYTES:
            raise _too_long(f"{MAX_BODY_BYTES >> 20} MiB")
        own = [referred[item.id].item if isinstance(item, ItemReference) else item for item in body.input]
        return body.with_input(earlier, own)

    async def _conversation_of(self, id: str) -> list[InputItem]:
        try:
            record = await self._store.read(responses.find, id, self._owner, table.c.input_items, table.c.body)
        except NotFoundError as error:
            raise InvalidRequestError(str(error), "previous_response_id", "previous_response_not_found") from None
        if record.status not in ("completed", "incomplete"):
            state = "has not ended yet" if record.status in responses.UNFINISHED else "failed or was cancelled"
            raise InvalidRequestError(f"The previous response {state}.", "previous_response_id")
        if len(record.input_items) > MAX_BODY_BYTES:
            raise _too_long(f"{MAX_BODY_BYTES >> 20} MiB")
        return await self._read(record, lambda: _validated(decode_items(record.input_items) + _output_of(record)))

    async def _items_with(self, ids: set[str]) -> dict[str, ReferredItem]:
        sources = {(response_id_in(id), id.startswith(INPUT_PREFIX)) for id in ids}
        if len(sources) > MAX_REFERRED_RESPONSES:
            raise InvalidRequestError(f"input may refer to at most {MAX_REFERRED_RESPONSES} responses.", "input")
        found: dict[str, ReferredItem] = {}
        for response_id, is_input in sources:
            column = table.c.input_items if is_input else table.c.body
            try:
                record = await self._store.read(responses.find, response_id or "", self._owner, column)
            except NotFoundError:
                continue
            found |= await self._read(record, partial(_wanted_in, record, ids, is_input=is_input))
        if missing := ids - found.keys():
            raise NotFoundError(f"No stored item has the id {min(missing)!r:.100}.", "input", "item_not_found")
        return found

    async def _read(self, record: StoredRow, work: Callable[[], T]) -> T:
        size_bytes = sum(map(len, record))
        self.loaded_bytes += size_bytes
        if self.loaded_bytes > MAX_LOADED_BYTES:
            raise _too_long(f"{MAX_LOADED_BYTES >> 20} MiB with the responses that it refers to")
        try:
            return await work_on_body(size_bytes, work, self._standing)
        except ValidationError:  # a newer server that shares the store may know more kinds of item
            raise InvalidRequestError("This server can't read an item of the stored conversation.", "input") from None


def _output_of(record: StoredRow) -> list[Json]:
    return list(map(_as_listed, decode_response(record.body)["output"]))


def _wanted_in(record: StoredRow, ids: set[str], *, is_input: bool) -> dict[str, ReferredItem]:
    items = decode_items(record.input_items) if is_input else _output_of(record)
    wanted = (item for item in items if item["id"] in ids)
    return {item["id"]: ReferredItem(_item_type.validate_python(item), len(encode_json(item))) for item in wanted}


def _validated(items: list[Json]) -> list[InputItem]:
    return list(map(_item_type.validate_python, items))


def _too_long(limit: str) -> InvalidRequestError:
    return InvalidRequestError(f"A stored conversation may have at most {limit}.", "input", "context_length_exceeded")


def decode_response(body: bytes) -> Json:
    """The hook lets a thread give way in a large one."""

    def after_giving_way(members: Json) -> Json:
        give_way()
        return members

    response: Json = json.loads(body, object_hook=after_giving_way)
    return response
