import math

import pytest

from headway import EngineConfig
from headway.engine.core.startup.capacity import Sizes, fit_prefixes, lengthen_steps
from headway.engine.runner.cache_layout import CacheLayout
from headway.scheduling.cost import StepCost
from headway.scheduling.limits import CacheCosts

GIB = 2**30
BLOCK_BYTES = 16 * 40_960  # SmolLM2-360M's
BLOCKS = 8 * GIB // BLOCK_BYTES
LAYOUT = CacheLayout(16, 1, BLOCK_BYTES, (), CacheCosts())


@pytest.mark.parametrize(
    ("settings", "available_bytes", "allowed", "logged"),
    [
        ({}, 16 * GIB, 4 * GIB // BLOCK_BYTES, "up to 104,848 tokens (4.0 GiB), a quarter of the available memory"),
        ({}, 64 * GIB, math.inf, "it may fill the KV cache's 209,712 tokens"),
        ({"kv_cache_memory_bytes": 8 * GIB}, 16 * GIB, math.inf, "it may fill the KV cache's"),
        ({"enable_prefix_caching": False}, 16 * GIB, 0, ""),
    ],
)
def test_prefixes_may_fill_the_cache_up_to_a_quarter_of_memory(settings, available_bytes, allowed, logged):
    log = []
    assert fit_prefixes(EngineConfig(**settings), BLOCKS, LAYOUT, available_bytes, log) == allowed
    assert [logged in message for _, message in log] == [True] * bool(logged)


@pytest.mark.parametrize(
    ("token_s", "sparsity", "tokens"), [(0.01, 1, 64), (0.001, 1, 256), (0.01, 4, 128), (0.001, 4, 256), (1, 32, 512)]
)
def test_steps_grow_while_they_stay_short_or_until_each_expert_has_enough_tokens(token_s, sparsity, tokens):
    cost = StepCost([0.01, 0, token_s, 0, 0])
    assert lengthen_steps(Sizes(32, 64, 4096), cost, sparsity, steps_resume=True).step_tokens == tokens


@pytest.mark.parametrize(("sparsity", "tokens"), [(1, 64), (32, 192)])
def test_steps_that_start_again_grow_only_by_what_reading_the_experts_hides(sparsity, tokens):
    cost = StepCost([0.01, 0, 1e-6, 0, 0])
    assert lengthen_steps(Sizes(32, 64, 4096), cost, sparsity, steps_resume=False).step_tokens == tokens
