"""The frontend's handle on an engine in a replica."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Callable

import msgspec
from ray.serve.handle import DeploymentHandle

from headway.cluster.hub_settings import HubSettings
from headway.cluster.relay import HEARTBEAT_S
from headway.engine.config import EngineConfig
from headway.engine.process.engine_process import EngineCrash
from headway.engine.process.messages import FromEngine, ToEngine
from headway.errors import one_line


class RemoteEngine:
    """A long call brings all that it says. So Ray carries a message for each step, not one for each token."""

    is_local = False

    def __init__(self, find_replica: Callable[[], DeploymentHandle]) -> None:
        self._find_replica = find_replica
        self._replica: DeploymentHandle = None
        self._life = uuid.uuid4().hex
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
            await self._replica.begin.remote(self._life, config, hub)
        except Exception as error:
            self._note_loss(error)
            return
        self._tasks = [asyncio.create_task(work) for work in (self._read(), self._write(), self._watch(config))]
        for task in self._tasks:
            task.add_done_callback(self._note_end)

    def watch_for_hangs(self) -> None:
        self._replica.watch_for_hangs.remote(self._life)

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
                await asyncio.wait_for(self._replica.end.remote(self._life), HEARTBEAT_S)

    async def _read(self) -> None:
        # By value, an item goes over gRPC and not through Ray's object store, which takes twice the processor time.
        listen = self._replica.options(method_name="listen", stream=True, _by_reference=False)
        while True:
            async for item in listen.remote(self._life):
                self._silent_s = 0
                if isinstance(item, EngineCrash):
                    self._incoming.put_nowait(item)
                    return
                for frame in item:
                    self._incoming.put_nowait(frame)

    async def _write(self) -> None:
        """One call at a time, since Serve keeps no order among them."""
        while True:
            await self._has_outgoing.wait()
            self._has_outgoing.clear()
            frames, self._outgoing = self._outgoing, []
            await self._replica.send.remote(self._life, time.monotonic(), frames)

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
