"""Who is to blame when the engine crashes."""

from dataclasses import dataclass

CRASHES_TO_SUSPECT = 2
PROGRESS_TOKENS = 4  # one wouldn't do: each recompute gives a token, even to a sequence that crashes every decode
KILLS_ALONE = 10  # the kernel kills for lack of memory, but an operator's kills mustn't cost a request


@dataclass(slots=True)
class CrashRecord:
    """The crashes that a choice took part in since it last made progress. `length` counts its prompt and its output."""

    crashes: int = 0
    kills_alone: int = 0
    cleared_at: int = 0

    def add_crash(self, length: int, *, alone: bool, doubtful: bool) -> bool:
        """Returns whether it is proved guilty. A `doubtful` crash may have come from outside."""
        if alone and self.suspect_until(length):
            self.kills_alone += 1
            return not doubtful or self.kills_alone >= KILLS_ALONE
        if length >= self.cleared_at:
            self.crashes, self.kills_alone, self.cleared_at = 0, 0, length + PROGRESS_TOKENS
        self.crashes += 1
        return False

    def suspect_until(self, length: int) -> int:
        """The length up to which it has to run alone, or 0 if it is no suspect."""
        return self.cleared_at if self.crashes >= CRASHES_TO_SUSPECT and length < self.cleared_at else 0
