"""Guesses a sequence's next tokens: what followed when its latest tokens last occurred."""

import itertools
from collections.abc import Iterator

# How often a guess is right after a match of 1, 2, 3... tokens, before the sequence has shown its own habits.
USUAL_CHANCES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8)
ADAPTATION = 0.1  # how far each guess moves its chance


class PromptLookup:
    """An index of one sequence's n-grams. It scores its guess at every token, so it learns for free when drafts pay."""

    def __init__(self, token_ids: list[int], lengths: tuple[int, ...]) -> None:
        """`lengths` are those of the n-grams that are indexed, longest first."""
        self._lengths = lengths
        self._token_ids = token_ids
        self._after: dict[tuple[int, ...], int] = {}  # for each n-gram, the position after its latest earlier use
        self._source = 0  # the position of the token that it guesses
        self._matched = 0  # how many tokens before that equal the latest ones
        self._chances = list(USUAL_CHANCES)
        for length in lengths:
            ngrams = zip(*(token_ids[offset:-1] for offset in range(length)), strict=False)
            self._after.update(zip(ngrams, range(length, len(token_ids)), strict=True))
        self._find_match()

    def __len__(self) -> int:
        return len(self._token_ids)

    def append(self, token_id: int) -> None:
        is_right = self._matched > 0 and self._token_ids[self._source] == token_id
        if self._matched:
            index = self._chance_index(self._matched)
            self._chances[index] += ADAPTATION * (is_right - self._chances[index])
        self._after.update(dict.fromkeys(self._latest_ngrams(), len(self._token_ids)))
        self._token_ids.append(token_id)
        self._source, self._matched = self._source + 1, self._matched + 1 if is_right else 0
        self._find_match()

    def guesses(self) -> Iterator[tuple[int, float]]:
        """Tokens without end, each with the chance that it and all before it are right."""
        chance, period = 1.0, len(self._token_ids) - self._source
        for ahead in itertools.count() if self._matched else ():
            chance *= self._chances[self._chance_index(self._matched + ahead)]
            yield self._token_ids[self._source + ahead % period], chance

    def _find_match(self) -> None:
        """Finds where the latest tokens occurred before. It keeps its match unless there is a longer one."""
        for ngram in self._latest_ngrams():
            if len(ngram) > self._matched and ngram in self._after:
                self._source, self._matched = self._after[ngram], len(ngram)

    def _latest_ngrams(self) -> list[tuple[int, ...]]:
        return [tuple(self._token_ids[-length:]) for length in self._lengths]

    def _chance_index(self, matched: int) -> int:
        return min(matched, len(self._chances)) - 1
