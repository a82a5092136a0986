"""Logprobs, in the three shapes that clients know."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from headway.api.http.wire import Deferred, Json
from headway.engine.processing.outputs import Logprob
from headway.engine.processing.tokenizer import Tokenizer

LOWEST_LOGPROB = -9999.0  # JSON has no -Infinity

Scored = tuple[int, float]  # a token's id and its logprob


@dataclass(frozen=True)
class LogprobStyle:
    tokenizer: Tokenizer
    alternatives: int
    as_token_ids: bool = False

    def spelling(self, token_id: int) -> str:
        if self.as_token_ids:
            return f"token_id:{token_id}"
        token_bytes = self.tokenizer.token_bytes(token_id)
        try:
            return token_bytes.decode()
        except UnicodeDecodeError:  # part of a character: U+FFFD would make different tokens look alike
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)

    def as_entries(self, tokens: Sequence[Logprob]) -> list[Deferred]:
        """For chat completions and responses."""
        return [partial(self._entry_with_alternatives, token) for token in tokens]

    def as_columns(self, tokens: Sequence[Logprob], text_start: int = 0) -> Json:
        """For completions."""
        return {
            "tokens": [self.spelling(token.token_id) for token in tokens],
            "token_logprobs": [_finite(token.logprob) for token in tokens],
            "top_logprobs": [partial(self._by_spelling, token) for token in tokens],
            "text_offset": [text_start + token.text_offset for token in tokens],
        }

    def as_ranks(self, tokens: Sequence[Logprob]) -> list[Deferred | None]:
        """For vLLM's `prompt_logprobs`."""
        return [None, *(partial(self._by_id, token) for token in tokens)]

    def _top(self, token: Logprob) -> Sequence[Scored]:
        return token.top_logprobs[: self.alternatives]

    def _entry(self, token_id: int, logprob: float) -> Json:
        token_bytes = self.tokenizer.token_bytes(token_id)
        return {"token": self.spelling(token_id), "logprob": _finite(logprob), "bytes": list(token_bytes)}

    def _entry_with_alternatives(self, token: Logprob) -> Json:
        alternatives = [self._entry(*scored) for scored in self._top(token)]
        return self._entry(token.token_id, token.logprob) | {"top_logprobs": alternatives}

    def _by_id(self, token: Logprob) -> Json:
        ranked = [(token.rank, (token.token_id, token.logprob)), *enumerate(self._top(token), 1)]
        return {
            str(token_id): {"logprob": _finite(logprob), "rank": rank, "decoded_token": self.spelling(token_id)}
            for rank, (token_id, logprob) in ranked
        }

    def _by_spelling(self, token: Logprob) -> dict[str, float]:
        """Where two tokens are spelled alike, the likelier one stands for both."""
        logprobs: dict[str, float] = {}
        for token_id, logprob in (*self._top(token), (token.token_id, token.logprob)):
            logprobs.setdefault(self.spelling(token_id), _finite(logprob))
        return logprobs


def _finite(logprob: float) -> float:
    return logprob if logprob > LOWEST_LOGPROB else LOWEST_LOGPROB
