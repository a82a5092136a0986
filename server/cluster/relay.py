"""The two ends of the link to an engine on Ray: `RemoteEngine` in the frontend, and `Relay` in the replica."""

import asyncio
import contextlib
import math
import time
import uuid
from collections.abc import AsyncIterator, Callable

import msgspec
from ray import serve
from ray.serve.handle import DeploymentHandle

from headway.cluster.confinement import confine_replica
from headway.cluster.hub_settings import HubSettings
from headway.engine.config import EngineConfig
from headway.engine.process.engine_process import EngineCrash, EngineProcess
from headway.engine.process.messages import FromEngine, SetClock, ToEngine
from headway.errors import one_line

HEARTBEAT_S = 1
MIN_GAP_S = 0.004  # Ray's streams have no back-pressure, and a small model's steps are quicker than they are
ITEMS_IN_A_STREAM = 2000  # Ray limits a stream's length, and keeps a little for each item until it ends
ORPHANED_S = 120  # a frontend that was killed can't delete its replicas
CLOCK_STEP_S = 0.0005
CLOCK_DRIFT = 1e-4


class RemoteEngine:
    """The frontend's handle on an engine in a replica. One long call brings its messages, a step's at a time."""

    is_local = False

    def __init__(self, find_replica: Callable[[], DeploymentHandle]) -> None:
        self._find_replica = find_replica
        self._replica: DeploymentHandle = None
        self._engine_id = uuid.uuid4().hex
        self._decoder = msgspec.msgpack.Decoder(FromEngine)
        self._incoming: asyncio.Queue[bytes | EngineCrash] = asyncio.Queue()
        self._outgoing: list[bytes] = []
        self._has_outgoing = asyncio.Event()
        self._silent_s = 0.0
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, config: EngineConfig) -> None:
        """If the replica has died, this waits until Ray has replaced it."""
        try:
            self._replica = await asyncio.to_thread(self._find_replica)
            hub = await asyncio.to_thread(HubSettings.of_this_process)
            await self._replica.begin.remote(self._engine_id, config, hub)
        except Exception as error:
            self._note_loss(error)
            return
        self._tasks = [asyncio.create_task(work) for work in (self._read(), self._write(), self._watch(config))]
        for task in self._tasks:
            task.add_done_callback(self._note_end)

    def watch_for_hangs(self) -> None:
        self._replica.watch_for_hangs.remote(self._engine_id)

    def send(self, message: ToEngine) -> None:
        self._outgoing.append(msgspec.msgpack.encode(message))
        self._has_outgoing.set()

    async def receive(self) -> FromEngine:
        if isinstance(frame := await self._incoming.get(), EngineCrash):
            raise frame
        message: FromEngine = self._decoder.decode(frame)
        return message

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._replica:
            with contextlib.suppress(Exception):  # it may be gone, and the next `begin` ends this engine anyway
                await asyncio.wait_for(self._replica.end.remote(self._engine_id), HEARTBEAT_S)

    async def _read(self) -> None:
        # By value, an item goes over gRPC and not through Ray's object store, which takes twice the processor time.
        listen = self._replica.options(method_name="listen", stream=True, _by_reference=False)
        while True:
            async for item in listen.remote(self._engine_id):
                self._silent_s = 0
                if isinstance(item, EngineCrash):
                    self._incoming.put_nowait(item)
                    return
                for frame in item:
                    self._incoming.put_nowait(frame)

    async def _write(self) -> None:
        """Sends the outgoing messages, one call at a time, since Serve keeps no order among calls."""
        while True:
            await self._has_outgoing.wait()
            self._has_outgoing.clear()
            frames, self._outgoing = self._outgoing, []
            await self._replica.send.remote(self._engine_id, time.monotonic(), frames)

    async def _watch(self, config: EngineConfig) -> None:
        """The replica watches its engine. This is for a replica that is itself stuck, or cut off."""
        while self._silent_s < config.engine_timeout_s + HEARTBEAT_S:
            self._has_outgoing.set()
            await asyncio.sleep(HEARTBEAT_S)
            self._silent_s += HEARTBEAT_S
        raise TimeoutError(f"no sign of life for {self._silent_s:.0f} s")

    def _note_end(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self._note_loss(error)

    def _note_loss(self, error: BaseException) -> None:
        self._incoming.put_nowait(EngineCrash(f"The replica is gone ({one_line(error):.200}).", was_killed=True))


class Relay:
    """Runs in a replica: it starts an engine process there, and passes messages between that and the frontend.

    `engine_id` names one engine process. A call about an earlier one has no effect.
    """

    def __init__(self, real_home: str | None) -> None:
        """`real_home` is given on a Ray of our own."""
        if real_home:
            confine_replica(real_home)
        self._engines: dict[str, EngineProcess] = {}  # at most one
        self._offset_s = self._told_offset_s = -math.inf
        self._heard_s = time.monotonic()

    async def begin(self, engine_id: str, config: EngineConfig, hub: HubSettings) -> None:
        await self._end_all()
        hub.apply()
        self._told_offset_s, self._heard_s = -math.inf, time.monotonic()
        self._engines[engine_id] = EngineProcess()
        await self._engines[engine_id].start(config)

    async def listen(self, engine_id: str) -> AsyncIterator[list[bytes] | EngineCrash]:
        """The engine's frames, or none as a heartbeat. When it ends without a crash, call it again."""
        try:
            for _ in range(ITEMS_IN_A_STREAM):
                if engine_id not in self._engines:
                    raise EngineCrash("The replica has been replaced.", was_killed=True)
                yield await self._engines[engine_id].receive_frames(within_s=HEARTBEAT_S)
                await asyncio.sleep(MIN_GAP_S)
        except EngineCrash as crash:
            yield crash

    async def send(self, engine_id: str, sent_s: float, frames: list[bytes]) -> None:
        # Delay only ever makes the frontend's clock look further behind, so the largest offset is the truest.
        now_s = time.monotonic()
        self._offset_s = max(sent_s - now_s, self._offset_s - CLOCK_DRIFT * (now_s - self._heard_s))
        self._heard_s = now_s
        if frames and (engine := self._engines.get(engine_id)):
            if abs(self._offset_s - self._told_offset_s) > CLOCK_STEP_S:
                self._told_offset_s = self._offset_s
                engine.send_frame(msgspec.msgpack.encode(SetClock(self._offset_s)))
            for frame in frames:
                engine.send_frame(frame)

    async def watch_for_hangs(self, engine_id: str) -> None:
        if engine := self._engines.get(engine_id):
            engine.watch_for_hangs()

    async def end(self, engine_id: str) -> None:
        if engine := self._engines.pop(engine_id, None):
            await engine.close()

    async def check_health(self) -> None:
        """Serve calls it every few seconds."""
        if time.monotonic() - self._heard_s > ORPHANED_S:
            await self._end_all()
            await asyncio.to_thread(serve.delete, serve.get_replica_context().app_name, _blocking=False)

    async def _end_all(self) -> None:
        for engine_id in list(self._engines):
            await self.end(engine_id)
