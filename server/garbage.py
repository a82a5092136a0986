"""Keeps Python's full garbage collections, which stop a process, away from the times when they would take long."""

import gc
from collections.abc import Callable

import psutil

CROWD = 128  # open requests. A full collection takes about 80 µs for each
BYTES_PER_REQUEST, SPARE_BYTES = 64 << 10, 256 << 20
NEVER = 2**31 - 1


def keep_collections_short(open_requests: Callable[[], int]) -> None:
    """Call it once start-up is over.

    While many requests are open, a full collection then waits until memory has grown by more than they explain.
    """
    gc.freeze()  # else each one walks all of torch or transformers
    young, middle, old = gc.get_threshold()
    process = psutil.Process()
    bytes_before, most_requests = process.memory_info().rss, 0  # at the last full collection, and since

    def review(phase: str, collection: dict[str, int]) -> None:
        nonlocal bytes_before, most_requests
        if phase != "stop" or collection["generation"] == 0:
            return
        count, resident_bytes = open_requests(), process.memory_info().rss
        if collection["generation"] == 2:
            bytes_before, most_requests = resident_bytes, 0
        most_requests = max(most_requests, count)
        is_due = count < CROWD or resident_bytes > bytes_before + SPARE_BYTES + most_requests * BYTES_PER_REQUEST
        gc.set_threshold(young, middle, old if is_due else NEVER)

    gc.callbacks.append(review)
