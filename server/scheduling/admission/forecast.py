"""Estimates how long a new request would wait for its first token."""

import bisect
from collections import defaultdict
from dataclasses import dataclass

from headway.scheduling.cost import Speed
from headway.scheduling.sequence import Tenant

Group = tuple[int, Tenant]  # a priority and a tenant


class PriorityTotals:
    """Amounts by priority. They are in plain lists, since summing a slice of thousands is far quicker than a loop."""

    def __init__(self) -> None:
        self._priorities: list[int] = []
        self._amounts: list[int] = []

    def add(self, priority: int, amount: int) -> None:
        at = bisect.bisect_left(self._priorities, priority)
        if self._priorities[at : at + 1] != [priority]:
            self._priorities.insert(at, priority)
            self._amounts.insert(at, 0)
        self._amounts[at] += amount
        if not self._amounts[at]:
            del self._priorities[at], self._amounts[at]

    def up_to(self, priority: int) -> int:
        """The total of that priority and the better ones."""
        return sum(self._amounts[: bisect.bisect_right(self._priorities, priority)])


@dataclass(slots=True)
class Backlog:
    """Sums over requests that have no output yet."""

    requests: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0

    def add(self, other: "Backlog", sign: int) -> None:
        self.requests += sign * other.requests
        self.prompt_tokens += sign * other.prompt_tokens
        self.output_tokens += sign * other.output_tokens


class Forecast:
    """Estimates waits from the queued and running requests. It knows of no later arrivals, targets or memory."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._requests, self._prompt_tokens, self._output_tokens = PriorityTotals(), PriorityTotals(), PriorityTotals()
        self._backlogs: dict[int, defaultdict[Tenant, Backlog]] = {}  # by priority
        self._counted: dict[int, tuple[Group, Backlog]] = {}

    def put(self, request_id: int, group: Group, prompt_tokens: int, output_tokens: int) -> None:
        """Count a request that has no output yet."""
        self.discard(request_id)
        own = Backlog(1, prompt_tokens, output_tokens - 1)  # the first token comes with the prompt
        self._counted[request_id] = group, own
        self._count(group, own, +1)

    def discard(self, request_id: int) -> None:
        if counted := self._counted.pop(request_id, None):
            self._count(*counted, -1)

    def wait_s(self, group: Group, generating: list[tuple[Group, int]], speed: Speed) -> float:
        """`generating` has the tokens left of each request that has output and wants its slot."""
        priority, tenant = group
        generating = [(each, tokens) for each, tokens in generating if each[0] <= priority]
        ahead = Backlog(*(each.up_to(priority) for each in (self._requests, self._prompt_tokens, self._output_tokens)))
        behind_all_s = _wait_s(ahead, [tokens for _, tokens in generating], self._slots, speed)

        peers: dict[Tenant, Backlog] = self._backlogs.get(priority, {})
        present = *peers, *(owner for (level, owner), _ in generating if level == priority)
        if not (rivals := {each for each in present if each.name != tenant.name}):
            return behind_all_s
        for rival in rivals & peers.keys():
            ahead.add(peers[rival], -1)
        share = tenant.weight / (tenant.weight + sum(rival.weight for rival in rivals))
        tokens_left = [tokens for (level, owner), tokens in generating if level < priority or owner not in rivals]
        return min(behind_all_s, _wait_s(ahead, tokens_left, max(1, round(share * self._slots)), speed))

    def _count(self, group: Group, own: Backlog, sign: int) -> None:
        priority, tenant = group
        self._requests.add(priority, sign)
        self._prompt_tokens.add(priority, sign * own.prompt_tokens)
        self._output_tokens.add(priority, sign * own.output_tokens)
        peers = self._backlogs.setdefault(priority, defaultdict(Backlog))
        peers[tenant].add(own, sign)
        if not peers[tenant].requests:
            del peers[tenant]
        if not peers:
            del self._backlogs[priority]


def _wait_s(backlog: Backlog, tokens_left: list[int], slots: int, speed: Speed) -> float:
    """The wait, if each slot finishes what it has and then takes queued requests of the average length."""
    prompts_s = backlog.prompt_tokens * speed.prompt_token_s
    if backlog.requests + len(tokens_left) < slots:
        return prompts_s
    free_after = tokens_left[:slots] + [0] * (slots - len(tokens_left))  # in steps
    queued = backlog.requests + len(tokens_left[slots:])
    output_tokens = backlog.output_tokens + sum(tokens_left[slots:])
    length = max(1, output_tokens / max(queued, 1))

    def starts_by(step: int) -> int:
        return sum(1 + int((step - free) / length) for free in free_after if free <= step)

    steps = bisect.bisect_left(range(max(free_after) + output_tokens + queued + 1), queued + 1, key=starts_by)
    return steps * speed.decode_step_s + prompts_s
