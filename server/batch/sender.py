"""Gets one line its result, however many tries that takes."""

import asyncio
import json
import logging
import random
import time
from email.utils import mktime_tz, parsedate_tz

from headway.batch.lines import Json, Line, Problem
from headway.batch.results import Result
from headway.batch.server import NoReplyError, Reply, Server
from headway.batch.window import Window

logger = logging.getLogger(__name__)

TRIES = 3  # after that many failures at a server that is up, the line is taken to be their cause
RETRY_AFTER_S = 1, 600  # the server's word counts within these bounds


class Sender:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._window = Window()
        self._refusals_logged: set[int] = set()

    async def send(self, line: Line, body: bytes) -> Result:
        result = await self._try(line, body)
        for _ in range(TRIES - 1):
            if not result.is_servers_fault:
                break
            await self._server.wait_until_back()
            result = await self._try(line, body)
        if result.is_servers_fault:
            await self._server.wait_until_back()  # if it has gone, the line is missing, not failed
        return result

    async def _try(self, line: Line, body: bytes) -> Result:
        """Being told to come back later is no failure."""
        headers = {"Content-Type": "application/json", "X-Request-Id": line.id}
        while True:
            async with self._window.place(line.priority) as place:
                try:
                    reply = await self._server.request("POST", line.route, headers, body)
                except NoReplyError as error:
                    return Result(line, problem=Problem("no_reply", f"No reply: {error}."), is_servers_fault=True)
                result = _result_of(line, reply)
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


def _means_later(reply: Reply, problem: Problem) -> bool:
    if reply.status == 429:
        return problem.code != "queue_timeout"  # the line's own max_queue_ms asked for that
    return reply.status == 503 and reply.retry_after is not None


def _result_of(line: Line, reply: Reply) -> Result:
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
