"""Sets up swap at start: host memory for KV blocks, and what it costs to move one."""

import logging

import torch

from headway.engine.config import EngineConfig
from headway.engine.core.capacity import fit_swap
from headway.engine.core.profiler import Profiler
from headway.engine.process.messages import Log
from headway.engine.runner.kv_cache import KVCache
from headway.scheduling.cost import StepCost
from headway.scheduling.plan import SwapLimits
from headway_kernels.gpu import Gpu


def add_swap(
    config: EngineConfig,
    cache: KVCache,
    gpu: Gpu | None,
    block_bytes: int,
    host_bytes: int,
    profiler: Profiler,
    step_cost: StepCost,
    log: Log,
) -> SwapLimits:
    blocks = fit_swap(config, block_bytes, host_bytes, on_gpu=bool(gpu and gpu.device.type != "cpu"))
    if not blocks:
        return SwapLimits()
    cache.add_swap(blocks, gpu.allocate_on_host if gpu else lambda size: torch.empty(size, dtype=torch.uint8))
    cost, tokens = profiler.measure_block_cost(step_cost), blocks * cache.block_size
    log.append((logging.INFO, f"Swap: {tokens:,} tokens; a block's round trip costs {cost:.2f} tokens' time"))
    return SwapLimits(blocks, cost)
