from collections import Counter

import pytest

from headway.engine.runner.kv_cache import HUGE_PAGE_BYTES, staggered


@pytest.mark.parametrize(("blocks", "block_bytes"), [(8193, 12_288), (4097, 131_072), (2000, 20_480)])
def test_layers_reach_their_huge_pages_at_different_blocks(blocks, block_bytes):
    stride = staggered(blocks, block_bytes)
    eighths = Counter(8 * (layer * stride * block_bytes % HUGE_PAGE_BYTES) // HUGE_PAGE_BYTES for layer in range(32))
    assert 0 <= (stride - blocks) * block_bytes < HUGE_PAGE_BYTES
    assert max(eighths.values()) <= 6
