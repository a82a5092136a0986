"""Starts and watches the ranks' processes, and lets the ranks agree on numbers while they load."""

import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Protocol

import torch

from headway.engine.config import EngineConfig
from headway.engine.distributed import collectives
from headway.engine.distributed.channel import Channel, FollowerConfig, FollowerReport
from headway.engine.models.layers.parallel import Partition
from headway.errors import HeadwayError, one_line

Child = subprocess.Popen[bytes]

CAUSE_WAIT_S = 2  # a rank's sockets close a moment before its exit is known


class Coordinator(Protocol):
    """What a rank needs of the others while it loads. All load by the same code, so their calls come in one order."""

    partition: Partition

    def min_over_ranks(self, number: int) -> int:
        """Wait for every rank's number, and return the least. It also serves as a barrier."""

    def connect(self, device: torch.device) -> collectives.Collectives: ...


class Follower:
    """The `Coordinator` of a rank other than 0."""

    def __init__(self, start: FollowerConfig, channel: Channel) -> None:
        self.partition = Partition(start.rank, start.config.tensor_parallel_size)
        self._store_fd = start.store_fd
        self._channel = channel

    def min_over_ranks(self, number: int) -> int:
        self._channel.send(FollowerReport(number))
        return self._channel.receive(int)

    def connect(self, device: torch.device) -> collectives.Collectives:
        self.min_over_ranks(0)
        return collectives.connect(self.partition, self._store_fd, device)


class Leader:
    """Rank 0's `Coordinator`. It starts the followers, and ends them all if one is lost: no step could finish."""

    def __init__(self, config: EngineConfig, *, supervised: bool) -> None:
        """With `supervised`, a follower's death ends this process too, for the frontend to replace them all."""
        self.partition = Partition(0, config.tensor_parallel_size)
        self._config = config
        self._supervised = supervised
        self._store_fd = collectives.create_store_file()
        self._collectives: collectives.Collectives | None = None
        self._children: list[Child] = []
        self._channels: list[Channel] = []
        self._numbers: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self._ending = threading.RLock()  # the garbage collector may call `end` from within `end`
        self._ended = threading.Event()
        self._cause = ""

    def start(self, gpu_indices: list[int | None]) -> None:
        """Starts a follower for each."""
        for rank, gpu_index in enumerate(gpu_indices, 1):
            ours, theirs = socket.socketpair()
            channel, child = Channel(ours.detach()), Future[Child]()
            with theirs:
                threading.Thread(
                    target=self._monitor, args=(rank, channel, theirs.fileno(), child), daemon=True
                ).start()
                self._children.append(child.result())
            self._channels.append(channel)
            channel.send(FollowerConfig(self._config, rank, gpu_index, self._store_fd))

    def min_over_ranks(self, number: int) -> int:
        for _ in self._channels:
            if (theirs := self._numbers.get()) is None:
                raise ConnectionError
            number = min(number, theirs)
        self.broadcast(number)
        return number

    def connect(self, device: torch.device) -> collectives.Collectives:
        self.min_over_ranks(0)  # torch wouldn't notice a rank that fails before it gets here
        self._collectives = collectives.connect(self.partition, self._store_fd, device)
        return self._collectives

    def broadcast(self, message: object) -> None:
        for channel in self._channels:
            channel.send(message)

    @contextmanager
    def in_lockstep(self, error_type: type[HeadwayError]) -> Iterator[None]:
        """Around work that all ranks do together. A lost rank raises `error_type`, and any error ends the followers."""
        self.check(error_type)
        try:
            yield
        except BaseException as error:
            if isinstance(error, ConnectionError):
                self._ended.wait(CAUSE_WAIT_S)
            was_lost = self._ended.is_set()
            self.end(f"The ranks fell out of step after {one_line(error)}.")
            if was_lost:
                self.check(error_type)
            raise
        self.check(error_type)

    def check(self, error_type: type[HeadwayError]) -> None:
        if self._ended.is_set():
            raise error_type(self._cause) from None

    def end(self, cause: str = "The ranks were ended.", status: int | None = None) -> None:
        """`status` is that of a follower that has died."""
        with self._ending:
            if not self._ended.is_set():  # the first cause stands
                if self._supervised and status is not None:
                    print(cause, file=sys.stderr, flush=True)  # the frontend learns only how we died
                    _die_like(status)
                self._cause = cause
                self._ended.set()
                self._numbers.put(None)
            for child in self._children:
                child.kill()
            if self._collectives:
                self._collectives.abort()
                self._collectives = None

    def _monitor(self, rank: int, channel: Channel, descriptor: int, started: Future[Child]) -> None:
        """Starts a follower and outlives it: the kernel kills it when the thread that started it ends."""
        command = [sys.executable, "-P", "-m", "headway.engine.core.rank_main", str(descriptor), str(os.getpid())]
        try:
            child = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[descriptor, self._store_fd])
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(child)
        with suppress(ConnectionError):
            while not (report := channel.receive(FollowerReport)).failure:
                self._numbers.put(report.number)
            self.end(f"Rank {rank} failed: {report.failure}")
        status = child.wait()
        how = f"died of signal {-status}" if status < 0 else f"exited with status {status}"
        self.end(f"Rank {rank} {how}.", status)


def _die_like(status: int) -> None:
    """The frontend blames no request for a signal that comes from outside."""
    if -status in (signal.SIGKILL, signal.SIGTERM):
        signal.raise_signal(-status)
    os._exit(1)
