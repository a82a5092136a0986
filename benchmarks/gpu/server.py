"""The server that the rows share. It is started when a row needs other flags, and watched while the row runs."""

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import psutil
from servers import ServerError, serve

from gpu.client import connect
from gpu.parts import Served
from gpu.results import Note
from gpu.scale import Scale
from gpu.throughput import warm_up
from gpu.usage import noting_usage

EXPECTED_START_S = 60
MAX_START_S = 200
MAX_IDLE_WAIT_S = 20
STOP_S = 8
WATCH_S = 0.2
LAST_WORDS_S = 0.5  # for the frontend to log why its engine died
ENGINE_MODULE = "headway.engine.core.main"
REHEARSAL_CACHE_TOKENS = 2048  # one long prompt fills it

Flags = tuple[str, ...]


class SharedServer:
    def __init__(self, scale: Scale) -> None:
        self._scale = scale
        self._stack = AsyncExitStack()
        self._running: tuple[Flags, Flags] | None = None
        self._failed_starts: set[tuple[Flags, Flags]] = set()
        self._start_s: float = EXPECTED_START_S

    def start_s_for(self, part: Served, flags: Flags) -> float:
        """How long the part is likely to wait for its server."""
        return 0 if self._running == (self._device_flags(part), flags) else self._start_s

    async def run(self, part: Served, flags: Flags, limit_s: float, note: Note) -> None:
        """Raises `ServerError` with the end of the log if the server is at fault, and then stops it."""
        if (wanted := (self._device_flags(part), flags)) != self._running:
            await self._start(wanted, note)
        async with self._watched(MAX_IDLE_WAIT_S, "drop the requests of the row before"):
            await self._client.wait_until_idle()
        async with self._watched(limit_s, "finish the row"), noting_usage(self._processes, note):
            await part.workload(self._client, self._scale, note)

    async def stop(self) -> None:
        self._running = None
        await self._stack.aclose()

    def _device_flags(self, part: Served) -> Flags:
        if not self._scale.is_rehearsal:
            return "--device", "cuda"
        if part.is_interpreted:
            return "--device", "cuda", "--max-num-seqs", "1", "--max-num-batched-tokens", "2", "--max-model-len", "16"
        cache_bytes = REHEARSAL_CACHE_TOKENS * self._scale.token_kv_bytes
        return "--device", "cpu", "--num-threads", "1", "--kv-cache-memory-bytes", str(cache_bytes)

    async def _start(self, wanted: tuple[Flags, Flags], note: Note) -> None:
        await self.stop()
        if wanted in self._failed_starts:
            raise ServerError("The server didn't start with these flags before.")
        began_s = time.monotonic()
        self._failed_starts.add(wanted)
        await self._launch(*wanted[0], *wanted[1])
        async with self._watched(MAX_START_S, "answer its first requests"):
            await warm_up(self._client, self._scale)
        self._failed_starts.remove(wanted)
        self._running, self._start_s = wanted, min(time.monotonic() - began_s, EXPECTED_START_S)  # kernels are cached
        note("server_start_s", time.monotonic() - began_s)

    async def _launch(self, *flags: str) -> None:
        folder = self._stack.enter_context(tempfile.TemporaryDirectory())
        self._scale.save_model(folder)
        serving = serve(folder, "--load-format", "dummy", "--shutdown-timeout", "0", *flags, stop_s=STOP_S)
        try:
            async with asyncio.timeout(MAX_START_S):
                self._server = await self._stack.enter_async_context(serving)
        except TimeoutError:
            raise ServerError(f"The server didn't start within {MAX_START_S} s.") from None
        self._client = await self._stack.enter_async_context(connect(self._server.port, self._scale.vocab_size))
        frontend = self._server.process
        (engine,) = (child for child in frontend.children() if ENGINE_MODULE in child.cmdline())
        self._processes = {"client": psutil.Process(), "frontend": frontend, "engine": engine}

    @asynccontextmanager
    async def _watched(self, limit_s: float, duty: str) -> AsyncIterator[None]:
        """A crash has to be looked for: the frontend restarts its engine, and clients see only a pause."""
        try:
            try:
                async with asyncio.timeout(limit_s), asyncio.TaskGroup() as group:
                    watching = group.create_task(self._watch())
                    yield
                    watching.cancel()
                    self._require_life()
            except TimeoutError:
                raise ServerError(f"The server didn't {duty} within {limit_s:.0f} s.") from None
            except ExceptionGroup as errors:
                self._require_life()
                raise _first_of(errors) from None
        except ServerError as error:
            await asyncio.sleep(LAST_WORDS_S)
            last_words = self._server.last_words()
            await self.stop()
            raise ServerError(f"{error} The server's log ends:\n{last_words}") from None

    async def _watch(self) -> None:
        while True:
            self._require_life()
            await asyncio.sleep(WATCH_S)

    def _require_life(self) -> None:
        for name in ("frontend", "engine"):
            with suppress(psutil.NoSuchProcess):
                if self._processes[name].status() != psutil.STATUS_ZOMBIE:
                    continue
            raise ServerError(f"The {name} process died.")


def _first_of(error: Exception) -> Exception:
    return _first_of(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error
