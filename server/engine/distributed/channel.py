"""The messages between rank 0 and a follower. They don't go through the collectives, so waiting for one is free."""

from multiprocessing.connection import Connection
from typing import TypeVar

import msgspec

from headway.engine.config import EngineConfig

T = TypeVar("T")


class Channel:
    """One end of a socket pair. A peer that is gone is a `ConnectionError`."""

    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor)  # only for its framing: nothing is pickled

    def send(self, message: object) -> None:
        self._connection.send_bytes(msgspec.msgpack.encode(message))

    def receive(self, kind: type[T]) -> T:
        try:
            return msgspec.msgpack.decode(self._connection.recv_bytes(), type=kind)
        except (EOFError, OSError) as error:
            raise ConnectionError("The other rank has gone.") from error


class FollowerConfig(msgspec.Struct, frozen=True):
    """Rank 0's first message to a follower."""

    config: EngineConfig  # with the model's folder, and the kind of device that rank 0 chose
    rank: int
    gpu_index: int | None
    store_fd: int


class FollowerReport(msgspec.Struct, frozen=True):
    """A loading follower's message: its number for `Coordinator.min_over_ranks`, or why it can't go on."""

    number: int = 0
    failure: str | None = None
