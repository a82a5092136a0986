"""Starts an engine process, exchanges messages with it over ZeroMQ, and notices when it dies or hangs."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from asyncio import sleep
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import msgspec
import zmq

from headway.engine.config import EngineConfig
from headway.engine.process.heartbeat import SharedHeartbeat, new_shared_file
from headway.engine.process.messages import FromEngine, Ping, ToEngine

MAX_TEMP_PATH_BYTES = 70  # a socket's whole path must fit in about 100 bytes
POLLIN = int(zmq.POLLIN)  # arithmetic on an enum runs in Python
CHECKS_IN_A_TIMEOUT = 5
SLOWEST_STEP = 4  # times what was expected
EXIT_S = 10  # a process that is stuck in a driver doesn't even die


class EngineCrash(Exception):
    """The engine process has died or hangs. The message says how."""

    def __init__(self, message: str, at_work: frozenset[int] = frozenset(), was_killed: bool = False) -> None:
        super().__init__(message)
        self.at_work = at_work  # the sequences that it was working on
        self.was_killed = was_killed


class EngineHandle(Protocol):
    """The frontend's handle on one engine process, here or on Ray. Call `close` even if `start` failed."""

    is_local: bool

    async def start(self, config: EngineConfig) -> None: ...

    def watch_for_hangs(self) -> None: ...

    def send(self, message: ToEngine) -> None: ...

    async def receive(self) -> FromEngine:
        """The next message. Raises `EngineCrash` as soon as the process is gone, or found to hang."""

    async def close(self) -> None: ...


EngineLauncher = Callable[[], EngineHandle]  # gives a new handle for each start of one replica


class EngineProcess:
    """An `EngineHandle` on a child of this process."""

    is_local = True

    def __init__(self) -> None:
        parent = None if len(tempfile.gettempdirb()) <= MAX_TEMP_PATH_BYTES else "/tmp"
        self._folder = Path(tempfile.mkdtemp(prefix="headway-", dir=parent))  # only our user may enter
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.set_hwm(0)  # no limit on what may wait for the other side
        self._decoder = msgspec.msgpack.Decoder(FromEngine)
        self._frames: asyncio.Queue[bytes | EngineCrash] = asyncio.Queue()
        # Not zmq.asyncio, whose futures and polling cost more for each message than all our own work on it.
        asyncio.get_running_loop().add_reader(self._socket.fileno(), self._read)
        self._child: asyncio.subprocess.Process | None = None
        self._watching: asyncio.Task[None] | None = None

    async def start(self, config: EngineConfig) -> None:
        self._timeout_s = config.engine_timeout_s
        socket_path = self._folder / "engine"
        self._socket.bind(f"ipc://{socket_path}")
        with new_shared_file() as shared:
            self._heartbeat = SharedHeartbeat(shared.fileno())
            # Not multiprocessing, which would run the caller's script again.
            command = [sys.executable, "-P", "-m", "headway.engine.core.main", str(shared.fileno()), str(socket_path)]
            self._child = await asyncio.create_subprocess_exec(
                *command, stdin=subprocess.PIPE, pass_fds=[shared.fileno()], start_new_session=True
            )
        self._exit = asyncio.create_task(self._child.wait())
        self._exit.add_done_callback(self._note_exit)
        assert self._child.stdin
        self._child.stdin.write(msgspec.json.encode(config) + b"\n")

    def watch_for_hangs(self) -> None:
        self._watching = asyncio.create_task(self._watch(self._timeout_s))

    def send(self, message: ToEngine) -> None:
        self.send_frame(msgspec.msgpack.encode(message))

    def send_frame(self, frame: bytes) -> None:
        with contextlib.suppress(zmq.Again):  # the process is gone, and `receive` is about to say so
            self._socket.send(frame, zmq.NOBLOCK)
        self._read()  # sending may have used up the signal of a message that came in

    async def receive(self) -> FromEngine:
        if isinstance(frame := await self._frames.get(), EngineCrash):
            raise frame
        message: FromEngine = self._decoder.decode(frame)
        return message

    async def receive_frames(self, within_s: float) -> list[bytes]:
        """All the messages that have come, undecoded. A crash is raised by the call after the last of them."""
        frames: list[bytes] = []
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(within_s):
                while not (frames and self._frames.empty()):
                    if isinstance(frame := await self._frames.get(), EngineCrash):
                        if not frames:
                            raise frame
                        self._frames.put_nowait(frame)
                        break
                    frames.append(frame)
        return frames

    async def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._socket.fileno())
        self._context.destroy(linger=0)
        shutil.rmtree(self._folder, ignore_errors=True)
        if self._watching:
            self._watching.cancel()
        if self._child:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)  # it holds nothing worth saving, nor do its children
            await asyncio.wait([self._exit], timeout=EXIT_S)

    async def _watch(self, timeout_s: float) -> None:
        """Silence is counted in checks, not by the clock, so time in which this process stood still doesn't count."""
        period_s, silent_s = timeout_s / CHECKS_IN_A_TIMEOUT, 0.0
        while silent_s < timeout_s + SLOWEST_STEP * self._heartbeat.expected_s:
            pulse = self._heartbeat.pulse
            self.send(Ping())
            await sleep(period_s)
            silent_s = silent_s + period_s if self._heartbeat.pulse == pulse else 0
        self._note_crash(f"showed no sign of life for {silent_s:.0f} s")

    def _note_exit(self, exit: asyncio.Task[int]) -> None:
        if not (exit.cancelled() or self._socket.closed):
            self._read()
            status = exit.result()
            self._note_crash(_describe_exit(status), was_killed=-status in (signal.SIGKILL, signal.SIGTERM))

    def _note_crash(self, how: str, *, was_killed: bool = False) -> None:
        crash = EngineCrash(f"The engine process {how}.", self._heartbeat.at_work, was_killed=was_killed)
        self._frames.put_nowait(crash)

    def _read(self) -> None:
        """ZeroMQ signals a change only once, so this takes all that there is."""
        while self._socket.get(zmq.EVENTS) & POLLIN:  # type: ignore[operator]
            self._frames.put_nowait(self._socket.recv())


def _describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    return f"died of signal {-status}" if status < 0 else f"exited with status {status}"
