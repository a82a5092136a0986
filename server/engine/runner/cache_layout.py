"""Where each layer's cache lies in a block, and so what a sequence costs.

All blocks have one size, so that any kind of layer can use what another has freed. A block holds its tokens' keys and
values for all layers that keep every token, or for a group of layers with one window, or a part of a recurrent state.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from headway.engine.models.caches import CacheSpec, KVSpec, StateSpec
from headway.scheduling.limits import CacheCosts
from headway_kernels.layers import Heads

MIN_STATE_BLOCK_BYTES = 16 << 10  # for a model with next to no attention
MAX_STATE_BLOCKS = 512  # the scheduler's time for a request grows with them


class Place(NamedTuple):
    """One layer's bytes in the memory, which is [planes, blocks, bytes], and the block table that it goes by."""

    plane: int
    bytes: slice
    table: int


@dataclass(frozen=True)
class CacheLayout:
    block_size: int
    planes: int
    plane_bytes: int  # of one block
    places: tuple[Place, ...]  # by layer
    costs: CacheCosts

    @property
    def block_bytes(self) -> int:
        return self.planes * self.plane_bytes


def plan_layout(
    caches: Sequence[CacheSpec], slot_bytes: Callable[[Heads], int], block_size: int, context: int
) -> CacheLayout:
    """`slot_bytes` is the back end's. A window that the context never fills counts as none."""
    pages: dict[int | None, dict[int, int]] = {}  # by window, the bytes of each layer that has KV of its own
    for layer, cache in enumerate(caches):
        if isinstance(cache, KVSpec) and cache.source is None:
            window = cache.window if cache.window and cache.window < context else None
            pages.setdefault(window, {})[layer] = block_size * slot_bytes(cache.heads)
    first = pages.get(None) or next(iter(pages.values()), {})
    windows = tuple(window for window in pages if window)
    if len(first) == len(caches) and len(set(first.values())) == 1:  # then each layer's blocks lie together
        places = tuple(Place(layer, slice(None), 0) for layer in first)
        return CacheLayout(block_size, len(caches), first[0], places, CacheCosts(not windows, windows))
    return _mixed_layout(caches, pages, sum(first.values()), block_size)


def _mixed_layout(
    caches: Sequence[CacheSpec], pages: dict[int | None, dict[int, int]], first_bytes: int, block_size: int
) -> CacheLayout:
    states = [cache.heads for cache in caches if isinstance(cache, StateSpec)]
    block_bytes = max([first_bytes, *(page for group in pages.values() for page in group.values())])
    state_rows = sum(each.state_rows for each in states)
    if states:
        least_rows = math.ceil(state_rows / MAX_STATE_BLOCKS / 16) * 16
        block_bytes = max(block_bytes, 4 * states[0].value_size * least_rows, 0 if pages else MIN_STATE_BLOCK_BYTES)

    keeps_all = None in pages or not pages
    tables: list[int | None] = []  # each one's window
    places: dict[int, Place] = {}
    for window in sorted(pages, key=bool):
        used = block_bytes
        for layer, page in pages[window].items():
            if used + page > block_bytes:
                tables, used = [*tables, window], 0
            places[layer], used = Place(0, slice(used, used + page), len(tables) - 1), used + page
    for layer, cache in enumerate(caches):
        if isinstance(cache, StateSpec):
            places[layer] = Place(0, slice(None), 0)
        elif cache.source is not None:
            places[layer] = places[cache.source]
    state_blocks = math.ceil(state_rows / states[0].rows_in(block_bytes)) if states else 0
    costs = CacheCosts(keeps_all, tuple(filter(None, tables)), state_blocks)
    return CacheLayout(block_size, 1, block_bytes, tuple(places[layer] for layer in range(len(caches))), costs)
