"""A model on the CPU kernels, with no engine around it."""

import math
from dataclasses import dataclass

from headway.engine.models.llama import Llama
from headway.engine.models.spec import ModelSpec, read_spec
from headway.engine.models.weights import Checkpoint, Weights
from headway.engine.runner.kv_cache import KVCache
from headway.engine.weights import checkpoint
from headway.scheduling.plan import Chunk
from headway_kernels.backend import Backend

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_SIZE = 16


@dataclass
class BareModel:
    spec: ModelSpec
    model: Llama
    cache: KVCache
    weight_bytes: int


def load(name: str, backend: Backend, tokens: int) -> BareModel:
    """With a cache for this many tokens."""
    spec = read_spec(checkpoint.fetch_config(name, None))
    source = Checkpoint(checkpoint.fetch_files(name, None, with_weights=True))
    model = Llama(spec, Weights(source, source.dtype, backend.device), backend, tokens)
    cache = KVCache(backend, spec, math.ceil(tokens / BLOCK_SIZE), BLOCK_SIZE)
    return BareModel(spec, model, cache, source.count * backend.bytes_per_weight(source.dtype))


def chunk_of(token_ids: list[int], *, start: int = 0, number: int = 0) -> Chunk:
    """Chunks of one shape and different numbers have different blocks."""
    blocks = math.ceil((start + len(token_ids)) / BLOCK_SIZE)
    return Chunk(number, start, tuple(token_ids), tuple(range(number * blocks, (number + 1) * blocks)), samples=True)
