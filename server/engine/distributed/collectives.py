"""The tensors that ranks exchange in a step, on torch.distributed. Nothing listens beyond loopback.

The groups are our own, not torch's default one, which belongs to the program that uses `LLMEngine`.
"""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from headway.engine.models.parts import Part

distributed: Any = torch.distributed  # its stubs lack the back ends' operations

CONNECT_TIMEOUT = timedelta(minutes=1)
NO_TIMEOUT = timedelta(days=365)  # what counts as a hang is the frontend's decision
NCCL_ON_THIS_MACHINE = {"NCCL_SOCKET_IFNAME": "=lo", "NCCL_NET": "Socket", "NCCL_RAS_ENABLE": "0"}


class Collectives:
    """Every rank must make the same calls in the same order. A peer that is gone is a `ConnectionError`."""

    name: str

    def __init__(self, part: Part, group: Any) -> None:
        self.part = part
        self._group = group

    def broadcast(self, x: Tensor) -> None:
        """Overwrite `x` with rank 0's."""
        _run(self._group.broadcast, [x], distributed.BroadcastOptions())

    def gather(self, x: Tensor) -> list[Tensor]:
        """Every rank's `x` on rank 0, and nothing on the others."""
        each = self._one_for_each_rank(x) if self.part.rank == 0 else []
        _run(self._group.gather, [each] if each else [], [x], distributed.GatherOptions())
        return each

    def all_reduce(self, x: Tensor) -> None:
        """Overwrite `x` with the sum of every rank's."""
        raise NotImplementedError

    def abort(self) -> None:
        """From any thread: stop waiting for peers that are gone."""

    def _one_for_each_rank(self, x: Tensor) -> list[Tensor]:
        return [torch.empty_like(x) for _ in range(self.part.ranks)]


class Gloo(Collectives):
    name = "gloo"

    def __init__(self, part: Part, store: Any) -> None:
        gloo = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1")]  # by default, whatever the host's name means
        options._threads, options._timeout = 1, CONNECT_TIMEOUT
        super().__init__(part, gloo(store, part.rank, part.ranks, options))
        self._group._set_default_timeout(NO_TIMEOUT)

    def all_reduce(self, x: Tensor) -> None:
        # Not gloo's all-reduce: its order of summation depends on a row's place in the batch.
        first, second, *others = each = self._one_for_each_rank(x)
        _run(self._group.allgather, [each], [x])
        torch.add(first, second, out=x)
        for other in others:
            x += other


class Nccl(Collectives):
    """Its calls only queue work, in order with the current stream's."""

    name = "NCCL"

    def __init__(self, part: Part, store: Any, device: torch.device) -> None:
        os.environ.update(NCCL_ON_THIS_MACHINE)  # NVLink, PCIe and shared memory still carry the tensors
        options = distributed.ProcessGroupNCCL.Options()
        options._timeout = NO_TIMEOUT
        super().__init__(part, distributed.ProcessGroupNCCL(store, part.rank, part.ranks, options))
        self._group.eager_connect_single_device(device)

    def all_reduce(self, x: Tensor) -> None:
        _run(self._group.allreduce, [x], distributed.AllreduceOptions())

    def abort(self) -> None:
        self._group.abort()


def new_meeting_place() -> int:
    """The descriptor of a file without a name: only processes that inherit it can join, and none has to remove it.

    Never close it. torch's store reopens it by number, even while being destroyed.
    """
    return os.memfd_create("headway-ranks")


def connect(part: Part, meeting_place: int, device: torch.device) -> Collectives:
    store = distributed.FileStore(f"/proc/self/fd/{meeting_place}", part.ranks)
    return Nccl(part, store, device) if device.type == "cuda" else Gloo(part, store)


def _run(operation: Callable[..., Any], *arguments: object) -> None:
    try:
        operation(*arguments).wait()
    except RuntimeError as error:
        raise ConnectionError(error) from error
