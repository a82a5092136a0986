"""Checks a new batch's file, and queues its lines. One malformed line fails the batch before anything has run."""

import asyncio
import io
import json
import logging
import random
import tempfile
from collections.abc import Iterator
from itertools import starmap

from headway.api.generation.adapter import ServedModel
from headway.api.generation.paths import GENERATING_PATHS
from headway.api.http.schema import int_if_whole
from headway.api.pooling.adapter import MAX_INPUTS
from headway.api.pooling.scores import DOCUMENT_FIELDS
from headway.batch.lines import Defaults, InputLine, Json, LineParser, ParsedLine, Problem
from headway.batch.reader import numbered_lines
from headway.batch.worker.prefixes import prefix_key
from headway.engine.processing.submission import MAX_CHOICES
from headway.errors import BatchError, InvalidRequestError, NotFoundError, StoreFullError
from headway.store import batches, files, lines
from headway.store.paging import StoredRow
from headway.throttling import computed_in_slices, empty, throttle, throttled

logger = logging.getLogger(__name__)

MAX_LINES = 1_000_000
MAX_ID_CHARACTERS = 4096
MAX_ERRORS = 100
LINES_IN_A_WRITE = 200
LINE_BYTES = 200  # for a queued line, besides its texts
FILE_NAME = "The file"


class Validation:
    """One batch's validation, which its worker has claimed. If it is interrupted, the next one starts afresh."""

    def __init__(self, batch: StoredRow, model: ServedModel, worker_id: str) -> None:
        self._batch = batch
        self._model = model
        self._store = model.store
        self._priority: int = batch.priority
        self._worker_id = worker_id
        self._parser = LineParser(Defaults(seeds=random.Random(model.engine.config.seed)))
        self._errors: list[Json] = []
        self._adapters: set[str] = set()
        self._total = self._lines_bytes = self._unknown_models = 0

    async def run(self) -> None:
        batch_id, store = self._batch.id, self._store
        await self._discard_lines()
        with tempfile.TemporaryFile() as copy:
            try:
                self._check_endpoint()
                await self._download_to(copy)
                await self._queue_lines_of(copy)
            except BatchError as error:
                self._note(Problem("invalid_file", str(error)))
            await empty(self._priority, copy)
        if not self._errors:
            await self._check_whole()
        if self._errors:
            await self._discard_lines()
            await store.write(batches.fail, batch_id, self._worker_id, self._errors[:MAX_ERRORS])
            logger.info("%s failed: its file has errors", batch_id)
        else:
            adapters = sorted(self._adapters)
            await store.write(batches.start, batch_id, self._worker_id, self._total, self._lines_bytes, adapters)
            logger.info("%s has started, with %d lines", batch_id, self._total)

    def _check_endpoint(self) -> None:
        try:
            self._model.check_path(self._batch.endpoint)
        except InvalidRequestError as error:
            self._note(Problem(str(error.code), str(error)))

    async def _check_whole(self) -> None:
        if not self._total:
            self._note(Problem("empty_file", "The file has no requests."))
        elif self._unknown_models == self._total:  # as in a file that was written for another provider
            self._note(Problem("model_not_found", f"No line is for this server's model, {self._model.name!r}."))
        elif (extra_bytes := self._lines_bytes - self._batch.lines_bytes) > 0:
            # Only the file's size was reserved. If short lines take more, they must not pause everyone's batches.
            try:
                await self._store.require_room(extra_bytes, "The batch's lines")
            except StoreFullError as error:
                self._note(Problem("store_full", str(error)))

    async def _discard_lines(self) -> None:
        while await throttle(self._priority, self._store.write(lines.discard_some, self._batch.id, self._worker_id)):
            pass

    async def _download_to(self, copy: io.BufferedRandom) -> None:
        try:
            file = await self._store.read(files.find_even_if_deleted, self._batch.input_file_id)
            async for piece in throttled(self._priority, files.content_of(self._store, file)):
                await asyncio.to_thread(copy.write, piece)
        except NotFoundError:
            raise BatchError("The file was deleted just as the batch was created.") from None

    async def _queue_lines_of(self, file: io.BufferedRandom) -> None:
        def read() -> Iterator[tuple[int, str]]:
            file.seek(0)
            return numbered_lines(file, FILE_NAME, MAX_LINES)

        # Merely reading is many times quicker, so a file with too many lines is refused at once.
        async for _ in computed_in_slices(self._priority, (number for number, _ in read())):
            pass
        some, some_bytes = [], 0
        async for line in computed_in_slices(self._priority, starmap(self._check, read())):
            if len(self._errors) >= MAX_ERRORS:
                break
            if line:
                some.append(line)
                some_bytes += line.size_bytes
                if len(some) == LINES_IN_A_WRITE or some_bytes >= files.PIECE_BYTES:
                    await self._queue(some)
                    some, some_bytes = [], 0
        if some:
            await self._queue(some)

    async def _queue(self, some: list[lines.NewLine]) -> None:
        await throttle(self._priority, self._store.grow(lines.add, self._batch.id, self._worker_id, some))

    def _check(self, number: int, text: str) -> lines.NewLine | None:
        """The line to queue. After a bad one there are none, and the rest are only searched for more."""
        parsed = self._parser.parse(number, text)
        if problem := parsed.line.problem or self._objection(parsed.line):
            self._note(problem, number)
        return None if self._errors else self._accept(parsed)

    def _objection(self, line: InputLine) -> Problem | None:
        """What a stored batch can't take, though `run-batch` could."""
        if line.route != self._batch.endpoint:
            return Problem(
                "mismatched_url", f"url is {line.route}, but the batch's endpoint is {self._batch.endpoint}."
            )
        if len(line.custom_id or "") > MAX_ID_CHARACTERS:
            return Problem("invalid_custom_id", f"custom_id may have at most {MAX_ID_CHARACTERS} characters.")
        return None

    def _accept(self, parsed: ParsedLine) -> lines.NewLine:
        line, key = parsed.line, prefix_key(parsed.fields)
        self._note_model(str(parsed.fields.get("model") or ""))
        size_bytes = LINE_BYTES + len(parsed.body) + len(json.dumps(line.custom_id)) + 2 * len(key)
        self._total += 1
        self._lines_bytes += size_bytes
        priority = max(line.priority, self._batch.best_priority) if parsed.has_priority else None
        choices = _choices_of(parsed.fields) if line.route in GENERATING_PATHS else _inputs_of(parsed.fields)
        return lines.NewLine(line.number, priority, key, size_bytes, choices, line.id, line.custom_id, parsed.body)

    def _note_model(self, name: str) -> None:
        if name in self._batch.adapters:
            self._adapters.add(name)
            return
        try:
            self._model.resolve(name)
        except InvalidRequestError:
            self._unknown_models += 1

    def _note(self, problem: Problem, number: int | None = None) -> None:
        self._errors.append({"code": problem.code, "message": problem.message, "param": None, "line": number})


def _choices_of(body: Json) -> int:
    """How many sequences the request makes, if it is valid."""
    n = int_if_whole(body.get("n"))
    return min(_texts_in(body.get("prompt")) * (n if isinstance(n, int) and n > 0 else 1), MAX_CHOICES)


def _inputs_of(body: Json) -> int:
    """The same for a request for embeddings or scores, but for any queries that are inputs of their own."""
    return min(max(_texts_in(body.get(name)) for name in ("input", *DOCUMENT_FIELDS)), MAX_INPUTS)


def _texts_in(value: object) -> int:
    """A list of token ids is one text."""
    return len(value) if isinstance(value, list) and value and not isinstance(value[0], int) else 1
