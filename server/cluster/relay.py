"""What runs in a replica: it starts an engine process there, and passes messages between that and the frontend."""

import asyncio
import math
import time
from collections.abc import AsyncIterator

import msgspec
from ray import serve

from headway.cluster.confinement import confine_replica
from headway.cluster.hub_settings import HubSettings
from headway.engine.config import EngineConfig
from headway.engine.process.engine_process import EngineCrash, EngineProcess
from headway.engine.process.messages import SetClock

HEARTBEAT_S = 1
MIN_GAP_S = 0.004  # Ray's streams have no back-pressure, and a small model's steps are quicker than they are
ITEMS_IN_A_STREAM = 2000  # Ray limits a stream's length, and keeps a little for each item until it ends
ORPHANED_S = 120  # a frontend that was killed can't delete its replicas
CLOCK_STEP_S = 0.0005
CLOCK_DRIFT = 1e-4


class Relay:
    """`life` names one engine process. A call about an earlier one has no effect."""

    def __init__(self, real_home: str | None) -> None:
        """`real_home` is given on a Ray of our own."""
        if real_home:
            confine_replica(real_home)
        self._engines: dict[str, EngineProcess] = {}  # at most one
        self._offset_s = self._told_offset_s = -math.inf
        self._heard_s = time.monotonic()

    async def begin(self, life: str, config: EngineConfig, hub: HubSettings) -> None:
        await self._end_all()
        hub.apply()
        self._told_offset_s, self._heard_s = -math.inf, time.monotonic()
        self._engines[life] = EngineProcess()
        await self._engines[life].start(config)

    async def listen(self, life: str) -> AsyncIterator[list[bytes] | EngineCrash]:
        """The engine's frames, or none as a heartbeat. When it ends without a crash, call it again."""
        try:
            for _ in range(ITEMS_IN_A_STREAM):
                if life not in self._engines:
                    raise EngineCrash("The replica has been replaced.", was_killed=True)
                yield await self._engines[life].receive_frames(within_s=HEARTBEAT_S)
                await asyncio.sleep(MIN_GAP_S)
        except EngineCrash as crash:
            yield crash

    async def send(self, life: str, sent_s: float, frames: list[bytes]) -> None:
        # Delay only ever makes the frontend's clock look further behind, so the largest offset is the truest.
        now_s = time.monotonic()
        self._offset_s = max(sent_s - now_s, self._offset_s - CLOCK_DRIFT * (now_s - self._heard_s))
        self._heard_s = now_s
        if frames and (engine := self._engines.get(life)):
            if abs(self._offset_s - self._told_offset_s) > CLOCK_STEP_S:
                self._told_offset_s = self._offset_s
                engine.send_frame(msgspec.msgpack.encode(SetClock(self._offset_s)))
            for frame in frames:
                engine.send_frame(frame)

    async def watch_for_hangs(self, life: str) -> None:
        if engine := self._engines.get(life):
            engine.watch_for_hangs()

    async def end(self, life: str) -> None:
        if engine := self._engines.pop(life, None):
            await engine.close()

    async def check_health(self) -> None:
        """Serve calls it every few seconds."""
        if time.monotonic() - self._heard_s > ORPHANED_S:
            await self._end_all()
            await asyncio.to_thread(serve.delete, serve.get_replica_context().app_name, _blocking=False)

    async def _end_all(self) -> None:
        for life in list(self._engines):
            await self.end(life)
