import psutil
import pytest

from headway_kernels.cpu.backend import CpuBackend


def test_a_new_block_makes_little_more_than_itself_resident():
    cache = CpuBackend("portable", threads=1).allocate_cache(2**30)
    layers, before = cache.chunk(64), psutil.Process().memory_info().rss
    for layer in layers:
        layer[:16384] = 1
    assert psutil.Process().memory_info().rss - before == pytest.approx(64 * 16384, abs=16 << 20)
