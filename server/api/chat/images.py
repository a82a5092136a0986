"""Images in a conversation. Its messages hold only text, so each image is a mark there until the template gets it.

So whatever merges, quotes or drops messages takes their images along, and needn't know of them.
"""

import re
import secrets
from collections.abc import Mapping, Sequence

from headway.api.chat.formats.turn_format import Message
from headway.engine.images.sources import ImageInput, refusal
from headway.turns import in_turns

NO_IMAGES = "This model takes no images."
# In place of what a tool returned. A model that is told the second may well take images.
IMAGE_NOTE = "[The image was left out, because this model reads only text.]"
MEDIA_NOTE = "[The {} was left out, because this model can't read it.]"
# Parts are joined with line breaks. It takes those beside a mark too, since transformers puts none around an image.
MARK = re.compile(r"\n?(<image [0-9a-f]{32}>)\n?")


def new_mark() -> str:
    """No user can guess it, and none gets to see it."""
    return f"<image {secrets.token_hex(16)}>"


class Attachments:
    """Collects the images of one request. If the model takes none, it refuses them or leaves them out."""

    def __init__(self, why_no_images: str | None) -> None:
        self.images: dict[str, ImageInput] = {}  # by their marks
        self._why_no_images = why_no_images
        self._left_out: set[str] = set()

    def add(self, mark: str, image: ImageInput, role: str, *, is_result: bool = False) -> None:
        """An image without a source is one that only another provider has. `is_result` says that a tool returned it."""
        if self._why_no_images and is_result:  # a refusal would end the agent's conversation for good
            self._left_out.add(mark)
        elif self._why_no_images:
            raise refusal(image.place, f"{self._why_no_images} Send only text parts.")
        elif role == "assistant":
            raise refusal(image.place, "an assistant's message can't have images.")
        elif not image.source:
            raise refusal(image.place, "it needs its data or its URL. The id of an uploaded file is not supported.")
        else:
            self.images[mark] = image

    def with_notes(self, messages: list[Message]) -> list[Message]:
        """Tells the model of the images that were left out."""

        def note(found: re.Match[str]) -> str:
            return found[0].replace(found[1], IMAGE_NOTE) if found[1] in self._left_out else found[0]

        if not self._left_out:
            return messages
        return [message | {"content": MARK.sub(note, message["content"])} for message in in_turns(messages)]


def with_image_parts(messages: Sequence[Message], images: Mapping[str, ImageInput]) -> list[Message]:
    """A message with marks gets a list of parts for its content, as transformers' templates expect."""
    return [_with_parts(message, images) for message in in_turns(messages)] if images else list(messages)


def _with_parts(message: Message, images: Mapping[str, ImageInput]) -> Message:
    if not isinstance(text := message["content"], str):
        return message
    parts: list[Message] = []
    start = 0
    for found in in_turns(MARK.finditer(text)):
        if found[1] in images:
            parts += [*_text_parts(text[start : found.start()]), {"type": "image", "image": images[found[1]]}]
            start = found.end()
    return message | {"content": parts + _text_parts(text[start:])} if parts else message


def _text_parts(text: str) -> list[Message]:
    return [{"type": "text", "text": text}] if text else []
