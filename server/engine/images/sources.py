"""Finds the images in a chat's messages, and turns each into the bytes of a file."""

import binascii
import io
import re
import threading
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote_to_bytes

from PIL import Image

from headway.engine.images.decoding import MAX_FILE_BYTES, BadImageError, as_shown, check_file_size, check_size, reading
from headway.errors import InvalidRequestError
from headway.turns import give_way

MAX_REQUEST_BYTES = 128 << 20  # of all its images' files
MAX_REQUEST_PIXELS = 2**31
TOO_MANY_IMAGES = "too_many_images"
BAD_IMAGE = "invalid_image"
PART_TYPES = ("image", "image_url", "image_pil")  # as in transformers, OpenAI's API and vLLM
SLICE_CHARACTERS = 2**16
MAX_HEADER_CHARACTERS = 1024  # of a data: URL, up to its comma
DATA_URL = re.compile(rf"\s{{0,{MAX_HEADER_CHARACTERS}}}data:", re.IGNORECASE)
URL_SAFE_LETTERS = bytes.maketrans(b"-_", b"+/")

Messages = Sequence[Mapping[str, Any]]

_loading = threading.Lock()  # requests may share one image, which Pillow reads when it is first used


@dataclass(eq=False)
class ImageInput:
    """An image in a request. A download, and then `read`, put its file in the place of its source."""

    source: object = field(repr=False)  # a URL, a file's bytes, or a Pillow image
    place: str  # in the request, as in messages[0].content[1]
    is_base64: bool = False  # then the text is no URL, but the file

    @property
    def remote_url(self) -> str | None:
        is_remote = isinstance(self.source, str) and not self.is_base64 and not DATA_URL.match(self.source)
        return str(self.source) if is_remote else None

    @property
    def size_bytes(self) -> int:
        """About that of its file, as far as that is here. It is never 0."""
        if isinstance(self.source, Image.Image):
            return min(1 + self.source.width * self.source.height, MAX_FILE_BYTES)
        length = len(self.source) if isinstance(self.source, Sized) else 0
        return 1 + (length * 3 // 4 if isinstance(self.source, str) else length)

    def read(self) -> bytes:
        match self.source:
            case bytes() as file:
                return file
            case bytearray() | memoryview() as buffer:
                file = bytes(buffer)
            case str() as text if not self.remote_url and text:
                file = _joined(_from_base64(_pieces(text, 0))) if self.is_base64 else _from_data_url(text)
            case Image.Image() as image:
                file = _as_png(image)
            case _:
                raise BadImageError("it must be a data: URL, the bytes of a file or a Pillow image")
        self.source = file
        return file

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except BadImageError as error:
            raise refusal(self.place, f"{error}.") from None


def refusal(place: str, reason: str) -> InvalidRequestError:
    """On these first words, Claude Code drops the image and goes on."""
    return InvalidRequestError(f"Could not process image in {place}: {reason}", place, BAD_IMAGE)


def is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in PART_TYPES


def images_in(messages: Messages) -> list[ImageInput]:
    return [_input_of(part, index, number) for index, number, part in _image_parts(messages)]


def with_inputs(messages: Messages) -> Messages:
    """Copies in which each image's part holds an `ImageInput`, so that its file is fetched and read only once."""
    contents: dict[int, list[Any]] = {}
    for index, number, part in _image_parts(messages):
        if index not in contents:
            contents[index] = list(messages[index]["content"])
        contents[index][number] = {"type": "image", "image": _input_of(part, index, number)}
    return [{**each, "content": contents[index]} if index in contents else each for index, each in enumerate(messages)]


def check_request_bytes(size_bytes: int) -> None:
    if size_bytes > MAX_REQUEST_BYTES:
        problem = f"The files of a request's images may have at most {MAX_REQUEST_BYTES >> 20} MiB together."
        raise InvalidRequestError(problem, "messages", TOO_MANY_IMAGES)


def _image_parts(messages: Messages) -> Iterator[tuple[int, int, Mapping[str, Any]]]:
    """Each with the index of its message, and its own. Whatever is malformed is left for the template to refuse."""
    for index, message in enumerate(messages if isinstance(messages, Sequence) else ()):
        if isinstance(message, dict | Mapping) and isinstance(content := message.get("content"), list | tuple):
            yield from ((index, number, part) for number, part in enumerate(content) if is_image(part))


def _input_of(part: Mapping[str, Any], index: int, number: int) -> ImageInput:
    source = part.get(part["type"], part.get("url"))
    if isinstance(source, ImageInput):
        return source
    source = source.get("url") if isinstance(source, Mapping) else source
    return ImageInput(source, f"messages[{index}].content[{number}]")


def _from_data_url(url: str) -> bytes:
    header, comma, _ = url[:MAX_HEADER_CHARACTERS].partition(",")
    if not comma:
        raise BadImageError("its URL must begin like data:image/png;base64,")
    pieces = _pieces(url, len(header) + 1)
    return _joined(_from_base64(pieces) if "base64" in header.lower() else pieces)


def _pieces(text: str, start: int) -> Iterator[bytes]:
    """The text from there on, with its percent escapes undone."""
    while start < len(text):
        give_way()
        end = start + SLICE_CHARACTERS
        if end < len(text) and (escape := text.find("%", end - 2, end)) >= 0:
            end = escape
        yield unquote_to_bytes(text[start:end].encode(errors="replace"))
        start = end


def _from_base64(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Takes either alphabet, line breaks, and any padding."""
    rest = b""
    try:
        for piece in pieces:
            letters = rest + piece.translate(URL_SAFE_LETTERS, b"= \t\r\n")
            whole = len(letters) // 4 * 4
            yield binascii.a2b_base64(letters[:whole], strict_mode=True)
            rest = letters[whole:]
        yield binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True)
    except binascii.Error:
        raise BadImageError("its data is not valid base64") from None


def _joined(pieces: Iterator[bytes]) -> bytes:
    kept, size_bytes = [], 0
    for piece in pieces:
        check_file_size(size_bytes := size_bytes + len(piece))
        kept.append(piece)
    return b"".join(kept)


def _as_png(image: Image.Image) -> bytes:
    check_size(*image.size)
    with reading():
        with _loading:
            image.load()
        shown, file = as_shown(image).copy(), io.BytesIO()
        shown.info = {}  # it is upright already
        shown.save(file, "PNG", compress_level=1)
    return file.getvalue()
