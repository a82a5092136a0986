"""Turns a request's tokens into text, as they come."""

import codecs
from collections.abc import Collection, Sequence

from headway.engine.processing.tokenizer import Tokenizer

CONTINUATION_BYTES = range(0x80, 0xC0)
MAX_DECOMPOSITION = 4  # how many characters Unicode's normal forms may merge into one


class Detokenizer:
    """Holds back the start of a character until the rest of it arrives."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], *, skip_special: bool = True, markers: Collection[int] = ()
    ) -> None:
        """`markers` are special tokens that are never skipped, because a parser reads them."""
        self._tokenizer = tokenizer
        self._skip_special = skip_special
        self._markers = markers
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self.length = 0  # of the text so far
        for token_id in prompt[-3:]:  # a prompt of token ids may end inside a character
            self.add(token_id)
        self.length = 0
        self.span = 0, 0  # the characters that the last token has a share in

    def add(self, token_id: int) -> str:
        is_skipped = self._skip_special and self._tokenizer.is_special(token_id) and token_id not in self._markers
        if not (token_bytes := b"" if is_skipped else self._tokenizer.token_bytes(token_id)):
            self.span = self.length, self.length
            return ""
        # A character that is broken off becomes U+FFFD, ahead of this token's own text.
        start = self.length + (self._is_inside_character and token_bytes[0] not in CONTINUATION_BYTES)
        text = self._utf8.decode(token_bytes)
        self.length += len(text)
        self.span = start, self.length + self._is_inside_character
        return text

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)

    @property
    def _is_inside_character(self) -> bool:
        return bool(self._utf8.getstate()[0])


def spans_in(text: str, token_ids: Sequence[int], tokenizer: Tokenizer) -> list[tuple[int, int]]:
    """Where each token starts and ends in the text that it came from.

    The tokens needn't spell that text. Tokenizers add BOS or a leading space, drop characters that their vocabulary
    lacks, and normalise others.
    """
    detokenizer = Detokenizer(tokenizer, (), skip_special=False)
    pieces = list(map(detokenizer.add, token_ids))
    dropped = set(text).difference(*pieces)
    spans, at, unplaced = [], 0, 0
    for token_id, piece in zip(token_ids, pieces, strict=True):
        while at < len(text) and text[at] in dropped:
            at += 1
        if not text.startswith(piece, at):
            piece = "" if tokenizer.is_special(token_id) and not unplaced else piece
            piece = piece[1:] if piece.startswith(" ") and text.startswith(piece[1:], at) else piece
        start = text.find(piece, at, at + MAX_DECOMPOSITION * unplaced + len(piece))
        if start < 0:
            start, unplaced = at, unplaced + len(piece)
        elif piece:
            at, unplaced = start + len(piece), 0
        spans.append((start, at))
    return spans
