"""The frontend's handle on an engine in a replica."""

import asyncio
import contextlib
import time
import uuid

import msgspec
from ray.serve.handle import DeploymentHandle

from headway.cluster.relay import HEARTBEAT_S, Crashed
from headway.engine.config import EngineConfig
from headway.engine.messages import FromEngine, ToEngine
from headway.engine.process import EngineCrash
from headway.errors import one_line


class RemoteEngine:
    """One long call brings all that it says. So Ray carries a message for each step, not one for each token."""

    is_local = False

    def __init__(self, replica: DeploymentHandle) -> None:
        self._replica = replica
        self._life = uuid.uuid4().hex
        self._decoder = msgspec.msgpack.Decoder(FromEngine)
        self._incoming: asyncio.Queue[bytes | EngineCrash] = asyncio.Queue()
        self._outgoing: list[bytes] = []
        self._has_outgoing = asyncio.Event()
        self._silent_s = 0.0
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, config: EngineConfig) -> None:
        """If the replica has died, this waits until Ray has replaced it."""
        self._stream = self._replica.options(method_name="live", stream=True).remote(self._life, config)
        try:
            await anext(self._stream)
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
        with contextlib.suppress(Exception):  # it may be gone already
            self._stream.cancel()

    async def _read(self) -> None:
        async for item in self._stream:
            self._silent_s = 0
            if isinstance(item, Crashed):
                self._incoming.put_nowait(EngineCrash(item.message, item.at_work, was_killed=item.was_killed))
            else:
                for frame in item:
                    self._incoming.put_nowait(frame)

    async def _write(self) -> None:
        """One call at a time, since Serve keeps no order among them."""
        while True:
            await self._has_outgoing.wait()
            self._has_outgoing.clear()
            frames, self._outgoing = self._outgoing, []
            if not await self._replica.send.remote(self._life, time.monotonic(), frames):
                await asyncio.sleep(HEARTBEAT_S)  # the stream has the reason, if there is one
                return

    async def _watch(self, config: EngineConfig) -> None:
        """The replica watches its engine. This is for a replica that is itself stuck, or cut off."""
        while self._silent_s < config.engine_timeout_s + HEARTBEAT_S:
            self._has_outgoing.set()
            await asyncio.sleep(HEARTBEAT_S)
            self._silent_s += HEARTBEAT_S
        raise TimeoutError(f"no sign of life for {self._silent_s:.0f} s")

    def _note_end(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            self._note_loss(task.exception())

    def _note_loss(self, error: BaseException | None) -> None:
        cause = f" ({one_line(error):.200})" if error else ""
        self._incoming.put_nowait(EngineCrash(f"The replica is gone{cause}.", was_killed=True))
