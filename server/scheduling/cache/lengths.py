"""How long answers run. `max_tokens` is often far more than is used, so it makes a poor guess."""

import math

MEMORY = 0.98  # of the past, at each answer that ends


class AnswerLengths:
    """It takes an answer to be as likely to end at one token as at any other."""

    def __init__(self) -> None:
        self._tokens, self._endings = 256.0, 1.0

    @property
    def typical(self) -> int:
        return math.ceil(self._tokens / self._endings)

    def learn(self, tokens: int, *, cut_off: bool) -> None:
        """From an answer that could have ended by itself. One that was cut off shows that they run longer."""
        self._tokens = MEMORY * self._tokens + tokens
        self._endings = max(MEMORY * self._endings + (not cut_off), 0.01)
