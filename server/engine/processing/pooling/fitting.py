"""Tokenizes a pooling model's inputs as sentence-transformers does, and cuts or refuses those that are too long."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from headway.engine.processing.input_processor import MAX_TEXT_CHARACTERS, TOO_LONG
from headway.engine.processing.pooling.params import WHOLE_CONTEXT, PoolingParams
from headway.engine.processing.pooling.text_encoder import TextEncoder
from headway.errors import InvalidRequestError
from headway.turns import give_way

GROUP_CHARACTERS = 4096  # for one call into the tokenizer: a millisecond or two
CHARACTERS_PER_TOKEN = 8  # more than most texts have
MAX_COUNTED_TOKENS = MAX_TEXT_CHARACTERS // CHARACTERS_PER_TOKEN
MARGIN_TOKENS = 128  # cutting a text changes no token that lies so far back. A word has at most 100 WordPieces


class Place(NamedTuple):
    """Where an input stands in its request, for an error to name it."""

    param: str
    number: int

    def __str__(self) -> str:
        return f"{self.param}[{self.number}]"


class Fitted(NamedTuple):
    token_ids: list[int]
    second_segment: int = 0


class InputFitter:
    """Makes one request's inputs fit the model."""

    def __init__(self, encoder: TextEncoder, params: PoolingParams, max_model_len: int, vocab_size: int) -> None:
        self._encoder = encoder
        self._vocab_size = vocab_size
        self._adds_special_tokens = params.add_special_tokens
        keep = params.truncate_prompt_tokens
        self._truncates = keep is not None
        self._max_tokens = max_model_len if keep is None or keep == WHOLE_CONTEXT else min(keep, max_model_len)

    def tokenize(
        self, param: str, texts: Sequence[str], most: int | None, prompt: str = "", *, counts_to: int = 0
    ) -> Iterator[list[int]]:
        """The first `most` tokens of the prompt and each text, without special ones.

        A long text is read only a little beyond the context, or if it will be cut, beyond `counts_to` tokens.
        """
        wanted = max(self._max_tokens, counts_to if self._truncates else 0)
        enough = min(wanted, most or wanted) + MARGIN_TOKENS
        characters = min(enough * CHARACTERS_PER_TOKEN, MAX_TEXT_CHARACTERS)
        groups = _in_groups(prompt + text[:characters] for text in texts)
        for number, token_ids in enumerate(each for group in groups for each in self._encoder.encode_all(group)):
            if len(texts[number]) > characters and len(token_ids) < enough:
                token_ids = self._read_on(prompt + texts[number], characters, enough, Place(param, number))
            yield token_ids[:most] if most else token_ids

    def text(self, token_ids: list[int], place: Place) -> Fitted:
        """The input for one text's tokens."""
        before, after = self._encoder.frames.single if self._adds_special_tokens else ([], [])
        room = self._room_for(len(token_ids), len(before) + len(after), place)
        return Fitted(self._checked([*before, *token_ids[:room], *after], place))

    def pair(self, first: list[int], second: list[int], place: Place) -> Fitted:
        """The input for two texts' tokens. The longer text is cut first, and keeps the odd token if both are cut."""
        frames = self._encoder.frames
        before, between, after = frames.pair if self._adds_special_tokens else ([], [], [])
        room = self._room_for(len(first) + len(second), len(before) + len(between) + len(after), place, is_pair=True)
        half = (room + (len(first) > len(second))) // 2
        first = first[: max(half, room - len(second))]
        token_ids = [*before, *first, *between, *second[: room - len(first)], *after]
        has_types = frames.first_type_between is not None
        second_segment = len(before) + len(first) + len(between[: frames.first_type_between]) if has_types else 0
        return Fitted(self._checked(token_ids, place), second_segment)

    def token_ids(self, given: Sequence[int], place: Place) -> Fitted:
        """The input for a client's own ids. They get no special tokens, but keep those at their end if they are cut."""
        token_ids = list(given[: self._max_tokens])
        if not all(type(each) is int and 0 <= each < self._vocab_size for each in token_ids):
            raise self._foreign_id(token_ids, place)
        if len(given) > self._max_tokens:
            _, after = self._encoder.frames.single
            ending = after if list(given[len(given) - len(after) :]) == after else []
            token_ids[self._room_for(len(given) - len(ending), len(ending), place, is_whole=True) :] = ending
        return Fitted(self._checked(token_ids, place))

    def _read_on(self, text: str, characters: int, enough: int, place: Place) -> list[int]:
        while characters < MAX_TEXT_CHARACTERS:
            give_way()
            characters = min(4 * characters, MAX_TEXT_CHARACTERS)
            (token_ids,) = self._encoder.encode_all([text[:characters]])
            if characters >= len(text) or len(token_ids) >= enough:
                return token_ids
        problem = f"At most {MAX_TEXT_CHARACTERS} characters of a text are tokenized, but {place} has {len(text)}."
        raise InvalidRequestError(problem, place.param)

    def _room_for(
        self, tokens: int, special_tokens: int, place: Place, *, is_pair: bool = False, is_whole: bool = False
    ) -> int:
        """How many tokens fit beside the special ones. Refuses an input that has more, unless it may be cut."""
        room = self._max_tokens - special_tokens
        if self._truncates and room < 1 + is_pair:
            least = special_tokens + 1 + is_pair
            problem = f"truncate_prompt_tokens must be at least {least} here, since {special_tokens} are special ones."
            raise InvalidRequestError(problem, "truncate_prompt_tokens")
        if tokens > room and not self._truncates:
            is_exact = is_whole or tokens < self._max_tokens + MARGIN_TOKENS
            raise InvalidRequestError(
                f"This model's maximum context length is {self._max_tokens} tokens. However, {place}"
                f"{' with its query' * is_pair} has {'' if is_exact else 'at least '}{tokens + special_tokens} "
                "tokens. Shorten it, or set truncate_prompt_tokens to -1 to keep its start.",
                place.param,
                TOO_LONG,
            )
        return room

    def _checked(self, token_ids: list[int], place: Place) -> list[int]:
        if not token_ids:
            raise InvalidRequestError(f"{place} is empty: it has no tokens.", place.param)
        if (highest := max(token_ids)) >= self._vocab_size:
            problem = f"{place} holds the token {self._encoder.piece(highest)!r:.80}, which only the tokenizer has."
            raise InvalidRequestError(f"{problem} The model has no embedding for it.", place.param)
        return token_ids

    def _foreign_id(self, token_ids: list[int], place: Place) -> InvalidRequestError:
        foreign = next(each for each in token_ids if type(each) is not int or not 0 <= each < self._vocab_size)
        return InvalidRequestError(
            f"{place} holds {foreign!r:.40}, but this model's token ids are ints from 0 to {self._vocab_size - 1}. "
            "LangChain's OpenAIEmbeddings sends tiktoken's ids, which are another vocabulary's: give it "
            "check_embedding_ctx_length=False, so that it sends text.",
            place.param,
        )


def _in_groups(texts: Iterable[str]) -> Iterator[list[str]]:
    """Gives way between the groups."""
    group: list[str] = []
    characters = 0
    for text in texts:
        group.append(text)
        characters += len(text) + 50  # even an empty one is work
        if characters >= GROUP_CHARACTERS:
            yield group
            give_way()
            group, characters = [], 0
    if group:
        yield group
