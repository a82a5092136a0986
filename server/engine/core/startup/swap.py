"""Sets up swap at start: host memory for KV blocks, and what it costs to move one."""

import logging

from headway.engine.config import EngineConfig
from headway.engine.core.startup.capacity import fit_swap
from headway.engine.core.startup.profiler import Profiler
from headway.engine.process.messages import Log
from headway.engine.runner.kv_cache import KVCache
from headway.scheduling.cost import StepCost
from headway.scheduling.limits import SwapLimits
from headway_kernels.gpu import Gpu

STAGING_BLOCKS = 256  # what two full steps overwrite, by default
MAX_STAGING_BYTES = 512 << 20


def staging_bytes(config: EngineConfig, block_bytes: int) -> int:
    """The GPU's memory through which the copy stream moves blocks."""
    if not config.previews("copy-stream") or config.swap_space == 0:
        return 0
    return max(1, min(STAGING_BLOCKS, MAX_STAGING_BYTES // block_bytes)) * block_bytes


def add_swap(
    config: EngineConfig,
    cache: KVCache,
    gpu: Gpu | None,
    host_bytes: int,
    profiler: Profiler,
    step_cost: StepCost,
    log: Log,
) -> SwapLimits:
    block_bytes = cache.block_bytes
    swapped_bytes = block_bytes + (cache.companion.block_bytes if cache.companion else 0)
    blocks = fit_swap(config, swapped_bytes, host_bytes, on_gpu=bool(gpu and gpu.device.type != "cpu"))
    if not blocks:
        return SwapLimits()
    cache.add_swap(blocks, gpu, staging_blocks=staging_bytes(config, block_bytes) // block_bytes)
    cost, tokens = profiler.measure_block_cost(step_cost, blocks), blocks * cache.block_size
    log.append((logging.INFO, f"Swap: {tokens:,} tokens; a block's round trip costs {cost:.2f} tokens' time"))
    if not config.enable_prefix_caching or (gpu and not config.previews("host-prefixes")):
        return SwapLimits(blocks, cost)
    pays = cost < cache.block_size
    verdict = "evicted prefixes move to swap" if pays else "off, since computing a block is quicker than its round trip"
    log.append((logging.INFO, f"Host tier: {verdict}"))
    return SwapLimits(blocks, cost, keeps_prefixes=pays)
