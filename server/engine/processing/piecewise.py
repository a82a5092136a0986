"""Tokenizes a long text in pieces, since nothing can interrupt a call into the tokenizer. The ids are the same.

A conversation's next turn is cut at the same places as its last, so only its new pieces have to be tokenized.
"""

import hashlib
import json
import re
from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import tokenizers

from headway.turns import give_way

PIECE_CHARACTERS = 4096  # a few milliseconds
CONTEXT_CHARACTERS = 32
END_OF_A_WORD = re.compile(r"\w(?=\W)")
CUTS_TRIED = 4  # for each piece
# What these do at the end of a word depends only on the text nearby.
LOCAL_STEPS = {"Sequence", "NFC", "ByteLevel", "Split", "Digits", "Punctuation"}
SENTENCEPIECE_STEPS = {"Sequence", "Prepend", "Replace", "Metaspace", "Split"}
SENTENCEPIECE_SPACE = "\u2581"
MAX_REMEMBERED_PIECES, MAX_REMEMBERED_PIECE_TOKENS = 4096, 8192  # usually about 4 million tokens, in 16 MB


class PiecewiseEncoder:
    """Cuts a text only where no token can reach across. A tokenizer of an unknown kind gets its text whole.

    A byte-level tokenizer's pre-tokenizer says where that is. SentencePiece's kind may merge across words, but not
    between two characters that are neighbours in none of its tokens.
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = (len(token.content) for token in tokenizer.get_added_tokens_decoder().values())
        self._context = CONTEXT_CHARACTERS + max(added, default=0)
        steps = {*_steps_of(tokenizer.normalizer), *_steps_of(tokenizer.pre_tokenizer)}
        self._is_sentencepiece = isinstance(tokenizer.model, tokenizers.models.BPE) and steps <= SENTENCEPIECE_STEPS
        is_byte_level = "ByteLevel" in steps and steps <= LOCAL_STEPS
        self._frame = self._special_tokens() if is_byte_level or self._is_sentencepiece else None
        self._joined_pairs = _pairs_across_word_ends(tokenizer) if self._is_sentencepiece else set()
        self._remembered: OrderedDict[tuple[bytes, bool, bytes], Sequence[int]] = OrderedDict()

    def encode(self, text: str, *, add_special_tokens: bool, cache_scope: bytes | None = None) -> list[int]:
        """Pieces are remembered only within a `cache_scope`, since the time taken tells what was sent before."""
        give_way()
        if not self._frame or len(text) <= PIECE_CHARACTERS:
            return self._whole(text, add_special_tokens=add_special_tokens)
        before, after = self._frame if add_special_tokens else ([], [])
        token_ids = list(before)
        for piece in self._pieces(text):
            token_ids += self._recall(*piece, cache_scope) if cache_scope else self._after(*piece)
        token_ids += after
        return token_ids

    def _pieces(self, text: str) -> Iterator[tuple[str, str]]:
        """Each comes with the character before it, if there is one."""
        start = 0
        for near in range(PIECE_CHARACTERS, len(text), PIECE_CHARACTERS):
            ends = END_OF_A_WORD.finditer(text, near, near + PIECE_CHARACTERS)
            cuts = (match.end() for match, _ in zip(ends, range(CUTS_TRIED), strict=False))
            if cut := next((each for each in cuts if self._may_cut(text, each)), None):
                yield text[max(start - 1, 0) : start], text[start:cut]
                start = cut
            give_way()
        yield text[max(start - 1, 0) : start], text[start:]

    def _may_cut(self, text: str, at: int) -> bool:
        """The last test finds what the others can't see: an added token, or a space that is put before each text."""
        left, right = text[max(at - self._context, 0) : at], text[at : at + self._context]
        if self._is_sentencepiece:
            is_boundary = left[-1] + right[0].replace(" ", SENTENCEPIECE_SPACE) not in self._joined_pairs
        else:
            words = self._tokenizer.pre_tokenizer.pre_tokenize_str(left + right)
            is_boundary = any(start == len(left) for _, (start, _) in words)
        return is_boundary and self._whole(left) + self._after(left[-1], right) == self._whole(left + right)

    def _after(self, character: str, piece: str) -> list[int]:
        """SentencePiece's kind treats a text's start in its own way, so the character takes that place."""
        if not (character and self._is_sentencepiece):
            return self._whole(piece)
        return self._whole(character + piece)[len(self._whole(character)) :]

    def _recall(self, character: str, piece: str, cache_scope: bytes) -> Sequence[int]:
        """Several threads may be here at once, so it relies on no entry's staying."""
        key = cache_scope, bool(character), hashlib.sha256((character + piece).encode()).digest()
        token_ids = self._remembered.pop(key, None) or array("I", self._after(character, piece))
        if len(token_ids) <= MAX_REMEMBERED_PIECE_TOKENS:
            self._remembered[key] = token_ids
        if len(self._remembered) > MAX_REMEMBERED_PIECES:
            self._remembered.popitem(last=False)
        return token_ids

    def _special_tokens(self) -> tuple[list[int], list[int]] | None:
        """The ids that `add_special_tokens` puts before and after a text, if that is all that it does."""
        encoding = self._tokenizer.encode("a", add_special_tokens=True)
        own = [place for place, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        if not own or encoding.ids[own[0] : own[-1] + 1] != self._whole("a"):
            return None
        return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]

    def _whole(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        # The batch call, because only that one releases the GIL.
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        token_ids: list[int] = encoding.ids
        return token_ids


def _pairs_across_word_ends(tokenizer: tokenizers.Tokenizer) -> set[str]:
    """The ends of words that lie inside some token, each as the two characters that meet there."""
    vocabulary = "_".join(tokenizer.get_vocab()).replace(" ", SENTENCEPIECE_SPACE)
    return set(re.findall(r"\w\W", vocabulary))


def _steps_of(part: Any) -> Iterator[str]:
    """The types in a normalizer or a pre-tokenizer."""
    try:
        pending = [] if part is None else [json.loads(part.__getstate__())]
    except Exception:  # one that is written in Python can't be serialised
        pending = [{"type": "Custom"}]
    for step in pending:
        pending += step.get("normalizers", []) + step.get("pretokenizers", [])
        yield step["type"]
