"""How the frontend compares prompts: by a hash of each prefix, in pieces of a fixed length."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from headway.turns import in_turns

PIECE_TOKENS = 32


class Prefix(NamedTuple):
    """The beginning that a prompt has in common with others."""

    last_piece: int = 0
    tokens: int = 0


NO_PREFIX = Prefix()


def pieces_of(token_ids: Sequence[int], cache_scope: bytes | None) -> list[int]:
    """A hash for each prefix. A collision would only mislead the router and the forecast."""
    pieces, piece = [], hash(cache_scope)
    for end in in_turns(range(PIECE_TOKENS, len(token_ids) + 1, PIECE_TOKENS)) if cache_scope else ():
        pieces.append(piece := hash((piece, *token_ids[end - PIECE_TOKENS : end])))
    return pieces


def common_prefixes(prompts: list[list[int]]) -> list[Prefix]:
    """For each prompt's pieces, the longest prefix that another has too. Once they are sorted, that is a neighbour."""
    counts = [0] * len(prompts)
    for one, other in itertools.pairwise(sorted(range(len(prompts)), key=prompts.__getitem__)):
        counts[other] = _pieces_in_common(prompts[one], prompts[other])
        counts[one] = max(counts[one], counts[other])
    pairs = zip(prompts, counts, strict=True)
    return [Prefix(pieces[count - 1], count * PIECE_TOKENS) if count else NO_PREFIX for pieces, count in pairs]


def _pieces_in_common(one: list[int], other: list[int]) -> int:
    return bisect.bisect_left(range(min(len(one), len(other))), True, key=lambda at: one[at] != other[at])
