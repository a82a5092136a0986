"""What runs in a replica: it starts an engine process there, and passes messages between that and the frontend."""

import asyncio
import math
import time
from collections.abc import AsyncIterator

import msgspec
from ray import serve

from headway.cluster.confinement import confine_replica
from headway.engine.config import EngineConfig
from headway.engine.messages import SetClock
from headway.engine.process import EngineCrash, EngineProcess

HEARTBEAT_S = 1
LEAST_GAP_S = 0.004  # Ray's streams have no back-pressure, and a small model's steps are quicker than they are
ORPHANED_S = 120  # a frontend that was killed can't delete its replicas
CLOCK_STEP_S = 0.0005


class Crashed(msgspec.Struct):
    message: str
    at_work: frozenset[int]
    was_killed: bool


class Relay:
    def __init__(self, real_home: str | None) -> None:
        """`real_home` is given on a Ray of our own."""
        if real_home:
            confine_replica(real_home)
        self._life = ""
        self._process: EngineProcess | None = None
        self._offset_s = -math.inf
        self._heard_s = time.monotonic()

    async def live(self, life: str, config: EngineConfig) -> AsyncIterator[list[bytes] | Crashed]:
        """The engine's frames, or none as a heartbeat. The engine lasts as long as this call."""
        await self.end(self._life)
        process = self._process = EngineProcess()
        self._life, self._offset_s, self._heard_s = life, -math.inf, time.monotonic()
        try:
            await process.start(config)
            yield []
            while self._life == life:
                yield await process.receive_frames(within_s=HEARTBEAT_S)
                await asyncio.sleep(LEAST_GAP_S)
        except EngineCrash as crash:
            yield Crashed(str(crash), crash.at_work, crash.was_killed)
        finally:
            await self.end(life)

    async def send(self, life: str, sent_s: float, frames: list[bytes]) -> bool:
        """Returns whether that engine is still here."""
        self._heard_s = time.monotonic()
        if life != self._life or not self._process:
            return False
        # Delay only ever makes the frontend's clock look further behind, so the largest offset is the truest.
        if (offset_s := sent_s - self._heard_s) > self._offset_s + CLOCK_STEP_S and frames:
            self._offset_s = offset_s
            frames = [msgspec.msgpack.encode(SetClock(offset_s)), *frames]
        for frame in frames:
            self._process.send_frame(frame)
        return True

    async def watch_for_hangs(self, life: str) -> None:
        if life == self._life and self._process:
            self._process.watch_for_hangs()

    async def end(self, life: str) -> None:
        if life == self._life and (process := self._process):
            self._life, self._process = "", None
            await process.close()

    async def check_health(self) -> None:
        """Serve calls it every few seconds."""
        if time.monotonic() - self._heard_s > ORPHANED_S:
            await self.end(self._life)
            await asyncio.to_thread(serve.delete, serve.get_replica_context().app_name, _blocking=False)
