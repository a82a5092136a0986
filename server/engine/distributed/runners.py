"""How a step runs on every rank: rank 0 sends its plan to the others, and alone samples."""

import weakref
from collections.abc import Callable, Sequence
from typing import NoReturn

import msgspec
import torch
from torch import Tensor

from headway.engine.distributed.channel import Channel
from headway.engine.distributed.coordinator import Leader
from headway.engine.runner.base import Draws, ModelRunner, Pending, Runner, StepResults
from headway.engine.runner.scoring import Scorings
from headway.errors import EngineUnavailableError
from headway.interrupts import ctrl_c_put_off
from headway.scheduling.plan import Chunk, StepPlan


class FollowerStep(msgspec.Struct, frozen=True):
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


class FollowerRunner(ModelRunner):
    """Another rank's runner. It calls the model just as rank 0's does, and has no results."""

    def _token_ids(self, chunks: Sequence[Chunk]) -> Tensor:
        """Only room for them: the model takes rank 0's, which alone can fill placeholders."""
        count = sum(len(chunk.token_ids) for chunk in chunks)
        return torch.empty(count, dtype=torch.int64, device=self._cache.layers[0].device)

    def _score(self, logits: Tensor, next_ids: Tensor, alternatives: int) -> Pending:
        return list

    def _sample(self, logits: Tensor | None, draws: Draws, token_ids: Tensor, rows: Tensor) -> Pending:
        return list


def follow(channel: Channel, runner: Runner) -> NoReturn:
    """A follower's loop: run each step that rank 0 sends."""
    while True:
        step = channel.receive(FollowerStep)
        runner.submit(step.plan, {}, step.scorings, lambda: None)
        runner.collect()
