"""How a step runs on every rank: rank 0 sends its plan to the others, and alone samples."""

import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

import msgspec
import torch
from torch import Tensor

from headway.engine.distributed.channel import Channel
from headway.engine.distributed.leader import Leader
from headway.engine.models.decoder import Decoder
from headway.engine.runner.base import Draws, Results, Runner, make_batch, sampled_rows
from headway.engine.runner.kv_cache import KVCache
from headway.engine.runner.scoring import Scorings, scored_rows
from headway.errors import EngineUnavailableError
from headway.scheduling.plan import StepPlan


class Step(msgspec.Struct, frozen=True):
    plan: StepPlan
    scorings: Scorings


class LeadingRunner:
    """The followers live as long as it does. `between_layers` must not raise: they would go on with the step."""

    def __init__(self, runner: Runner, leader: Leader) -> None:
        self._runner = runner
        self._leader = leader
        weakref.finalize(self, leader.end)

    def submit(self, plan: StepPlan, draws: Draws, scorings: Scorings, between_layers: Callable[[], None]) -> None:
        with _ctrl_c_put_off(), self._leader.in_lockstep(EngineUnavailableError):
            self._leader.tell(Step(StepPlan(plan.chunks, plan.transfers), scorings))
            self._runner.submit(plan, draws, scorings, between_layers)

    def collect(self) -> Results:
        results = self._runner.collect()
        self._leader.check(EngineUnavailableError)  # a GPU's step that lost a rank ends with nonsense
        return results

    def reset(self) -> None:
        self._runner.reset()


class FollowingRunner:
    """Calls the model just as `CpuRunner` and `GpuRunner` do on rank 0, and has no results."""

    def __init__(self, model: Decoder, cache: KVCache, upload: Callable[[Tensor], Tensor]) -> None:
        self._model = model
        self._cache = cache
        self._upload = upload

    @torch.inference_mode()
    def submit(self, plan: StepPlan, draws: Draws, scorings: Scorings, between_layers: Callable[[], None]) -> None:
        self._cache.transfer(plan.transfers)
        if not plan.chunks:
            return
        batch = make_batch(plan.chunks, self._cache.block_size).moved(self._upload)
        token_ids = torch.empty_like(batch.positions)  # the model takes rank 0's, which alone can fill placeholders
        hidden = self._model.forward(token_ids, batch, self._cache.layers, between_layers)
        for _, rows, _ in scored_rows(plan.chunks, scorings):
            self._model.logits(hidden, self._upload(rows))
        self._model.logits(hidden, self._upload(sampled_rows(plan.chunks)))

    def collect(self) -> Results:
        return Results({}, [])

    def reset(self) -> None:
        pass


def follow(channel: Channel, runner: Runner) -> NoReturn:
    while True:
        step = channel.receive(Step)
        runner.submit(step.plan, {}, step.scorings, lambda: None)


@contextmanager
def _ctrl_c_put_off() -> Iterator[None]:
    """`LLMEngine` goes on after Ctrl-C, which it couldn't with the followers halfway through a step."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    pressed = threading.Event()
    signal.signal(signal.SIGINT, lambda *_: pressed.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed.is_set():
            handler(signal.SIGINT, None)
