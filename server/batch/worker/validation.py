"""Checks a new batch's file, and queues its lines. One malformed line fails the batch before anything has run."""

import asyncio
import io
import logging
import random
import tempfile
from collections.abc import Iterator

from headway.api.generation.adapter import ServedModel
from headway.batch.lines import Defaults, Json, LineParser, ParsedLine, Problem
from headway.batch.reader import numbered_lines
from headway.batch.worker.prefixes import prefix_key
from headway.errors import BatchError, NotFoundError
from headway.priority_executor import Standing, executor
from headway.store import batches, files, lines
from headway.store.paging import Record
from headway.throttling import throttle, throttled

logger = logging.getLogger(__name__)

MAX_LINES = 1_000_000
MAX_ERRORS = 100
FILE_NAME = "The file"


class Validation:
    """One batch's validation, which its worker has claimed. If it is interrupted, the next one starts afresh."""

    def __init__(self, batch: Record, model: ServedModel, standing: Standing, worker_id: str) -> None:
        self._batch = batch
        self._model = model
        self._store = model.store
        self._standing = standing
        self._worker_id = worker_id
        self._parser = LineParser(Defaults(seeds=random.Random(model.engine.config.seed)))
        self._errors: list[Json] = []
        self._adapters: set[str] = set()
        self._total = self._lines_bytes = 0

    async def run(self) -> None:
        batch_id, store = self._batch.id, self._store
        await self._discard_lines()
        with tempfile.TemporaryFile() as copy:
            try:
                await self._download_to(copy)
                await self._queue_lines_of(copy)
            except BatchError as error:
                self._note(Problem("invalid_file", str(error)))
        if not (self._total or self._errors):
            self._note(Problem("empty_file", "The file has no requests."))
        if self._errors:
            await self._discard_lines()
            await store.write(batches.fail, batch_id, self._worker_id, self._errors)
            logger.info("%s failed: its file has errors", batch_id)
        else:
            adapters = sorted(self._adapters)
            await store.write(batches.start, batch_id, self._worker_id, self._total, self._lines_bytes, adapters)
            logger.info("%s has started, with %d lines", batch_id, self._total)

    async def _discard_lines(self) -> None:
        while await throttle(self._standing, self._store.write(lines.discard_some, self._batch.id, self._worker_id)):
            pass

    async def _download_to(self, copy: io.BufferedRandom) -> None:
        try:
            file = await self._store.read(files.find_even_if_deleted, self._batch.input_file_id)
            async for piece in throttled(self._standing, files.content_of(self._store, file)):
                await asyncio.to_thread(copy.write, piece)
        except NotFoundError:
            raise BatchError("The file was deleted just as the batch was created.") from None

    async def _queue_lines_of(self, file: io.BufferedRandom) -> None:
        def read() -> Iterator[tuple[int, str]]:
            file.seek(0)
            return numbered_lines(file, FILE_NAME, MAX_LINES)

        # Merely reading is many times quicker, so a file with too many lines is refused at once.
        await executor().run(self._standing, lambda: sum(1 for _ in read()))
        unread = read()
        while some := await executor().run(self._standing, lambda: self._check_some(unread)):
            await throttle(self._standing, self._store.grow(lines.add, self._batch.id, self._worker_id, some))

    def _check_some(self, unread: Iterator[tuple[int, str]]) -> list[lines.NewLine]:
        """The next lines to queue. After a bad one there are none, and the rest are only searched for more."""
        some, full_at_bytes = [], self._lines_bytes + files.PIECE_BYTES
        for number, text in unread:
            parsed = self._parser.parse(number, text)
            if problem := parsed.line.problem or self._mismatch(parsed.line.route):
                self._note(problem, number)
                if len(self._errors) == MAX_ERRORS:
                    break
            elif not self._errors:
                some.append(self._accept(parsed))
                if len(some) == lines.LINES_IN_A_SLICE or self._lines_bytes >= full_at_bytes:
                    break
        return [] if self._errors else some

    def _mismatch(self, route: str) -> Problem | None:
        if route == self._batch.endpoint:
            return None
        return Problem("mismatched_url", f"url is {route}, but the batch's endpoint is {self._batch.endpoint}.")

    def _accept(self, parsed: ParsedLine) -> lines.NewLine:
        line, name = parsed.line, parsed.fields.get("model")
        if isinstance(name, str) and self._model.has_adapter(name):
            self._adapters.add(name)
        self._total += 1
        self._lines_bytes += len(parsed.body)
        priority = max(line.priority, self._batch.best_priority) if parsed.has_priority else None
        return lines.NewLine(line.number, priority, prefix_key(parsed.fields), line.id, line.custom_id, parsed.body)

    def _note(self, problem: Problem, number: int | None = None) -> None:
        self._errors.append({"code": problem.code, "message": problem.message, "param": None, "line": number})
