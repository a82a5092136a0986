"""Tokenizes a long text in pieces, since nothing can interrupt a call into the tokenizer. The ids are the same."""

import json
import re
from collections.abc import Iterator
from typing import Any

import tokenizers

from headway.turns import give_way

PIECE_CHARACTERS = 4096  # a few milliseconds
CONTEXT_CHARACTERS = 32
END_OF_A_WORD = re.compile(r"\w(?=\W)")
CUTS_TRIED = 4  # for each piece
# What these do at the end of a word depends only on the text nearby.
LOCAL_STEPS = {"Sequence", "NFC", "ByteLevel", "Split", "Digits", "Punctuation"}


class PiecewiseEncoder:
    """Cuts a text only where the pre-tokenizer does, since no token reaches across such a place.

    That takes a byte-level tokenizer. SentencePiece's kind may merge across words, and gets its text whole.
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = (len(token.content) for token in tokenizer.get_added_tokens_decoder().values())
        self._context = CONTEXT_CHARACTERS + max(added, default=0)
        steps = {*_steps_of(tokenizer.normalizer), *_steps_of(tokenizer.pre_tokenizer)}
        self._frame = self._special_tokens() if "ByteLevel" in steps and steps <= LOCAL_STEPS else None

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        give_way()
        if not self._frame or len(text) <= PIECE_CHARACTERS:
            return self._whole(text, add_special_tokens=add_special_tokens)
        before, after = self._frame if add_special_tokens else ([], [])
        token_ids = list(before)
        for piece in self._pieces(text):
            token_ids += self._whole(piece)
        token_ids += after
        return token_ids

    def _pieces(self, text: str) -> Iterator[str]:
        start = 0
        for near in range(PIECE_CHARACTERS, len(text), PIECE_CHARACTERS):
            ends = END_OF_A_WORD.finditer(text, near, near + PIECE_CHARACTERS)
            cuts = (match.end() for match, _ in zip(ends, range(CUTS_TRIED), strict=False))
            if cut := next((each for each in cuts if self._may_cut(text, each)), None):
                yield text[start:cut]
                start = cut
            give_way()
        yield text[start:]

    def _may_cut(self, text: str, at: int) -> bool:
        """The second test finds what the first can't see: an added token, or a space that is put before each text."""
        left, right = text[max(at - self._context, 0) : at], text[at : at + self._context]
        words = self._tokenizer.pre_tokenizer.pre_tokenize_str(left + right)
        is_boundary = any(start == len(left) for _, (start, _) in words)
        return is_boundary and self._whole(left) + self._whole(right) == self._whole(left + right)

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


def _steps_of(part: Any) -> Iterator[str]:
    """The types in a normalizer or a pre-tokenizer."""
    try:
        pending = [] if part is None else [json.loads(part.__getstate__())]
    except Exception:  # one that is written in Python can't be serialised
        pending = [{"type": "Custom"}]
    for step in pending:
        pending += step.get("normalizers", []) + step.get("pretokenizers", [])
        yield step["type"]
