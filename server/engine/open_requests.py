"""What the frontend keeps of a request. It is enough for a new engine to go on where another stopped."""

import asyncio
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from msgspec.structs import replace

from headway.engine.blame import CrashRecord
from headway.engine.builder import OutputBuilder
from headway.engine.messages import Add, Past
from headway.engine.outbox import Outbox
from headway.engine.submission import Submission
from headway.scheduling.waiting_room import Ticket

if TYPE_CHECKING:
    from headway.engine.link import EngineLink


@dataclass(eq=False, slots=True)
class OpenRequest:
    submission: Submission
    ticket: Ticket
    outbox: Outbox
    tokenizing: asyncio.Task[None] | None = None
    queue_timer: asyncio.TimerHandle | None = None
    choices: dict[int, "Choice"] = field(default_factory=dict)  # once it is tokenized, by their ids in the engine
    running: int = 0  # how many of them have a slot
    link: "EngineLink | None" = None


@dataclass(eq=False, slots=True)
class Choice:
    request: OpenRequest
    builder: OutputBuilder
    started: bool = False
    has_slot: bool = False
    preemptions: int = 0
    first_scheduled_s: float | None = None
    first_token_s: float = math.inf
    last_token_s: float = 0.0
    record: CrashRecord = field(default_factory=CrashRecord)

    @property
    def id(self) -> int:
        return self.builder.request.request_id

    @property
    def length(self) -> int:
        return self.builder.request.prompt_length + self.builder.completion_tokens

    def set_slot(self, has_slot: bool) -> None:
        self.request.running += has_slot - self.has_slot
        self.has_slot = has_slot

    def remainder(self) -> Add:
        targets, waited_s = self.request.submission.targets, self.first_token_s - self.request.ticket.arrival_s
        past = Past(
            first_scheduled_s=self.first_scheduled_s,
            released_s=self.request.outbox.last_releases_s[self.builder.index],
            on_target=targets.any and waited_s < targets.first_token_s,
            preemptions=self.preemptions,
            suspect_until=self.record.suspect_until(self.length),
        )
        return replace(self.builder.remainder(), past=past)
