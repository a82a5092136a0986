"""Runs the parts within a time limit. A part that fails costs no other, and one that fails with previews is retried."""

import asyncio
import shlex
import time
import traceback
from functools import partial

from servers import ServerError

from gpu.children import ChildError, run_stage, run_tests
from gpu.parts import Part, Served, Stage
from gpu.results import Results, Status
from gpu.scale import Scale
from gpu.server import Flags, SharedServer

# A part that takes this much longer than expected hangs, even on a slower GPU.
HANG_FACTOR, HANG_MARGIN_S = 3, 60


class Check:
    def __init__(self, scale: Scale, results: Results, previews: str, serve_flags: Flags, limit_s: float) -> None:
        self._scale = scale
        self._results = results
        self._preview_flags = ("--gpu-preview", previews) if previews else ()
        self._serve_flags = serve_flags
        self._deadline_s = time.monotonic() + limit_s
        self._server = SharedServer(scale)
        self._server_takes_previews = True

    async def run(self, parts: list[Part]) -> None:
        try:
            for part in parts:
                began_s = time.monotonic()
                status, error = await self._run_part(part)
                self._results.end(part.name, status, time.monotonic() - began_s, error)
        finally:
            await self._server.stop()

    async def _run_part(self, part: Part) -> tuple[Status, str]:
        is_served = isinstance(part, Served)
        if part.takes_previews and self._preview_flags and (self._server_takes_previews or not is_served):
            try:
                return await self._attempt(part, self._preview_flags)
            except (ServerError, ChildError) as error:
                self._results.note_preview_failure(part.name, str(error))
                self._server_takes_previews &= not is_served
        try:
            return await self._attempt(part, ())
        except (ServerError, ChildError) as error:
            return "FAILED", str(error)

    async def _attempt(self, part: Part, flags: Flags) -> tuple[Status, str]:
        """Raises `ServerError` or `ChildError` for a failure that previews could have caused."""
        needed_s, left_s = part.expected_s, self._deadline_s - time.monotonic()
        if isinstance(part, Served):
            flags = (*flags, *part.flags, *self._serve_flags)
            needed_s += self._server.start_s_for(part, flags)
        if left_s < needed_s:
            return "skipped: no time", f"It takes about {needed_s:.0f} s, and {max(left_s, 0):.0f} s were left."
        self._results.begin(part.name, shlex.join(flags))
        try:
            async with asyncio.timeout(left_s):
                await self._measure(part, flags)
        except TimeoutError:
            return "out of time", ""
        except (ServerError, ChildError):
            raise
        except AssertionError as error:
            return "FAILED", str(error)
        except Exception:
            return "FAILED", traceback.format_exc().rstrip()
        return "ok", ""

    async def _measure(self, part: Part, flags: Flags) -> None:
        note, is_rehearsal = partial(self._results.note, part.name), self._scale.is_rehearsal
        hang_s = HANG_FACTOR * part.expected_s + HANG_MARGIN_S
        if isinstance(part, Served):
            await self._server.run(part, flags, hang_s, note)
            return
        await self._server.stop()  # it holds the GPU's memory
        if isinstance(part, Stage):
            async with asyncio.timeout(hang_s):
                await run_stage(part, flags, note, is_rehearsal=is_rehearsal)
        else:
            await run_tests(note, is_rehearsal=is_rehearsal)
