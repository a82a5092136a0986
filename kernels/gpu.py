"""What the engine needs from a GPU besides kernels. Work goes to the compute stream, unless it names another."""

import gc
from collections.abc import Callable
from typing import Any, Protocol

import psutil
import torch
from torch import Tensor

Work = Callable[[], Tensor]


class Stream(Protocol):
    """A queue of the device's work, which runs in order. Only events order it with another. The host never waits."""

    def run(self, work: Callable[[], object]) -> None:
        """Queue the tensor operations that `work` makes."""

    def record(self) -> Any:
        """An event that happens once the work that is queued now has ended."""

    def wait(self, event: Any) -> None:
        """Hold later work back until an event has happened."""

    def keep(self, tensor: Tensor) -> None:
        """Once another stream's tensor is freed, keep its memory from reuse until this one's work has ended."""


class Gpu(Protocol):
    name: str
    device: torch.device
    capability: int  # as in sm_90
    multiprocessors: int
    shared_bytes: int  # the most shared memory that one program may have
    dtypes: tuple[torch.dtype, ...]  # the preferred one first

    def upload(self, tensor: Tensor) -> Tensor:
        """Queue a copy to the device, without waiting for earlier work."""

    def download(self, tensor: Tensor) -> Work:
        """Queue a copy to the host. Calling the result waits for that copy, and for no later work."""

    def mark(self) -> Callable[[], None]:
        """Calling the result waits for the work that is queued now, and for no later work."""

    def record(self, works: list[Work]) -> list[Work]:
        """Turn each into a graph. They share memory, so what one returns is valid only until the next replay."""

    def open_streams(self) -> tuple[Stream, Stream]:
        """The compute stream, and a new one for copies."""

    def allocate_on_host(self, size: int) -> Tensor:
        """Bytes that the device can copy to and from on its own."""

    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""

    def release_unused(self) -> None:
        """Hand back the memory that torch keeps for reuse."""

    def synchronize(self) -> None:
        """Wait for all queued work, on any stream."""


class CudaStream:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream

    def run(self, work: Callable[[], object]) -> None:
        with torch.cuda.stream(self._stream):
            work()

    def record(self) -> Any:
        return self._stream.record_event()

    def wait(self, event: Any) -> None:
        self._stream.wait_event(event)

    def keep(self, tensor: Tensor) -> None:
        tensor.record_stream(self._stream)


class CudaGpu:
    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16)

    def __init__(self) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device())
        properties = torch.cuda.get_device_properties(self.device)
        self.name: str = properties.name
        self.capability: int = 10 * properties.major + properties.minor
        self.multiprocessors: int = properties.multi_processor_count
        self.shared_bytes: int = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]

    def upload(self, tensor: Tensor) -> Tensor:
        # torch doesn't reuse the pinned buffer before the copy is done.
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> Work:
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
        wait_for_copy = self.mark()

        def wait() -> Tensor:
            wait_for_copy()
            return copy

        return wait

    def mark(self) -> Callable[[], None]:
        done = torch.cuda.Event()
        done.record()
        return done.synchronize

    def record(self, works: list[Work]) -> list[Work]:
        pool = torch.cuda.graph_pool_handle()

        def record_one(work: Work) -> Work:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool):
                output = work()

            def replay() -> Tensor:
                graph.replay()
                return output

            return replay

        for work in works:
            work()  # compiling, and cuBLAS's setup, can't happen during a capture
        return [record_one(work) for work in works]

    def open_streams(self) -> tuple[Stream, Stream]:
        return CudaStream(torch.cuda.current_stream(self.device)), CudaStream(torch.cuda.Stream(self.device))

    def allocate_on_host(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def memory(self) -> tuple[int, int]:
        return torch.cuda.mem_get_info(self.device)

    def release_unused(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)


class HostStream:
    """Does its work at once."""

    def run(self, work: Callable[[], object]) -> None:
        work()

    def record(self) -> None:
        pass

    def wait(self, event: None) -> None:
        pass

    def keep(self, tensor: Tensor) -> None:
        pass


class InterpretedGpu:
    """The host in a GPU's place, for running the CUDA path's code under Triton's interpreter."""

    name = "the interpreter"
    device = torch.device("cpu")
    capability = 90
    multiprocessors = 2
    shared_bytes = 0
    dtypes: tuple[torch.dtype, ...] = (torch.float16, torch.float32)  # the interpreter multiplies bfloat16 wrongly

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, copy=True)

    def download(self, tensor: Tensor) -> Work:
        return tensor.clone().cpu

    def mark(self) -> Callable[[], None]:
        return lambda: None

    def record(self, works: list[Work]) -> list[Work]:
        return works

    def open_streams(self) -> tuple[Stream, Stream]:
        return HostStream(), HostStream()

    def allocate_on_host(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8)

    def memory(self) -> tuple[int, int]:
        free = psutil.virtual_memory().available
        return free, free

    def release_unused(self) -> None:
        pass

    def synchronize(self) -> None:
        pass
