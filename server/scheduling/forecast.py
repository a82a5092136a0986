"""How long a new request would wait."""

import bisect
from collections import defaultdict
from dataclasses import dataclass

from headway.scheduling.cost import Speed
from headway.scheduling.sequence import Tenant

Group = tuple[int, Tenant]  # a priority and a tenant


@dataclass(slots=True)
class Backlog:
    """Sums over requests that have no output yet."""

    requests: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0


class Forecast:
    """It knows of no later arrivals, targets or memory."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._backlogs: defaultdict[Group, Backlog] = defaultdict(Backlog)
        self._counted: dict[int, tuple[Group, int, int]] = {}

    def put(self, request_id: int, group: Group, prompt_tokens: int, output_tokens: int) -> None:
        """For a request that has no output yet."""
        self.discard(request_id)
        self._counted[request_id] = group, prompt_tokens, output_tokens
        self._count(1, group, prompt_tokens, output_tokens)

    def discard(self, request_id: int) -> None:
        if counted := self._counted.pop(request_id, None):
            self._count(-1, *counted)

    def wait_s(self, group: Group, generating: list[tuple[Group, int]], speed: Speed) -> float:
        """`generating` has the tokens left of each request that has output and wants its slot."""
        priority, tenant = group
        ahead = {each for each in (*self._backlogs, *(each for each, _ in generating)) if each[0] <= priority}
        rivals = {each for each in ahead if each[0] == priority and each[1].name != tenant.name}

        def behind(groups: set[Group], slots: int) -> float:
            backlogs = [self._backlogs[each] for each in groups & self._backlogs.keys()]
            return _wait_s(backlogs, [tokens for each, tokens in generating if each in groups], slots, speed)

        if not rivals:
            return behind(ahead, self._slots)
        share = tenant.weight / (tenant.weight + sum(rival.weight for _, rival in rivals))
        return min(behind(ahead, self._slots), behind(ahead - rivals, max(1, round(share * self._slots))))

    def _count(self, sign: int, group: Group, prompt_tokens: int, output_tokens: int) -> None:
        backlog = self._backlogs[group]
        backlog.requests += sign
        backlog.prompt_tokens += sign * prompt_tokens
        backlog.output_tokens += sign * (output_tokens - 1)  # the first comes with the prompt
        if not backlog.requests:
            del self._backlogs[group]


def _wait_s(backlogs: list[Backlog], tokens_left: list[int], slots: int, speed: Speed) -> float:
    """Each slot finishes what it has, and then takes queued requests of the average length, until ours is next."""
    free_after = tokens_left[:slots] + [0] * (slots - len(tokens_left))  # in steps
    queued = sum(backlog.requests for backlog in backlogs) + len(tokens_left[slots:])
    output_tokens = sum(backlog.output_tokens for backlog in backlogs) + sum(tokens_left[slots:])
    length = max(1, output_tokens / max(queued, 1))

    def starts_by(step: int) -> int:
        return sum(1 + int((step - free) / length) for free in free_after if free <= step)

    steps = bisect.bisect_left(range(max(free_after) + output_tokens + queued + 1), queued + 1, key=starts_by)
    return steps * speed.decode_step_s + sum(backlog.prompt_tokens for backlog in backlogs) * speed.prompt_token_s
