"""The lines of one batch that this server has leased, from their submission until their results are saved."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

from headway.api.generation.adapter import Caller, ServedModel
from headway.api.http.bodies import work_on_body
from headway.api.http.keys import ApiKey
from headway.api.http.request_log import RequestLog
from headway.batch.lines import InputLine, Json, Problem, Result
from headway.batch.local import answer
from headway.batch.sender import Sender, ServerReply
from headway.engine.client import Observer, RequestState
from headway.errors import INTERNAL_ERROR, whereabouts
from headway.priority_executor import Standing
from headway.scheduling.targets import SchedulingParams
from headway.store.lines import LineResult
from headway.store.paging import StoredRow
from headway.store.usage import Usage

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class OpenLine(Observer):
    """A line that has no result yet. It observes its request, to keep hold of it."""

    own_priority: int | None
    size_bytes: int
    choices: int
    task: asyncio.Task[None]
    claimed_priority: int = 0
    request: RequestState | None = None
    reply_bytes: int = 0

    def on_status(self, request: RequestState) -> None:
        self.request = request

    @property
    def has_started(self) -> bool:
        return bool(self.request and self.request.started)


class RunningBatch:
    """Sends a batch's lines to the engine as its owner would. To its `Sender`, which retries, it is the server."""

    def __init__(
        self, batch: StoredRow, key: ApiKey, model: ServedModel, log: RequestLog, on_result: Callable[[], None]
    ) -> None:
        self.open_lines: dict[int, OpenLine] = {}
        self.results: dict[int, LineResult] = {}  # until they are saved
        self._model = model
        self._log = log
        self._on_result = on_result
        self._sender = Sender(self)
        self.follow(batch, key)

    def follow(self, batch: StoredRow, key: ApiKey) -> None:
        """Takes in the batch's and the key's latest settings."""
        self._batch = batch
        # Its priorities were clamped when they were set, and a key's latency targets are for those who wait.
        self._key = replace(key, best_priority=-(2**31), scheduling=SchedulingParams())
        for line in self.open_lines.values():
            if line.request and line.claimed_priority != (priority := self._priority_of(line)):
                line.claimed_priority = priority
                self._model.engine.reprioritise(line.request, self._model.priority_for(self._key, priority))

    def start(self, row: StoredRow) -> None:
        if row.number not in self.open_lines and row.number not in self.results:  # it may have been leased anew
            task = asyncio.create_task(self._run(row))
            self.open_lines[row.number] = OpenLine(row.priority, row.size_bytes, row.choices, task)

    @property
    def open_choices(self) -> int:
        return sum(line.choices for line in self.open_lines.values())

    def trim_to(self, choices: int) -> None:
        """Lets go of lines beyond so many choices, the latest first, unless they have started."""
        surplus = self.open_choices - choices
        for number, line in reversed(list(self.open_lines.items())):
            if line.choices <= surplus and not line.has_started:
                surplus -= line.choices
                self.open_lines.pop(number).task.cancel()

    def abort(self) -> None:
        while self.open_lines:
            self.open_lines.popitem()[1].task.cancel()

    async def post(self, line: InputLine, body: bytes) -> ServerReply:
        open_line = self.open_lines[line.number]
        open_line.claimed_priority = self._priority_of(open_line)
        caller = Caller(self._key, self._batch.id, str(open_line.claimed_priority))
        standing, observers = Standing(open_line.claimed_priority, self._key.tenant), (self._model.quotas, open_line)
        reply = await answer(self._model, self._log, line.route, body, caller, standing, *observers)
        open_line.reply_bytes = len(reply.body)
        return reply

    async def wait_until_back(self) -> None:
        """There is nothing to wait for: an engine that restarts keeps its requests."""

    def _priority_of(self, line: OpenLine) -> int:
        if self._model.engine.config.scheduling_policy == "fcfs":
            return 0
        return int(self._batch.priority) if line.own_priority is None else line.own_priority

    async def _run(self, row: StoredRow) -> None:
        open_line = self.open_lines[row.number]
        line = InputLine(row.number, row.result_id, row.custom_id, self._batch.endpoint, self._priority_of(open_line))
        try:
            result = await self._sender.send(line, row.body)
            standing = Standing(line.priority, self._key.tenant)
            text = await work_on_body(open_line.reply_bytes, lambda: result.encode(self._batch.id), standing)
        except Exception as error:  # else the line would stay leased, and its batch would never end
            logger.error("A fault in answering a batch's line: %s", whereabouts(error))
            result = Result(line, problem=Problem("server_error", INTERNAL_ERROR))
            text = result.encode()
        self.results[row.number] = _for_the_store(result, text, open_line.request)
        del self.open_lines[row.number]
        self._on_result()


def _for_the_store(result: Result, text: bytes, request: RequestState | None) -> LineResult:
    summary = request.summary if request else None
    if result.problem or not (summary and result.body):
        return LineResult(result.line.number, text, succeeded=False)
    usage = Usage(1, summary.prompt_tokens, summary.cached_tokens, summary.completion_tokens)
    return LineResult(result.line.number, text, True, usage, _reasoning_tokens(result.body), summary.priority)


def _reasoning_tokens(reply: Json | bytes) -> int:
    usage = (reply.get("usage") if isinstance(reply, dict) else None) or {}
    details = usage.get("completion_tokens_details") or usage.get("output_tokens_details") or {}
    return details.get("reasoning_tokens") or 0
