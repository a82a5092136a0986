"""Holds each API key to its `tokens_per_minute`."""

import math
import time
from collections import Counter, defaultdict

from headway.api.http.keys import ApiKey
from headway.engine.client import Observer, SequenceState
from headway.engine.processing.outputs import RequestOutput
from headway.errors import OverloadedError

MINUTE_S = 60


class Quotas(Observer):
    """Counts the tokens that this server has computed for each key, in each second of the last minute."""

    def __init__(self) -> None:
        self._by_key: defaultdict[str, Counter[int]] = defaultdict(Counter)

    def on_token(self, sequence: SequenceState, output: RequestOutput, now_s: float) -> None:
        tokens, second = self._by_key[sequence.request.tenant.name], int(now_s)
        while (oldest := next(iter(tokens), second)) <= second - MINUTE_S:
            del tokens[oldest]
        tokens[second] += len(output.token_ids)
        if sequence.begins_prompt(output):
            tokens[second] += output.prompt_tokens - output.cached_tokens

    def refuses(self, key: ApiKey) -> bool:
        return key.over_quota_priority is None and self._seconds_over(key) > 0

    def check(self, key: ApiKey) -> None:
        if self.refuses(key):
            problem = f"This API key has used up its tokens_per_minute of {key.tokens_per_minute}."
            raise OverloadedError(problem, "rate_limit_exceeded", max(1, math.ceil(self._seconds_over(key))))

    def demoted(self, key: ApiKey, priority: int) -> int:
        """The priority that the key's request gets now, if it would otherwise get that one."""
        if key.over_quota_priority is None or not self._seconds_over(key):
            return priority
        return max(priority, key.over_quota_priority)

    def _seconds_over(self, key: ApiKey) -> float:
        """How long it will be until the key is below its quota again, if it computes no more."""
        used = 0
        if key.tokens_per_minute is not None:
            for second, tokens in reversed(dict(self._by_key[key.tenant.name]).items()):  # a copy, for threads
                if (used := used + tokens) >= key.tokens_per_minute:
                    return max(second + MINUTE_S - time.monotonic(), 0)
        return 0
