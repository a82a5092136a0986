"""The tags between which a model thinks aloud before it answers."""

import json
from dataclasses import dataclass
from typing import Literal

from headway.engine.tokenizer import Tokenizer
from headway.sampling.grammar import nested

# open: the output begins inside the reasoning. closed: there will be none. optional: the model may open it.
ReasoningState = Literal["open", "closed", "optional"]

ANY_TEXT = r"/(.|\n)*/"


@dataclass(frozen=True)
class ReasoningTags:
    start: str
    end: str

    def state_after(self, prompt_ending: str, begun: str = "") -> ReasoningState:
        """A template may end the prompt with either tag. `begun` is the text of a message that is to be continued."""
        if begun:
            return "open" if begun.rfind(self.start) > begun.rfind(self.end) else "closed"
        ending = prompt_ending.rstrip()
        return "closed" if ending.endswith(self.end) else "open" if ending.endswith(self.start) else "optional"

    def ahead_of(self, answer: str, state: ReasoningState, tokenizer: Tokenizer) -> str:
        """A grammar that leaves the reasoning free, and then holds the model to the grammar of the answer."""
        if state == "closed":
            return answer
        start, end = _token_for(self.start, tokenizer), _token_for(self.end, tokenizer)
        opening = start or json.dumps(self.start)
        return "\n".join(
            [
                f"start: {'reasoning' if state == 'open' else f'({opening} reasoning)?'} answer",
                r"reasoning: thought /\n{0,2}/",
                f"thought: {ANY_TEXT} {end}" if end else f"thought[lazy]: {ANY_TEXT} {json.dumps(self.end)}",
                f"answer: {nested(answer)}",
            ]
        )


def _token_for(tag: str, tokenizer: Tokenizer) -> str | None:
    """llguidance never reads a special token as text, and takes any added token in angle brackets for special."""
    token_id = tokenizer.added_tokens.get(tag)
    is_special = token_id is not None and (tag.startswith("<") or tokenizer.is_special(token_id))
    return f"<[{token_id}]>" if is_special else None
