"""Makes the prompt of a chat that has images: checks them, renders it, and finds their places among its tokens."""

import hashlib
import itertools
import re
import secrets
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from headway.engine.config import EngineConfig
from headway.engine.images import decoding, sources
from headway.engine.images.families import Layout
from headway.engine.images.processor import ImageProcessor
from headway.engine.images.sources import TOO_MANY_IMAGES, ImageInput
from headway.engine.process.messages import PromptImage
from headway.engine.processing.chat_template import Chat
from headway.engine.processing.tokenizer import Tokenizer
from headway.errors import InvalidRequestError
from headway.scheduling.plan import ImageSpan
from headway.turns import expect, give_way, in_turns

MAX_REMEMBERED_IMAGES = 2**16  # about 15 MB
MAX_S_PER_PIXEL = 5e-8  # of decoding
HASHED_BYTES = 2**19  # a millisecond or so
# Where a user's text spells a token such as <image>, this goes inside it. The prompt is later split there, and its
# pieces are tokenized apart, so the text stays text. Digits survive whatever a template does to a text.
SPLIT = str(secrets.randbits(96))
# Whose messages the template gets as parts: first everyone's, then only users', then nobody's. In the other messages,
# an image's tokens are written into the text.
ROLES_WITH_PARTS = (None, ("user",), ())


class CheckedImage(NamedTuple):
    key: bytes
    file: bytes
    layout: Layout


