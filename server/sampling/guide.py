"""Which tokens a grammar allows next."""

from collections.abc import Collection, Sequence

from llguidance import LLMatcher, LLTokenizer

from headway.sampling.grammar import GrammarError
from headway.sampling.matchers import new_matcher


class Guide:
    """Follows one sequence. Its state depends on the output alone, so a resume has nothing to restore."""

    def __init__(self, matcher: LLMatcher, eos_token_ids: Collection[int]) -> None:
        self.eos_token_ids = eos_token_ids
        self._matcher = matcher
        self._followed = 0

    @staticmethod
    def compiled(grammar: str, vocabulary: LLTokenizer) -> "Guide":
        """Slow, but without the GIL."""
        guide = Guide(new_matcher(grammar, vocabulary), vocabulary.eos_tokens)
        guide.allowed_after([])  # the first mask costs the most, and shows a grammar that allows nothing
        return guide

    def copy(self) -> "Guide":
        """Of one that hasn't begun."""
        return Guide(self._matcher.deep_copy(), self.eos_token_ids)

    def allowed_after(self, output: Sequence[int], avoiding: Collection[int] = ()) -> bytes:
        """A bit for each token, lowest first. Those to avoid are left out, unless the grammar allows no others."""
        self._matcher.consume_tokens(list(output[self._followed :]))
        self._followed = len(output)
        allowed = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise GrammarError(self._matcher.get_error())
        if avoiding:
            rest = bytearray(allowed)
            for token_id in avoiding:
                rest[token_id // 8] &= ~(1 << token_id % 8)
            if rest.count(0) < len(rest):
                return bytes(rest)
        return allowed
