"""Sends each line to a server until it has a result, with retries and flow control."""

import asyncio
import heapq
import itertools
import json
import logging
import math
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from functools import partial
from typing import Protocol

from headway.api.http.bodies import work_on_body
from headway.batch.lines import InputLine, Json, Problem, Result
from headway.priority_executor import Standing

logger = logging.getLogger(__name__)

TRIES = 3  # after that many failures at a server that is up, the line is taken to be their cause
RETRY_AFTER_S = 1, 600  # the server's word counts within these bounds
WIDEN_S = 1  # after so long without a refusal, the queue may have more room


@dataclass(frozen=True)
class ServerReply:
    status: int
    body: bytes
    retry_after: str | None
    is_verbatim: bool = False  # a success that can go into its result unread. Reading many numbers would hold the GIL


class NoReplyError(Exception):
    """The connection couldn't be made, or broke."""


class Recipient(Protocol):
    """What answers lines, whether that is in this process or at a URL."""

    async def post(self, line: InputLine, body: bytes) -> ServerReply: ...

    async def wait_until_back(self) -> None:
        """Waits, after a request has failed, for a sign that another try could go better."""


class Server(Recipient, Protocol):
    """What a run of `run-batch` needs besides."""

    concurrency: int  # enough open requests to keep it busy

    async def watch(self) -> None:
        """Runs beside the requests, and raises `HeadwayError` once the server is gone for good."""


class Sender:
    def __init__(self, server: Recipient) -> None:
        self._server = server
        self._window = SendWindow()
        self._refusals_logged: set[int] = set()

    async def send(self, line: InputLine, body: bytes) -> Result:
        result = await self._try(line, body)
        for _ in range(TRIES - 1):
            if not result.is_servers_fault:
                break
            await self._server.wait_until_back()
            result = await self._try(line, body)
        if result.is_servers_fault:
            await self._server.wait_until_back()  # if it has gone, the line is missing, not failed
        return result

    async def _try(self, line: InputLine, body: bytes) -> Result:
        """Sends a line once, and again for as long as the server says to come back later, which is no failure."""
        while True:
            async with self._window.place(line.priority) as place:
                try:
                    reply = await self._server.post(line, body)
                except NoReplyError as error:
                    return Result(line, problem=Problem("no_reply", f"No reply: {error}."), is_servers_fault=True)
                result = await work_on_body(len(reply.body), partial(_result_of, line, reply), Standing(line.priority))
                if not (result.problem and _means_later(reply, result.problem)):
                    return result
                if reply.status not in self._refusals_logged:
                    self._refusals_logged.add(reply.status)
                    logger.info("Retrying lines that get a %d: %.200r", reply.status, result.problem.message)
                # Spread out, so that those refused together don't come back together.
                delay_s = seconds_until(reply.retry_after) * random.uniform(1, 1.25)
                if result.problem.code == "queue_full":
                    place.retry_after_s = delay_s
                    continue
            await asyncio.sleep(delay_s)


def seconds_until(retry_after: str | None) -> float:
    """The header holds either seconds or a date."""
    try:
        seconds = float(retry_after or 0)
    except ValueError:
        date = parsedate_tz(retry_after)
        seconds = mktime_tz(date) - time.time() if date else 0
    return min(max(RETRY_AFTER_S[0], seconds), RETRY_AFTER_S[1])


def _means_later(reply: ServerReply, problem: Problem) -> bool:
    if reply.status == 429:
        return problem.code != "queue_timeout"  # the line's own max_queue_ms asked for that
    return reply.status == 503 and reply.retry_after is not None


def _result_of(line: InputLine, reply: ServerReply) -> Result:
    if reply.is_verbatim:
        return Result(line, reply.status, reply.body)
    body = _json_object(reply.body)
    if reply.status == 200 and body is not None:
        return Result(line, reply.status, body)
    code = f"http_{reply.status}"
    match body:
        case {"error": {"message": str(message)} as error}:
            problem = Problem(str(error.get("code") or error.get("type") or code), message)
        case _:
            problem = Problem(code, f"Status {reply.status}: {reply.body[:200].decode(errors='replace')}")
    is_lines_fault = 400 <= reply.status < 500 and reply.status != 408
    return Result(line, reply.status, body, problem, is_servers_fault=not is_lines_fault)


def _json_object(text: bytes) -> Json | None:
    try:
        found = json.loads(text)
    except ValueError:
        return None
    return found if isinstance(found, dict) else None


@dataclass
class Place:
    """One open request's place in the `SendWindow`."""

    retry_after_s: float | None = None  # set it if the queue was full


class SendWindow:
    """Flow control: it narrows to the number of requests that the server holds, and widens while none is refused.

    `Retry-After` is the time until the whole queue has drained, but each answer frees a place in it. So the next line
    goes with the next answer, and the header counts only when no answer is to come.
    """

    def __init__(self) -> None:
        self._size = math.inf
        self._open = 0
        self._answers = 0
        self._waiting: list[tuple[int, int, asyncio.Event]] = []
        self._numbers = itertools.count()
        self._widening: asyncio.TimerHandle | None = None

    @asynccontextmanager
    async def place(self, priority: int) -> AsyncIterator[Place]:
        """Holds a place for one request. Places go by priority and by turns: a line too large blocks no other."""
        await self._wait_for_turn(priority)
        place, answers_before = Place(), self._answers
        try:
            yield place
        finally:
            self._open -= 1
            if place.retry_after_s is None:
                self._answers += 1
            else:
                self._narrow(place.retry_after_s, is_stale=self._answers > answers_before)
            self._admit()

    async def _wait_for_turn(self, priority: int) -> None:
        heapq.heappush(self._waiting, waiter := (priority, next(self._numbers), admitted := asyncio.Event()))
        self._admit()
        try:
            await admitted.wait()
        except asyncio.CancelledError:
            if admitted.is_set():
                self._open -= 1
                self._admit()
            else:
                self._waiting.remove(waiter)
                heapq.heapify(self._waiting)
            raise

    def _admit(self) -> None:
        while self._waiting and self._open < self._size:
            self._open += 1
            heapq.heappop(self._waiting)[-1].set()

    def _narrow(self, retry_after_s: float, *, is_stale: bool) -> None:
        """A refusal is stale if an answer has overtaken it."""
        self._size = max(self._open, 1 if is_stale else 0)
        if self._size:
            self._widen_later(WIDEN_S, by=1)
        else:
            self._widen_later(retry_after_s, by=math.inf)

    def _widen_later(self, delay_s: float, by: float) -> None:
        if self._widening:
            self._widening.cancel()
        self._widening = asyncio.get_running_loop().call_later(delay_s, self._widen, by)

    def _widen(self, by: float) -> None:
        self._size += by
        self._admit()
        if self._waiting:
            self._widen_later(WIDEN_S, by=2 * by)
        else:
            self._size = math.inf
