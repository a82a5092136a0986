"""The tensors that ranks exchange in a step, on torch.distributed. Nothing listens beyond loopback.

The groups are our own, not torch's default one, which belongs to the program that uses `LLMEngine`.
"""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from headway.engine.models.layers.parallel import Partition

distributed: Any = torch.distributed  # its stubs lack the back ends' operations

CONNECT_TIMEOUT = timedelta(minutes=1)
NO_TIMEOUT = timedelta(days=365)  # what counts as a hang is the frontend's decision
NCCL_ON_THIS_MACHINE = {"NCCL_SOCKET_IFNAME": "=lo", "NCCL_NET": "Socket", "NCCL_RAS_ENABLE": "0"}


class Collectives:
    """The layers' `Communicator` on a process group. A peer that is gone is a `ConnectionError`."""

    name: str

    def __init__(self, partition: Partition, group: Any) -> None:
        self.partition = partition
        self._group = group

    def broadcast(self, x: Tensor) -> None:
        _run(self._group.broadcast, [x], distributed.BroadcastOptions())

    def gather(self, x: Tensor) -> list[Tensor]:
        each = self._one_for_each_rank(x) if self.partition.rank == 0 else []
        _run(self._group.gather, [each] if each else [], [x], distributed.GatherOptions())
        return each

    def all_reduce(self, x: Tensor) -> None:
        raise NotImplementedError

    def abort(self) -> None:
        """Stops waiting for peers that are gone. Any thread may call it."""

    def _one_for_each_rank(self, x: Tensor) -> list[Tensor]:
        return [torch.empty_like(x) for _ in range(self.partition.ranks)]


class Gloo(Collectives):
    name = "gloo"

    def __init__(self, partition: Partition, store: Any) -> None:
        gloo = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1")]  # by default, whatever the host's name means
        options._threads, options._timeout = 1, CONNECT_TIMEOUT
        super().__init__(partition, gloo(store, partition.rank, partition.ranks, options))
        self._group._set_default_timeout(NO_TIMEOUT)

    def all_reduce(self, x: Tensor) -> None:
        # Not gloo's all-reduce: its order of summation depends on a row's place in the batch.
        first, second, *others = each = self._one_for_each_rank(x)
        _run(self._group.allgather, [each], [x])
        torch.add(first, second, out=x)
        for other in others:
            x += other


class Nccl(Collectives):
    """The collectives among GPUs. Its calls only queue work, in order with the current stream's."""

    name = "NCCL"

    def __init__(self, partition: Partition, store: Any, device: torch.device) -> None:
        os.environ.update(NCCL_ON_THIS_MACHINE)  # NVLink, PCIe and shared memory still carry the tensors
        options = distributed.ProcessGroupNCCL.Options()
        options._timeout = NO_TIMEOUT
        super().__init__(partition, distributed.ProcessGroupNCCL(store, partition.rank, partition.ranks, options))
        self._group.eager_connect_single_device(device)

    def all_reduce(self, x: Tensor) -> None:
        _run(self._group.allreduce, [x], distributed.AllreduceOptions())

    def abort(self) -> None:
        self._group.abort()


def create_store_file() -> int:
    """The descriptor of a file without a name: only processes that inherit it can join, and none has to remove it.

    Never close it. torch's store reopens it by number, even while being destroyed.
    """
    return os.memfd_create("headway-ranks")


def connect(partition: Partition, store_fd: int, device: torch.device) -> Collectives:
    store = distributed.FileStore(f"/proc/self/fd/{store_fd}", partition.ranks)
    return Nccl(partition, store, device) if device.type == "cuda" else Gloo(partition, store)


def _run(operation: Callable[..., Any], *arguments: object) -> None:
    try:
        operation(*arguments).wait()
    except RuntimeError as error:
        raise ConnectionError(error) from error
