"""What the scheduler has to work with."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class SwapLimits:
    blocks: int = 0
    block_cost_tokens: float = 0  # moving a block out and back takes as long as computing this many tokens


@dataclass(frozen=True, slots=True)
class Limits:
    slots: int
    step_tokens: int
    blocks: int
    block_size: int
    fcfs: bool = False  # neither keys nor targets change the order
    prompts_run_alone: bool = True  # no worse priority shares a step with a prompt
    swap: SwapLimits = SwapLimits()
    max_step_s: float = math.inf
    max_starvation_s: float = math.inf
    starvation_share: float = 0
    cache_allowance: float = math.inf  # blocks that prefixes may fill; past that, only half as many beyond peak use
    draft_tokens: int = 0  # the most for one sequence in one step
