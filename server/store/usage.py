"""What each API key has used, by day and priority."""

import time
from datetime import date, timedelta
from typing import NamedTuple

from sqlalchemy import Connection, select

from headway.store.paging import Record, Viewer, visible_to
from headway.store.tables import upsert, usage

DAY_S = 86_400
EPOCH = date(1970, 1, 1)


class Usage(NamedTuple):
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0  # those of the prompt's that weren't computed
    output_tokens: int = 0

    def plus(self, other: "Usage") -> "Usage":
        return Usage(*map(int.__add__, self, other))

    def tokens(self) -> dict[str, int]:
        return {name: count for name, count in self._asdict().items() if name != "requests"}


class Tally(dict[tuple[int, str, int], Usage]):
    """Usage that is yet to be saved, by day since the epoch, owner and priority."""

    def add(self, owner: str, priority: int, used: Usage) -> None:
        row = int(time.time() // DAY_S), owner, priority
        self[row] = self[row].plus(used) if row in self else used

    def merge(self, other: "Tally") -> None:
        for row, used in other.items():
            self[row] = self.get(row, Usage()).plus(used)


def save(db: Connection, tally: Tally) -> None:
    rows = [
        {"day": EPOCH + timedelta(day), "owner": owner, "priority": priority, **used._asdict()}
        for (day, owner, priority), used in sorted(tally.items())  # servers that lock in one order can't deadlock
    ]
    if rows:
        adding = upsert(db, usage)
        sums = {name: usage.c[name] + adding.excluded[name] for name in Usage._fields}
        db.execute(adding.on_conflict_do_update(index_elements=usage.primary_key.columns, set_=sums), rows)


def between(db: Connection, viewer: Viewer, start: date, end: date, limit: int) -> list[Record]:
    rows = select(usage).where(usage.c.day.between(start, end), visible_to(usage, viewer))
    return list(db.execute(rows.order_by(*usage.primary_key.columns).limit(limit)))
