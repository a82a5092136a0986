"""Fits the KV cache and the context length to the model, the settings and the memory at hand."""

import logging
import math
from dataclasses import dataclass

from headway.engine.config import EngineConfig
from headway.errors import StartupError

WORKING_BYTES = 256 << 20  # activations, logits, and the tensor that is being packed


@dataclass(frozen=True)
class Capacity:
    blocks: int
    max_model_len: int
    log: list[tuple[int, str]]


def plan_capacity(
    config: EngineConfig, *, model_context: int, weight_bytes: int, token_bytes: int, available_bytes: int
) -> Capacity:
    wanted_context = config.max_model_len or model_context
    if wanted_context > model_context:
        raise StartupError(f"--max-model-len is {wanted_context}, but the model takes at most {model_context} tokens.")
    block_bytes = token_bytes * config.block_size
    spare_bytes = available_bytes - weight_bytes - WORKING_BYTES
    least_cache_bytes = config.kv_cache_memory_bytes or 2 * block_bytes
    if spare_bytes < least_cache_bytes:
        raise StartupError(
            f"Too little memory: {_size(available_bytes)} is available, but the weights need {_size(weight_bytes)}, "
            f"working space {_size(WORKING_BYTES)} and the KV cache (--kv-cache-memory-bytes) "
            f"{_size(least_cache_bytes)}."
        )

    if config.kv_cache_memory_bytes:
        blocks = config.kv_cache_memory_bytes // block_bytes
    else:
        # Twice what the slots can fill, so that requests that lose their slot can keep their KV.
        useful_blocks = 2 * config.max_num_seqs * math.ceil(wanted_context / config.block_size)
        blocks = min(useful_blocks, spare_bytes // 2 // block_bytes)
    if blocks == 0:
        raise StartupError(f"--kv-cache-memory-bytes must be at least {block_bytes}, the size of one block.")

    tokens = blocks * config.block_size
    context = min(wanted_context, tokens)
    summary = (
        f"KV cache: {tokens:,} tokens ({_size(blocks * block_bytes)}), enough for {tokens / context:.1f} concurrent "
        f"requests of the full {context:,} tokens, or {tokens // config.max_num_seqs:,} tokens in each of the "
        f"{config.max_num_seqs} slots"
    )
    log = [(logging.INFO, summary)]
    if context < wanted_context:
        shortened = (
            f"The context is cut from {wanted_context:,} to {context:,} tokens, so that any request fits the KV cache. "
            "A larger --kv-cache-memory-bytes lifts that."
        )
        log.append((logging.WARNING, shortened))
    return Capacity(blocks, context, log)


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
