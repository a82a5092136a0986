"""A GPU whose two streams run their work in any order that the events between them allow."""

import random
from collections import deque

import torch

from headway_kernels.gpu import InterpretedGpu

ORDERS = ["compute first", "copies first", "at random"]


class FakeStream:
    """Its work waits in a queue until something needs it. An event is a stream, and how much it must have done."""

    def __init__(self):
        self.queue = deque()
        self.queued = self.done = 0
        self.kept = []

    def run(self, work):
        self._add(work)

    def wait(self, event):
        self._add(event)

    def record(self):
        return self, self.queued

    def keep(self, tensor):
        self.kept.append(tensor)

    @property
    def is_ready(self):
        return bool(self.queue) and (callable(head := self.queue[0]) or head[0].done >= head[1])

    @torch.inference_mode()
    def advance(self):
        if callable(head := self.queue.popleft()):
            head()
        self.done += 1

    def _add(self, item):
        self.queue.append(item)
        self.queued += 1


class TwoStreamGpu(InterpretedGpu):
    """One stream goes as far as it can before the other makes a move, or they take turns at random."""

    def __init__(self, order, seed=0):
        self.compute, self.copy = FakeStream(), FakeStream()
        self._order, self._rng = order, random.Random(seed)

    def open_streams(self):
        return self.compute, self.copy

    def allocate_on_host(self, size):
        return torch.zeros(size, dtype=torch.uint8)

    def finish(self, *streams):
        while any(stream.queue for stream in streams):
            ready = [stream for stream in (self.compute, self.copy) if stream.is_ready]
            choices = {"compute first": ready[0], "copies first": ready[-1], "at random": self._rng.choice(ready)}
            choices[self._order].advance()

    def synchronize(self):
        self.finish(self.compute, self.copy)
