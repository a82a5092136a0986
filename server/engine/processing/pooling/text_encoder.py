"""Tokenizes a pooling model's texts, with a short cut through BERT's tokenizer that gives the same ids."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import tokenizers
from tokenizers.models import WordPiece
from tokenizers.normalizers import BertNormalizer
from tokenizers.pre_tokenizers import BertPreTokenizer

from headway.engine.processing.tokenizer import Tokenizer
from headway.errors import InvalidRequestError, starting
from headway.text import well_formed

BERT_PARTS = BertNormalizer, BertPreTokenizer, WordPiece
MAX_CHARACTERS = 2**14  # unlike the library, the short cut holds the GIL
PLAIN_TEXT = re.compile(r"[\t\n\r -~]*")
PLAIN_TOKEN = re.compile(r"[!-~]+")
WORD = re.compile(r"[0-9A-Za-z]+|[!-~]")  # each punctuation mark is one


class Frames(NamedTuple):
    """The special tokens that a tokenizer puts around one text, and around and between two."""

    single: tuple[list[int], list[int]] = [], []
    pair: tuple[list[int], list[int], list[int]] = [], [], []
    first_type_between: int | None = None  # how many of those between have the first text's type, if there are types


class WordPieceShortCut(dict[str, Sequence[int]]):
    """BERT's tokenizer for plain ASCII, as a table of the words that are one token. The library splits any other.

    For a whole text, the library tracks where each character came from, which takes several times as long.
    """

    def __init__(self, backend: tokenizers.Tokenizer, *, lowercases: bool) -> None:
        self._model = backend.model
        self._lowercases = lowercases or backend.normalizer.lowercase
        self._added_token = re.compile("|".join(re.escape(each.lower()) for each in _added_tokens(backend)))
        vocabulary, longest = backend.get_vocab(with_added_tokens=False), self._model.max_input_chars_per_word
        super().__init__((word, (token_id,)) for word, token_id in vocabulary.items() if len(word) <= longest)

    def __missing__(self, word: str) -> Sequence[int]:
        return [token.id for token in self._model.tokenize(word)]

    @staticmethod
    def suits(backend: tokenizers.Tokenizer) -> bool:
        is_bert = tuple(map(type, (backend.normalizer, backend.pre_tokenizer, backend.model))) == BERT_PARTS
        return is_bert and all(map(PLAIN_TOKEN.fullmatch, _added_tokens(backend)))

    def encode(self, text: str) -> list[int] | None:
        """None for a text that needs the library."""
        if len(text) > MAX_CHARACTERS or not PLAIN_TEXT.fullmatch(text) or self._added_token.search(text.lower()):
            return None
        words = WORD.findall(text.lower() if self._lowercases else text)
        return list(itertools.chain.from_iterable(map(self.__getitem__, words)))


class TextEncoder:
    """Gives texts' tokens, and apart from them the `frames` of special ones. `lowercases` changes the tokenizer too."""

    def __init__(self, tokenizer: Tokenizer, *, lowercases: bool) -> None:
        self.piece = tokenizer.piece
        self.frames = Frames()
        self._backend = backend = tokenizer.backend
        self._short_cut: WordPieceShortCut | None = None
        if backend is None:
            return
        with starting("find the tokenizer's special tokens"):
            self.frames = _frames_of(backend, has_types=tokenizer.has_token_types)
        if WordPieceShortCut.suits(backend):
            self._short_cut = WordPieceShortCut(backend, lowercases=lowercases)
        if lowercases:  # as sentence-transformers does it, which spares the special tokens in a text
            own = [] if backend.normalizer is None else [backend.normalizer]
            backend.normalizer = tokenizers.normalizers.Sequence([tokenizers.normalizers.Lowercase(), *own])

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        if self._backend is None:
            raise InvalidRequestError("This model has no tokenizer, so its inputs must be lists of token ids.", "input")
        quick = list(map(self._short_cut.encode, texts)) if self._short_cut else [None] * len(texts)
        others = [well_formed(text) for text, token_ids in zip(texts, quick, strict=True) if token_ids is None]
        encodings = iter(self._backend.encode_batch_fast(others, add_special_tokens=False) if others else ())
        return [next(encodings).ids if token_ids is None else token_ids for token_ids in quick]


def _added_tokens(backend: tokenizers.Tokenizer) -> list[str]:
    return [each.content for each in backend.get_added_tokens_decoder().values()]


def _frames_of(backend: tokenizers.Tokenizer, *, has_types: bool) -> Frames:
    """Found by trying them on a text of one token."""
    text = backend.encode("a", add_special_tokens=False)
    text.truncate(1)
    single, pair = backend.post_process(text), backend.post_process(text, text)
    (only,), (first, second) = (
        [place for place, is_special in enumerate(each.special_tokens_mask) if not is_special]
        for each in (single, pair)
    )
    return Frames(
        (single.ids[:only], single.ids[only + 1 :]),
        (pair.ids[:first], pair.ids[first + 1 : second], pair.ids[second + 1 :]),
        pair.type_ids[first + 1 : second].count(0) if has_types and pair.type_ids[second] else None,
    )
