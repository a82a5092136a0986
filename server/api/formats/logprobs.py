"""Logprobs, in the three shapes that clients know."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from headway.api.wire import Deferred, Json
from headway.engine.outputs import Logprob

LOWEST_LOGPROB = -9999.0  # JSON has no -Infinity


@dataclass(frozen=True)
class LogprobStyle:
    alternatives: int
    as_token_ids: bool = False

    def spelling(self, token_id: int, token_bytes: bytes) -> str:
        if self.as_token_ids:
            return f"token_id:{token_id}"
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
            "tokens": [self._spelling(token) for token in tokens],
            "token_logprobs": [_finite(token) for token in tokens],
            "top_logprobs": [partial(self._by_spelling, token) for token in tokens],
            "text_offset": [text_start + token.text_offset for token in tokens],
        }

    def as_ranks(self, tokens: Sequence[Logprob]) -> list[Deferred | None]:
        """For vLLM's `prompt_logprobs`."""
        return [None, *(partial(self._by_id, token) for token in tokens)]

    def _top(self, token: Logprob) -> Sequence[Logprob]:
        return token.top[: self.alternatives]

    def _spelling(self, token: Logprob) -> str:
        return self.spelling(token.token_id, token.token_bytes)

    def _entry(self, token: Logprob) -> Json:
        return {"token": self._spelling(token), "logprob": _finite(token), "bytes": list(token.token_bytes)}

    def _entry_with_alternatives(self, token: Logprob) -> Json:
        return self._entry(token) | {"top_logprobs": list(map(self._entry, self._top(token)))}

    def _by_id(self, token: Logprob) -> Json:
        ranked = [(token.rank, token), *enumerate(self._top(token), 1)]
        return {
            str(each.token_id): {"logprob": _finite(each), "rank": rank, "decoded_token": self._spelling(each)}
            for rank, each in ranked
        }

    def _by_spelling(self, token: Logprob) -> dict[str, float]:
        """Where two tokens are spelled alike, the likelier one stands for both."""
        logprobs: dict[str, float] = {}
        for each in (*self._top(token), token):
            logprobs.setdefault(self._spelling(each), _finite(each))
        return logprobs


def _finite(token: Logprob) -> float:
    return token.logprob if token.logprob > LOWEST_LOGPROB else LOWEST_LOGPROB
