"""Keeps the engine supplied with the lines of running batches: it trades their results for new leases."""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence

from sqlalchemy import Connection

from headway.api.generation.adapter import ServedModel
from headway.api.http.keys import Keys
from headway.api.http.request_log import RequestLog
from headway.batch.worker.running import RunningBatch
from headway.batch.worker.windows import Demand, window_sizes
from headway.store import lines, workers
from headway.store.paging import StoredRow

MAX_WINDOW_BYTES = 16 << 20  # of one batch's lines. Beyond it, the window holds fewer lines


class Dispatcher:
    def __init__(self, model: ServedModel, keys: Keys, worker_id: str, ask_for_round: Callable[[], None]) -> None:
        self._model = model
        self._keys = keys
        self._worker_id = worker_id
        self._ask_for_round = ask_for_round
        self._log = RequestLog(keys, model.settings)
        self._running: dict[str, RunningBatch] = {}
        self._slots = 0

    @property
    def holds_lines(self) -> bool:
        return bool(self._running)

    async def exchange(self, runnable: Sequence[StoredRow]) -> None:
        """Runs one round. Lines of any other batch are stopped and given back."""
        wanted = self._resize_windows(runnable)
        results = {id: list(each.results.values()) for id, each in self._running.items() if each.results}
        held = {(id, number) for id, each in self._running.items() for number in (*each.open_lines, *each.results)}
        if not self._running:
            return
        leased = await self._model.store.write(_exchange, self._worker_id, results, held, wanted)
        for id, saved in results.items():
            for result in saved:
                del self._running[id].results[result.number]
        for row in leased:
            self._running[row.batch_id].start(row)
        self._running = {id: each for id, each in self._running.items() if each.open_lines or each.results}
        if results and not any(each.open_lines for each in self._running.values()):
            self._ask_for_round()  # a batch may have ended

    def _resize_windows(self, runnable: Sequence[StoredRow]) -> list[tuple[StoredRow, int, int]]:
        """Returns what to lease: for each batch that has room, how many choices and bytes."""
        for id in self._running.keys() - {batch.id for batch in runnable}:
            self._running[id].abort()
        sizes, wanted = self._window_sizes(runnable), []
        for batch in runnable:
            size, key = sizes.get(batch.id, 0), self._keys.named(batch.owner)
            if size and batch.id not in self._running:
                self._running[batch.id] = RunningBatch(batch, key, self._model, self._log, self._note_result)
            if running := self._running.get(batch.id):
                running.follow(batch, key)
                running.trim_to(size)
                room_bytes = MAX_WINDOW_BYTES - sum(line.size_bytes for line in running.open_lines.values())
                if size > running.open_choices and room_bytes > 0:
                    wanted.append((batch, size - running.open_choices, room_bytes))
        return wanted

    def _window_sizes(self, runnable: Sequence[StoredRow]) -> dict[str, int]:
        if not runnable or self._model.engine.status == "draining" or self._model.store.is_full:
            return {}
        load = self._model.engine.load()
        self._slots = load.slots
        return window_sizes([*filter(None, map(self._demand_of, runnable))], load.slots, load.max_queued_reqs)

    def _demand_of(self, batch: StoredRow) -> Demand | None:
        """It goes by the lines that this server holds or could lease, whose priorities may not be the batch's."""
        key, running = self._keys.named(batch.owner), self._running.get(batch.id)
        free = [batch.priority] if batch.has_plain_lines else []
        if batch.best_own_priority is not None:
            free.append(batch.best_own_priority)
        held = [line.own_priority for line in running.open_lines.values()] if running else []
        if not (free or held) or self._model.quotas.refuses(key):
            return None
        best = min(batch.priority if own is None else own for own in (*free, *held))
        choices = running.open_choices if running and not free else sys.maxsize
        return Demand(batch.id, self._model.quotas.demoted(key, best), key.tenant, choices)

    def _note_result(self) -> None:
        """A round costs a commit, so results wait for the next one unless the engine would run short of lines."""
        running = self._running.values()
        if 2 * sum(len(each.results) for each in running) >= min(self._slots, sum(len(e.open_lines) for e in running)):
            self._ask_for_round()


def _exchange(
    db: Connection,
    worker_id: str,
    results: Mapping[str, Sequence[lines.LineResult]],
    held: Collection[tuple[str, int]],
    wanted: Sequence[tuple[StoredRow, int, int]],
) -> list[StoredRow]:
    workers.renew(db, worker_id)
    lines.save_results(db, results)
    lines.release_all_but(db, worker_id, held)
    return [row for batch, choices, size in wanted for row in lines.lease(db, batch, worker_id, choices, size)]
