"""The tokens of one step, handed out best first."""

from headway.scheduling.plan import Chunk
from headway.scheduling.sequence import PLACEHOLDER, Sequence


class StepBudget:
    def __init__(self, tokens: int, *, prompts_run_alone: bool) -> None:
        self._prompts_run_alone = prompts_run_alone
        self._tokens_left = tokens
        self._prompt_priority: int | None = None
        self.chunks: list[Chunk] = []

    def has_room_for(self, sequence: Sequence) -> bool:
        # A step's time grows with its tokens, so worse work beside a prompt would delay that prompt's first token.
        behind_a_prompt = self._prompt_priority is not None and sequence.priority > self._prompt_priority
        return self._tokens_left > 0 and not behind_a_prompt

    def grant(self, sequence: Sequence) -> None:
        """Put as much of the sequence into the step as fits, and advance it as if the step had run."""
        start, count = sequence.computed, min(sequence.uncomputed, self._tokens_left)
        if self._prompts_run_alone and not sequence.decoding:
            self._prompt_priority = sequence.priority
        self._tokens_left -= count
        sequence.computed += count
        samples = sequence.decoding = sequence.uncomputed == 0
        token_ids = tuple(sequence.token_ids[start : start + count])
        self.chunks.append(Chunk(sequence.id, start, token_ids, tuple(sequence.blocks), samples))
        if samples:
            sequence.token_ids.append(PLACEHOLDER)
