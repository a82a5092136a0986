"""Turns a request's tokens into text, as they come."""

import codecs
from collections.abc import Collection, Sequence

from headway.engine.tokenizer import Tokenizer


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
        for token_id in prompt[-3:]:  # a prompt of token ids may end inside a character
            self.add(token_id)

    def add(self, token_id: int) -> str:
        if self._skip_special and self._tokenizer.is_special(token_id) and token_id not in self._markers:
            return ""
        return self._utf8.decode(self._tokenizer.token_bytes(token_id))

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


def offsets_in(text: str, token_ids: Sequence[int], tokenizer: Tokenizer) -> list[int]:
    """Where each token starts in the text that it came from. Tokenizers add things to that: BOS, or a leading space."""
    detokenizer, offsets, at = Detokenizer(tokenizer, (), skip_special=False), [], 0
    for token_id in token_ids:
        offsets.append(min(at, len(text)))
        piece = detokenizer.add(token_id)
        if not text.startswith(piece, at):
            piece = "" if tokenizer.is_special(token_id) else piece.removeprefix(" ")
        at += len(piece)
    return offsets
