"""Lists the queue for users: each sequence's position and state, and why it waits."""

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from headway.scheduling.scheduler import Scheduler
from headway.scheduling.sequence import Sequence

State = Literal["running", "waiting", "preempted"]
Reason = Literal[
    "tokenizing", "restart", "grammar", "slots", "kv_cache", "step_budget", "ahead_of_reader", "slow_reader"
]


@dataclass(frozen=True, slots=True)
class QueueEntry:
    sequence_id: int
    position: int | None  # how many come before it
    state: State
    reason: Reason | None
    due_s: float | None = None  # the deadline by which it is ranked
    preemptions: int = 0
    replica: int | None = None  # where there are several


def list_queue(scheduler: Scheduler, ids: Collection[int] | None, offset: int, limit: int) -> list[QueueEntry]:
    """A page of the order. With `ids`, a page of just those."""
    paused = (sequence for sequence in scheduler.sequences.values() if sequence.paused)
    everyone = enumerate(itertools.chain(scheduler.ranking.in_order(), paused))
    wanted = ((position, sequence) for position, sequence in everyone if ids is None or sequence.id in ids)
    end = offset + limit if ids is None else min(offset + limit, len(ids))
    return [_entry(scheduler, *entry) for entry in itertools.islice(wanted, offset, end)]


def _entry(scheduler: Scheduler, position: int, sequence: Sequence) -> QueueEntry:
    state: State = "running" if sequence.has_slot else "preempted" if sequence.preemptions else "waiting"
    reason = None if sequence.has_slot else _reason_for_waiting(scheduler, sequence)
    due_s = sequence.due_s if sequence.on_target and sequence.due_s < math.inf else None
    return QueueEntry(sequence.id, position, state, reason, due_s, sequence.preemptions)


def _reason_for_waiting(scheduler: Scheduler, sequence: Sequence) -> Reason:
    levels = scheduler.ranking.running_levels
    if sequence.paused:
        return "grammar" if sequence.compiling else "slow_reader"
    if sequence.ahead:
        return "ahead_of_reader"
    if len(levels) == scheduler.limits.slots and levels[-1] <= sequence.level:
        return "slots"
    return "kv_cache" if scheduler.memory_was_short else "step_budget"
