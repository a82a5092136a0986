"""Keeps the forecast of waits on one engine up to date with its requests."""

from headway.engine.messages import Ready
from headway.engine.open_requests import Choice
from headway.scheduling.cost import Speed
from headway.scheduling.forecast import Forecast, Group
from headway.scheduling.sequence import Tenant


class ExpectedWaits:
    def __init__(self, model: Ready, *, fcfs: bool) -> None:
        self.load = model.load
        self._fcfs = fcfs
        self._forecast = Forecast(model.slots)
        self._generating: dict[int, Choice] = {}  # those with output that want their slot
        self._ahead: set[int] = set()  # and those that don't

    @property
    def speed(self) -> Speed:
        return self.load.speed

    def wait_s(self, priority: int, tenant: Tenant) -> float:
        generating = [
            (self._group(ticket.priority, ticket.tenant), self._expected_output(choice))
            for choice in self._generating.values()
            if not (ticket := choice.request.ticket).paused
        ]
        return self._forecast.wait_s(self._group(priority, tenant), generating, self.load.speed)

    def update(self, choice: Choice) -> None:
        """For a new choice, and after a change to its ticket."""
        ticket, builder = choice.request.ticket, choice.builder
        if ticket.paused:
            self._forecast.discard(choice.id)
        elif choice.id not in self._generating and choice.id not in self._ahead:
            group = self._group(ticket.priority, ticket.tenant)
            prompt_tokens = choice.length if builder.is_first_of_its_prompt else 0
            self._forecast.put(choice.id, group, prompt_tokens, self._expected_output(choice))

    def note_token(self, choice: Choice, *, ahead: bool) -> None:
        self.forget(choice)
        if ahead:
            self._ahead.add(choice.id)
        else:
            self._generating[choice.id] = choice

    def forget(self, choice: Choice) -> None:
        self._forecast.discard(choice.id)
        self._generating.pop(choice.id, None)
        self._ahead.discard(choice.id)

    def _group(self, priority: int, tenant: Tenant) -> Group:
        return priority, Tenant() if self._fcfs else tenant

    def _expected_output(self, choice: Choice) -> int:
        tokens_left, may_stop = choice.builder.tokens_left, choice.builder.request.stop_token_ids
        return min(tokens_left, self.load.typical_answer_tokens) if may_stop else tokens_left
