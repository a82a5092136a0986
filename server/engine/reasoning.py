"""The tags between which a model thinks aloud before it answers."""

from dataclasses import dataclass
from typing import Literal

# open: the output begins inside the reasoning. closed: there will be none. optional: the model may open it.
ReasoningState = Literal["open", "closed", "optional"]


@dataclass(frozen=True)
class ReasoningTags:
    start: str
    end: str

    def state_after(self, turn: str) -> ReasoningState:
        """`turn` is what the prompt already holds of the assistant's turn: a template may write either tag itself."""
        if self.end in turn:
            return "closed"
        return "open" if self.start in turn else "optional"
