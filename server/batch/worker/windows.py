"""Decides how many choices of each batch a server keeps in its engine: enough to fill it, and no more."""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from headway.scheduling.sequence import Tenant

WINDOW_IN_SLOTS = 2  # for each priority, so that a slot that frees finds a line waiting
MAX_WINDOWS = 4  # worse priorities than these wait in the store

T = TypeVar("T")


class Demand(NamedTuple):
    """A batch that could run."""

    batch_id: str
    priority: int  # of its best line, as that would run now
    tenant: Tenant
    choices: int


def window_sizes(demands: Sequence[Demand], slots: int, max_queued: int) -> dict[str, int]:
    """Divides each priority's window among keys by their weights, and a key's share evenly among its batches.

    Batches leave half of the queue, and half of each key's allowance in it, to other requests.
    """
    tiers: defaultdict[int, defaultdict[Tenant, dict[str, int]]] = defaultdict(lambda: defaultdict(dict))
    for demand in demands:
        tiers[demand.priority][demand.tenant][demand.batch_id] = demand.choices
    sizes: dict[str, int] = {}
    room = min(MAX_WINDOWS * WINDOW_IN_SLOTS * slots, slots + max_queued // 2)
    room_of = {demand.tenant: int(min(slots + demand.tenant.max_queued / 2, room)) for demand in demands}
    for _, tier in sorted(tiers.items()):
        wanted = {tenant: min(sum(batches.values()), room_of[tenant]) for tenant, batches in tier.items()}
        # The scheduler can only give a key its share if the key has a line there.
        window = min(room, max(WINDOW_IN_SLOTS * slots, len(tier)))
        for tenant, share in _divide(window, wanted, {tenant: tenant.weight for tenant in tier}).items():
            sizes |= _divide(share, tier[tenant], dict.fromkeys(tier[tenant], 1))
            room -= share
            room_of[tenant] -= share
    return sizes


def _divide(places: int, wanted: Mapping[T, int], weights: Mapping[T, float]) -> dict[T, int]:
    """Gives each place to whoever has the fewest for its weight and wants more. Ties go to the earliest."""
    shares = dict.fromkeys(wanted, 0)
    queue = [(0.0, order, each) for order, each in enumerate(wanted) if wanted[each]]
    for _ in range(min(places, sum(wanted.values()))):
        _, order, each = heapq.heappop(queue)
        shares[each] += 1
        if shares[each] < wanted[each]:
            heapq.heappush(queue, (shares[each] / weights[each], order, each))
    return shares
