"""What a rank needs of the others while it loads."""

from typing import Protocol

import torch

from headway.engine.distributed.channel import Channel, Report, Start
from headway.engine.distributed.collectives import Collectives, connect
from headway.engine.models.parts import Part


class Team(Protocol):
    """Every rank loads by the same code, and so makes the same calls in the same order."""

    part: Part

    def least(self, number: int) -> int:
        """Wait for every rank's number."""

    def connect(self, device: torch.device) -> Collectives: ...


class Follower:
    """The `Team` as a rank other than 0 sees it."""

    def __init__(self, start: Start, channel: Channel) -> None:
        self.part = Part(start.rank, start.config.tensor_parallel_size)
        self._meeting_place = start.meeting_place
        self._channel = channel

    def least(self, number: int) -> int:
        self._channel.send(Report(number))
        return self._channel.receive(int)

    def connect(self, device: torch.device) -> Collectives:
        self.least(0)
        return connect(self.part, self._meeting_place, device)
