"""Keeps Python's full garbage collections, which stop a process, away from the times when they would take long."""

import gc
import math
import sys
from collections.abc import Callable

CROWD = 128  # open requests. A full collection takes about 80 µs for each
NEVER = 2**31 - 1


def keep_collections_short(open_requests: Callable[[], int]) -> None:
    """Call it once start-up is over. While many requests are open, a full collection then waits until it would pay.

    Finished requests are freed without one. So it is due only if the memory for each open request has doubled.
    """
    gc.freeze()  # else each one walks all of torch or transformers
    young, middle, old = gc.get_threshold()
    blocks_at_start, least_blocks_each = sys.getallocatedblocks(), math.inf

    def review(phase: str, collection: dict[str, int]) -> None:
        nonlocal least_blocks_each
        if phase != "stop" or collection["generation"] == 0:
            return
        count = open_requests()
        if count < CROWD or collection["generation"] == 2:
            least_blocks_each = math.inf
        is_due = count < CROWD
        if not is_due:
            blocks_each = max(1, sys.getallocatedblocks() - blocks_at_start) / count
            least_blocks_each = min(least_blocks_each, blocks_each)
            is_due = blocks_each > 2 * least_blocks_each
        gc.set_threshold(young, middle, old if is_due else NEVER)

    gc.callbacks.append(review)
