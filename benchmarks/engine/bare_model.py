"""A model on the CPU kernels, with no engine around it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from headway.engine.models.config_files import spec_from
from headway.engine.models.loader import load_model
from headway.engine.models.registry import CausalLM
from headway.engine.models.spec import ModelSpec
from headway.engine.runner.cache_layout import plan_layout
from headway.engine.runner.kv_cache import KVCache
from headway.engine.weights import checkpoint
from headway.engine.weights.loader import WeightLoader
from headway.engine.weights.rounding import ROUNDINGS
from headway.engine.weights.sources import open_tensors
from headway.scheduling.plan import Chunk
from headway_kernels.backend import Backend, Matrix

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_SIZE = 16


@dataclass
class BareModel:
    spec: ModelSpec
    model: CausalLM
    cache: KVCache
    weight_bytes: int


def load(name: str, backend: Backend, tokens: int, *, quantization: str | None = None) -> BareModel:
    """With a cache for this many tokens."""
    name = str(checkpoint.fetch_gguf(name, None, None, "auto") or name)
    spec = spec_from(checkpoint.fetch_config(name, None))
    source = open_tensors(checkpoint.fetch_files(name, None, with_weights=True))
    weights = WeightLoader(source, source.dtype, backend, ROUNDINGS.get(quantization))
    sizes: list[int] = []

    def counted(pack: Callable[..., Matrix], *weights: object, **options: object) -> Matrix:
        sizes.append((matrix := pack(*weights, **options)).nbytes)
        return matrix

    backend.pack, backend.pack_gated = partial(counted, backend.pack), partial(counted, backend.pack_gated)
    model = load_model(spec, weights, tokens)
    layout = plan_layout(spec.caches, backend.kv_bytes_per_slot, BLOCK_SIZE, tokens)
    cache = KVCache(backend, layout, math.ceil(tokens / BLOCK_SIZE))
    return BareModel(spec, model, cache, sum(sizes))


def chunk_of(token_ids: list[int], *, start: int = 0, number: int = 0) -> Chunk:
    """Chunks of one shape and different numbers have different blocks."""
    blocks = math.ceil((start + len(token_ids)) / BLOCK_SIZE)
    return Chunk(number, start, tuple(token_ids), tuple(range(number * blocks, (number + 1) * blocks)), samples=True)
