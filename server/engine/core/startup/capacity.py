"""Fits the slots, the context, the KV cache and swap to the model, the settings and the memory at hand."""

import bisect
import logging
import math
from dataclasses import dataclass, replace

from headway.engine.config import EngineConfig
from headway.engine.models.spec import ModelSpec
from headway.engine.process.messages import Log
from headway.engine.runner.cache_layout import CacheLayout
from headway.errors import StartupError
from headway.scheduling.cost import StepCost

GPU_SWAP_BYTES = 4 << 30
LONG_STEPS = 128, 256, 512  # tokens
LONGEST_STEP_S = 0.5  # aborts and listings of the queue wait for a step's end
EXPERT_TOKENS = 32  # with fewer, an expert's product spends much of its time on reading the weights
FREE_EXPERT_TOKENS = 6  # so many take no longer than that reading
USUAL_STATES = 5  # that a sequence holds: two to work in, and its snapshots
PREFIX_SHARE = 0.25  # of the available memory. On the CPU, a block takes memory only once it is used


@dataclass(frozen=True)
class Sizes:
    """The most sequences and tokens in a step, and the most tokens in a sequence."""

    slots: int
    step_tokens: int
    context: int
    # Once the KV cache is allocated:
    cache_bytes: int = 0
    prefix_blocks: float = 0  # how many cached prefixes may fill


def choose_sizes(config: EngineConfig, spec: ModelSpec, log: Log, *, on_gpu: bool) -> Sizes:
    usual = min(spec.max_positions, (spec.pooling and spec.pooling.max_tokens) or spec.max_positions)
    context, reason = config.max_model_len or usual, spec.why_no_more_positions
    if context > spec.max_positions:
        problem = f"--max-model-len is {context}, but the model takes at most {spec.max_positions} tokens."
        raise StartupError(f"{problem} {reason}" if reason else problem)
    if reason and not config.max_model_len:
        log.append((logging.WARNING, f"The context is limited to {context:,} tokens. {reason}"))
    # An urgent arrival has to wait out a step, so steps are only as long as efficiency needs.
    slots, least_step_tokens = (256, 2048) if on_gpu else (32, 64)
    slots = config.max_num_seqs or slots
    return Sizes(slots, config.max_num_batched_tokens or max(least_step_tokens, 2 * slots), context)


def lengthen_steps(sizes: Sizes, cost: StepCost, sparsity: float, *, steps_resume: bool) -> Sizes:
    """For a CPU. Longer steps spread their fixed costs over more tokens, but lose more unless they resume.

    An expert sees one in `sparsity` tokens, so a mixture needs long steps however long they take.
    """
    if not steps_resume:
        return replace(sizes, step_tokens=max(sizes.step_tokens, least_prompt_tokens(sparsity)))
    fitting = [
        tokens
        for tokens in LONG_STEPS
        if cost.alone_s(0, tokens, tokens) <= LONGEST_STEP_S or tokens <= EXPERT_TOKENS * sparsity
    ]
    return replace(sizes, step_tokens=max([sizes.step_tokens, *fitting]))


def least_prompt_tokens(sparsity: float) -> int:
    """Beside streams, on a CPU. With fewer, a mixture would read its experts again for every few tokens of a prompt."""
    return round(FREE_EXPERT_TOKENS * sparsity) if sparsity > 1 else 0


def require_memory(kind: str, available_bytes: int, needs: dict[str, int]) -> None:
    if sum(needs.values()) > available_bytes:
        listed = ", ".join(f"{_size(count)} for {purpose}" for purpose, count in needs.items())
        raise StartupError(f"Too little {kind}: {_size(max(available_bytes, 0))} is available, but it takes {listed}.")


def least_cache_bytes(layout: CacheLayout) -> int:
    """What the shortest request takes."""
    return layout.costs.least_blocks(1, layout.block_size) * layout.block_bytes


def fit_cache(config: EngineConfig, sizes: Sizes, layout: CacheLayout, offered_bytes: int, log: Log) -> tuple[int, int]:
    """The number of blocks, and the longest request that is then sure to finish."""
    block_bytes, costs, size = layout.block_bytes, layout.costs, layout.block_size

    def longest_in(blocks: int) -> int:
        return bisect.bisect_right(range(1, sizes.context + 1), blocks, key=lambda each: costs.least_blocks(each, size))

    if config.kv_cache_memory_bytes:
        blocks = config.kv_cache_memory_bytes // block_bytes
    else:
        # Twice what the slots can fill, so that requests that lose their slot can keep their KV.
        fullest = costs.tables * math.ceil(sizes.context / size) + USUAL_STATES * costs.state_blocks
        blocks = min(2 * sizes.slots * fullest, max(least_cache_bytes(layout), offered_bytes) // block_bytes)
    if not (context := longest_in(blocks)):
        least = least_cache_bytes(layout)
        raise StartupError(f"--kv-cache-memory-bytes must be at least {least}, which the shortest request takes.")

    at_once = blocks / costs.least_blocks(context, size)
    in_a_slot = longest_in(blocks // sizes.slots) if costs.needs_checkpoints else blocks * size // sizes.slots
    summary = (
        f"KV cache: {_capacity(blocks, layout)} ({_size(blocks * block_bytes)}), enough for {at_once:.1f} concurrent "
        f"requests of the full {context:,} tokens, or {in_a_slot:,} tokens in each of the {sizes.slots} slots"
    )
    log.append((logging.INFO, summary))
    if context < sizes.context:
        shortened = (
            f"The context is cut from {sizes.context:,} to {context:,} tokens, so that any request fits the KV cache. "
            "A larger cache lifts that."
        )
        log.append((logging.WARNING, shortened))
    return blocks, context


def fit_prefixes(config: EngineConfig, blocks: int, layout: CacheLayout, available_bytes: float, log: Log) -> float:
    """How many blocks cached prefixes may fill. On a GPU, whose cache is resident anyway, nothing bounds the bytes."""
    if not config.enable_prefix_caching:
        return 0  # what choices shared is of no use to anyone afterwards
    if config.kv_cache_memory_bytes or PREFIX_SHARE * available_bytes >= blocks * layout.block_bytes:
        log.append((logging.INFO, f"Prefix cache: it may fill the KV cache's {_capacity(blocks, layout)}"))
        return math.inf
    allowed = max(1, int(PREFIX_SHARE * available_bytes) // layout.block_bytes)
    summary = (
        f"Prefix cache: up to {_capacity(allowed, layout)} ({_size(allowed * layout.block_bytes)}), a quarter of "
        "the available memory. With --kv-cache-memory-bytes, it may fill the KV cache"
    )
    log.append((logging.INFO, summary))
    return allowed


def fit_swap(config: EngineConfig, block_bytes: int, host_bytes: int, *, on_gpu: bool) -> int:
    """The number of blocks in swap."""
    if config.swap_space is None:
        return min(GPU_SWAP_BYTES, host_bytes // 4) // block_bytes if on_gpu else 0
    swap_bytes = int(config.swap_space * 2**30)
    require_memory("memory", host_bytes, {"--swap-space": swap_bytes})
    return swap_bytes // block_bytes


def _capacity(blocks: int, layout: CacheLayout) -> str:
    """With windows or states, tokens don't all cost the same."""
    return f"{blocks:,} blocks" if layout.costs.needs_checkpoints else f"{blocks * layout.block_size:,} tokens"


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
