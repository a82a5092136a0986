"""What each API key has used, by day and priority."""

import time
from datetime import date, timedelta
from typing import NamedTuple

from sqlalchemy import Connection, delete, select

from headway.store.paging import Page, Viewer, visible_to
from headway.store.tables import now, upsert, usage, usage_meters

DAY_S = 86_400
METER_LIFETIME_S = 30 * DAY_S  # after its last save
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


def save_once(db: Connection, meter_id: str, number: int, tally: Tally) -> None:
    """Saves a meter's tally of that number, unless an earlier try has."""
    latest = {"tallies": number, "saved_at": now()}
    row = upsert(db, usage_meters).values(id=meter_id, **latest)
    row = row.on_conflict_do_update(index_elements=["id"], set_=latest, where=usage_meters.c.tallies < number)
    if db.execute(row.returning(usage_meters.c.id)).first():
        save(db, tally)


def forget_old_meters(db: Connection) -> None:
    db.execute(delete(usage_meters).where(usage_meters.c.saved_at < now() - METER_LIFETIME_S))


def save(db: Connection, tally: Tally) -> None:
    """Call it once in a transaction, and last."""
    rows = [
        {"day": EPOCH + timedelta(day), "owner": owner, "priority": priority, **used._asdict()}
        for (day, owner, priority), used in sorted(tally.items())  # servers that lock in one order can't deadlock
    ]
    if rows:
        adding = upsert(db, usage)
        sums = {name: usage.c[name] + adding.excluded[name] for name in Usage._fields}
        db.execute(adding.on_conflict_do_update(index_elements=usage.primary_key.columns, set_=sums), rows)


def between(db: Connection, viewer: Viewer, start: date, end: date, offset: int, limit: int) -> Page:
    rows = select(usage).where(usage.c.day.between(start, end), visible_to(usage, viewer))
    records = list(db.execute(rows.order_by(*usage.primary_key.columns).offset(offset).limit(limit + 1)))
    return Page(records[:limit], len(records) > limit)
