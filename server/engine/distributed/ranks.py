"""The two roles of a rank. The leader, rank 0, starts and watches the followers, and sends them each step's plan.

While they load, ranks agree through a `Coordinator`. Then all run each step together, and only the leader samples.
"""

import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import NoReturn, Protocol

import torch
from torch import Tensor

from headway.engine.config import EngineConfig
from headway.engine.distributed import collectives
from headway.engine.distributed.channel import Channel, FollowerConfig, FollowerReport
from headway.engine.models.layers.parallel import Partition
from headway.engine.process.messages import Message, SetLora
from headway.engine.runner.base import Draws, ModelRunner, Pending, Runner, Scorings, StepResults
from headway.engine.weights.peft import LoraWeights
from headway.errors import EngineUnavailableError, HeadwayError, one_line
from headway.interrupts import ctrl_c_put_off
from headway.scheduling.plan import Chunk, StepPlan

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
                arguments = rank, channel, theirs.fileno(), child
                threading.Thread(target=self._monitor, args=arguments, daemon=True).start()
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
        """Guards work that all ranks do together. A lost rank raises `error_type`; any error ends the followers."""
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
        """Kills the followers. `status` is that of one that has died."""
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
    """Exits as a follower did, since the frontend blames no request for a signal that comes from outside."""
    if -status in (signal.SIGKILL, signal.SIGTERM):
        signal.raise_signal(-status)
    os._exit(1)


class FollowerStep(Message, frozen=True):
    plan: StepPlan
    scorings: Scorings


class LeaderRunner:
    """Rank 0's runner, which sends each step to the followers before it runs it.

    The followers live as long as it does. `between_layers` must not raise: they would go on with the step.
    """

    def __init__(self, runner: Runner, leader: Leader) -> None:
        self._runner = runner
        self._leader = leader
        weakref.finalize(self, leader.end)

    def submit(self, plan: StepPlan, draws: Draws, scorings: Scorings, between_layers: Callable[[], None]) -> None:
        # `LLMEngine` goes on after Ctrl-C, which it couldn't with the followers halfway through a step.
        with ctrl_c_put_off(), self._leader.in_lockstep(EngineUnavailableError):
            self._leader.broadcast(FollowerStep(StepPlan(plan.chunks, plan.transfers), scorings))
            self._runner.submit(plan, draws, scorings, between_layers)

    def collect(self) -> StepResults:
        results = self._runner.collect()
        self._leader.check(EngineUnavailableError)  # a GPU's step that lost a rank ends with nonsense
        return results

    def reset(self) -> None:
        self._runner.reset()

    def set_lora(self, lora_id: int, weights: LoraWeights | None) -> None:
        with ctrl_c_put_off(), self._leader.in_lockstep(EngineUnavailableError):
            self._leader.broadcast(SetLora(lora_id, weights))
            self._runner.set_lora(lora_id, weights)


class FollowerRunner(ModelRunner):
    """Another rank's runner. It calls the model just as rank 0's does, and has no results."""

    def _token_ids(self, chunks: Sequence[Chunk]) -> Tensor:
        """An empty tensor: the model takes rank 0's, which alone can fill placeholders."""
        count = sum(len(chunk.token_ids) for chunk in chunks)
        return torch.empty(count, dtype=torch.int64, device=self._cache.memory.device)

    def _score(self, logits: Tensor, next_ids: Tensor, alternatives: int) -> Pending:
        return list

    def _sample(self, logits: Tensor | None, draws: Draws, token_ids: Tensor, rows: Tensor) -> Pending:
        return list


def follow(channel: Channel, runner: Runner) -> NoReturn:
    """A follower's loop: run each step that rank 0 sends."""
    while True:
        match channel.receive(FollowerStep | SetLora):  # type: ignore[arg-type]
            case FollowerStep(plan, scorings):
                runner.submit(plan, {}, scorings, lambda: None)
                runner.collect()
            case SetLora(lora_id, weights):
                runner.set_lora(lora_id, weights)
