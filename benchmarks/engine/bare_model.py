"""A model on the CPU kernels, with no engine around it."""

import itertools
import math
from dataclasses import dataclass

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
from headway.scheduling.limits import CacheCosts
from headway.scheduling.plan import Chunk
from headway_kernels.backend import Backend

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_SIZE = 16


@dataclass
class BareModel:
    spec: ModelSpec
    model: CausalLM
    cache: KVCache

    def chunk_of(self, token_ids: list[int], *, start: int = 0, number: int = 0) -> Chunk:
        """Chunks of one shape and different numbers have different blocks."""
        end, costs = start + len(token_ids), self.cache.costs
        count = blocks_for(costs, end)
        blocks = iter(range(number * count, (number + 1) * count))
        first, *others = (tuple(itertools.islice(blocks, math.ceil(end / BLOCK_SIZE))) for _ in range(costs.tables))
        before, after = (tuple(itertools.islice(blocks, costs.state_blocks)) for _ in range(2))
        states = {"state": before if start else (), "saves": ((end, after),)} if after else {}
        return Chunk(number, start, tuple(token_ids), first, samples=True, other_tables=tuple(others), **states)


def blocks_for(costs: CacheCosts, tokens: int) -> int:
    return costs.tables * math.ceil(tokens / BLOCK_SIZE) + 2 * costs.state_blocks


def load(name: str, backend: Backend, tokens: int, *, sequences: int = 1, quantization: str | None = None) -> BareModel:
    """With a cache for this many tokens, which this many sequences share."""
    name = str(checkpoint.fetch_gguf(name, None, None, "auto") or name)
    spec = spec_from(checkpoint.fetch_config(name, None))
    source = open_tensors(checkpoint.fetch_files(name, None, with_weights=True))
    weights = WeightLoader(source, source.dtype, backend, ROUNDINGS.get(quantization))
    model = load_model(spec, weights, tokens)
    layout = plan_layout(spec.caches, backend.kv_bytes_per_slot, BLOCK_SIZE, tokens)
    blocks = sequences * blocks_for(layout.costs, math.ceil(tokens / sequences))
    return BareModel(spec, model, KVCache(backend, layout, blocks))