class ImagePrompts:
    """The steps of a prompt with images, for the `InputProcessor`. It is safe to call from several threads."""

    def __init__(self, config: EngineConfig, folder: Path, tokenizer: Tokenizer) -> None:
        self._family = ImageProcessor(folder, config.mm_processor_kwargs).family
        self._tokenizer = tokenizer
        self._max_images = config.max_images
        self._hosts = config.allowed_media_domains
        named = tokenizer.settings() if tokenizer.added_tokens else {}
        self._tokens = {name: named.get(name) or usual for name, usual in self._family.tokens.items()}
        self._marker, self._placeholder = self._tokens[self._family.marker], self._tokens["image_token"]
        self._spelled_token = re.compile("|".join(map(re.escape, self._tokens.values())))
        self._sizes: OrderedDict[bytes, decoding.Size] = OrderedDict()  # by key, of files that have proved whole
        import_module("headway.engine.images.downloads")  # now, or `download` would import it on the event loop

    @property
    def missing_token(self) -> str | None:
        """A token that images need and the tokenizer lacks, as when --tokenizer names another model's."""
        return next(
            (each for each in (self._marker, self._placeholder) if each not in self._tokenizer.added_tokens), None
        )

    async def download(self, images: Sequence[ImageInput], on_bytes: Callable[[int], None]) -> None:
        from headway.engine.images.downloads import Downloads  # a model without images needs no aiohttp

        if remote := [image for image in images if image.remote_url]:
            self._check_number(remote)
            await Downloads(self._hosts, on_bytes).fetch(remote)

    def check(self, images: Sequence[ImageInput], cache_scope: bytes | None) -> list[CheckedImage]:
        """All limits are checked before any image is decoded. Within a scope, each file is decoded only once."""
        self._check_number(images)
        size_bytes = pixels = 0
        for image in images:
            with image.blamed():
                sources.check_request_bytes(size_bytes := size_bytes + len(image.read()))
                pixels += decoding.stored_pixels(image.read())
        if pixels > sources.MAX_REQUEST_PIXELS:
            problem = f"A request's images may have {sources.MAX_REQUEST_PIXELS:,} pixels together, not {pixels:,}."
            raise InvalidRequestError(problem, "messages", TOO_MANY_IMAGES)
        return [self._checked(image, cache_scope, pixels * MAX_S_PER_PIXEL) for image in images]

    def render(self, chat: Chat) -> str:
        """The template's text, with one marker for each image. Many templates have none outside a user's message."""
        count, refusal = len(sources.images_in(chat.messages)), None
        chat = replace(chat, tools=self._escaped(chat.tools), template_kwargs=self._escaped(chat.template_kwargs))
        for roles in ROLES_WITH_PARTS:
            messages = [self._for_template(message, roles) for message in chat.messages]
            try:
                text = self._tokenizer.render_chat(replace(chat, messages=messages))
            except InvalidRequestError as error:
                if error.code:  # a limit, which no other form would meet
                    raise
                refusal = refusal or error
            else:
                if text.count(self._marker) == count:
                    return text
        raise refusal or InvalidRequestError("The chat template doesn't show each of the images once.", "messages")

    def expand(self, rendered: str, images: Sequence[CheckedImage]) -> str:
        """Puts all of each image's tokens in the place of its marker."""
        first, *others = rendered.split(self._marker)
        return first + "".join(image.layout.text + text for image, text in zip(images, others, strict=True))

    def encode(self, expanded: str, *, add_special_tokens: bool, cache_scope: bytes | None) -> list[int]:
        first, *others = expanded.split(SPLIT)
        token_ids = self._tokenizer.encode(first, add_special_tokens=add_special_tokens, cache_scope=cache_scope)
        for text in others:
            token_ids += self._tokenizer.encode(text, add_special_tokens=False, cache_scope=cache_scope)
        return token_ids

    def place(
        self, token_ids: list[int], images: Sequence[CheckedImage], keep: int | None
    ) -> tuple[list[int], tuple[PromptImage, ...]]:
        """At most the last `keep` tokens, and the images among them. One that would be cut goes whole.

        It works from the end, since the start of a text that is far too long was never tokenized.
        """
        placeholder_id = self._tokenizer.added_tokens[self._placeholder]
        positions = [position for position, each in enumerate(in_turns(token_ids, 4096)) if each == placeholder_id]
        cut = max(0, len(token_ids) - keep) if keep else 0
        kept: list[tuple[CheckedImage, list[int]]] = []
        for image in reversed(images):
            count = image.layout.text.count(self._placeholder)
            own, positions[-count:] = positions[-count:], []
            if cut and (len(own) < count or own[0] - self._family.opening_tokens < cut):
                cut = max(cut, own[-1] + 2) if own else cut  # one token closes every family's image
                break
            if len(own) < count:
                raise InvalidRequestError(f"The tokenizer doesn't keep {self._placeholder} as one token.", "messages")
            kept.append((image, own))
        placed = (
            PromptImage(ImageSpan(image.key, _runs(own, cut), image.layout.grid), image.file)
            for image, own in reversed(kept)
        )
        return token_ids[cut:], tuple(placed)

    def _check_number(self, images: Sequence[ImageInput]) -> None:
        if len(images) > self._max_images:
            raise InvalidRequestError(
                f"A request may have at most {self._max_images} images (--limit-mm-per-prompt), not {len(images)}.",
                "messages",
                TOO_MANY_IMAGES,
            )

    def _checked(self, image: ImageInput, cache_scope: bytes | None, expected_s: float) -> CheckedImage:
        """Another thread may evict any of `_sizes` at any time."""
        with image.blamed():
            file = image.read()
            key = _key_of(file, cache_scope) if cache_scope else b""
            if not (size := self._sizes.pop(key, None)):
                expect(expected_s)  # else many requests would decode side by side, each with its pixels in memory
                size = decoding.checked_size(file)
            if key:
                self._sizes[key] = size
            if len(self._sizes) > MAX_REMEMBERED_IMAGES:
                self._sizes.popitem(last=False)
            return CheckedImage(key, file, self._family.layout(size, self._tokens))

    def _for_template(self, message: Any, roles_with_parts: Sequence[str] | None) -> Any:
        if not sources.images_in([message]):
            return self._escaped(message)
        parts = [{"type": "image"} if sources.is_image(part) else self._escaped(part) for part in message["content"]]
        fields = self._escaped({**message, "content": None})
        if roles_with_parts is None or message.get("role") in roles_with_parts:
            return fields | {"content": parts}
        spelling = self._family.spelling.format_map(self._tokens)
        return fields | {"content": "".join(spelling if sources.is_image(part) else _text_of(part) for part in parts)}

    def _escaped(self, value: Any) -> Any:
        match value:
            case str():
                return self._spelled_token.sub(lambda token: token[0][0] + SPLIT + token[0][1:], value)
            case Mapping():
                give_way()
                return {self._escaped(key): self._escaped(each) for key, each in in_turns(value.items())}
            case list() | tuple():
                return list(map(self._escaped, in_turns(value)))
        return value


def _text_of(part: object) -> str:
    return str(part.get("text", "") if isinstance(part, Mapping) else part)


def _key_of(file: bytes, cache_scope: bytes) -> bytes:
    digest = hashlib.sha256(cache_scope)
    for start in range(0, len(file), HASHED_BYTES):
        give_way()
        digest.update(memoryview(file)[start : start + HASHED_BYTES])
    return digest.digest()


def _runs(positions: list[int], origin: int) -> tuple[tuple[int, int], ...]:
    give_way()
    gaps = [(before + 1, after) for before, after in itertools.pairwise(positions) if after > before + 1]
    edges = [each - origin for each in (positions[0], *itertools.chain.from_iterable(gaps), positions[-1] + 1)]
    return tuple(zip(edges[::2], edges[1::2], strict=True))
