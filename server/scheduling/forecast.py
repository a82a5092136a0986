"""How long a new request would wait."""

import bisect
from collections import defaultdict
from dataclasses import dataclass

from headway.scheduling.cost import Speed


@dataclass(slots=True)
class Backlog:
    """Sums over requests that have no output yet."""

    requests: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0


class Forecast:
    """It counts all open requests of the same or a better priority as ahead, and knows of no later arrivals."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._backlogs: defaultdict[int, Backlog] = defaultdict(Backlog)
        self._counted: dict[int, tuple[int, int, int]] = {}

    def put(self, request_id: int, priority: int, prompt_tokens: int, output_tokens: int) -> None:
        """For a request that has no output yet."""
        self.discard(request_id)
        self._counted[request_id] = priority, prompt_tokens, output_tokens
        self._count(1, priority, prompt_tokens, output_tokens)

    def discard(self, request_id: int) -> None:
        if counted := self._counted.pop(request_id, None):
            self._count(-1, *counted)

    def wait_s(self, priority: int, tokens_left: list[int], speed: Speed) -> float:
        """`tokens_left` has an entry for each request ahead that is generating."""
        ahead = [backlog for level, backlog in self._backlogs.items() if level <= priority]
        free_after = tokens_left[: self._slots] + [0] * (self._slots - len(tokens_left))  # steps, for each slot
        queued = sum(backlog.requests for backlog in ahead) + len(tokens_left[self._slots :])
        output_tokens = sum(backlog.output_tokens for backlog in ahead) + sum(tokens_left[self._slots :])
        length = max(1, output_tokens / max(queued, 1))

        def starts_by(step: int) -> int:
            return sum(1 + int((step - free) / length) for free in free_after if free <= step)

        steps = bisect.bisect_left(range(max(free_after) + output_tokens + queued + 1), queued + 1, key=starts_by)
        return steps * speed.decode_step_s + sum(backlog.prompt_tokens for backlog in ahead) * speed.prompt_token_s

    def _count(self, sign: int, priority: int, prompt_tokens: int, output_tokens: int) -> None:
        backlog = self._backlogs[priority]
        backlog.requests += sign
        backlog.prompt_tokens += sign * prompt_tokens
        backlog.output_tokens += sign * (output_tokens - 1)  # the first comes with the prompt
        if not backlog.requests:
            del self._backlogs[priority]
