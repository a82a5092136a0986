import math

import pytest

from headway import EngineConfig
from headway.engine.core.capacity import fit_prefixes

GIB = 2**30
BLOCK_BYTES = 16 * 40_960  # SmolLM2-360M's
BLOCKS = 8 * GIB // BLOCK_BYTES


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
    assert fit_prefixes(EngineConfig(**settings), BLOCKS, BLOCK_BYTES, available_bytes, log) == allowed
    assert [logged in message for _, message in log] == [True] * bool(logged)
