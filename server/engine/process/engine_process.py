"""Starts an engine process, exchanges messages with it over a socket pair, and notices when it dies or hangs."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from asyncio import sleep
from collections.abc import Callable
from typing import Protocol

import msgspec

from headway.engine.config import EngineConfig
from headway.engine.process.framing import FrameReader, framed
from headway.engine.process.heartbeat import SharedHeartbeat, new_shared_file
from headway.engine.process.messages import FromEngine, Ping, ToEngine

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
        # A plain socket, since a message queue's own threads would each have to wait for a core on a busy machine.
        self._socket, self._engine_end = socket.socketpair()
        self._socket.setblocking(False)
        self._reader = FrameReader(self._socket)
        self._unsent = bytearray()
        self._decoder = msgspec.msgpack.Decoder(FromEngine)
        self._frames: asyncio.Queue[bytes | EngineCrash] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket.fileno(), self._read)
        self._child: asyncio.subprocess.Process | None = None
        self._watching: asyncio.Task[None] | None = None

    async def start(self, config: EngineConfig) -> None:
        self._timeout_s = config.engine_timeout_s
        with new_shared_file() as shared, self._engine_end:
            self._heartbeat = SharedHeartbeat(shared.fileno())
            descriptors = shared.fileno(), self._engine_end.fileno()
            # Not multiprocessing, which would run the caller's script again.
            command = [sys.executable, "-P", "-m", "headway.engine.core.main", *map(str, descriptors)]
            self._child = await asyncio.create_subprocess_exec(
                *command, stdin=subprocess.PIPE, pass_fds=descriptors, start_new_session=True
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
        is_writing = bool(self._unsent)
        self._unsent += framed(frame)
        if not (is_writing or self._write()):
            self._loop.add_writer(self._socket.fileno(), self._write_rest)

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
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_writer(self._socket.fileno())
        self._socket.close()
        self._engine_end.close()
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
        if not (exit.cancelled() or self._socket.fileno() < 0):
            self._read()
            status = exit.result()
            self._note_crash(_describe_exit(status), was_killed=-status in (signal.SIGKILL, signal.SIGTERM))

    def _note_crash(self, how: str, *, was_killed: bool = False) -> None:
        crash = EngineCrash(f"The engine process {how}.", self._heartbeat.at_work, was_killed=was_killed)
        self._frames.put_nowait(crash)

    def _read(self) -> None:
        for frame in self._reader.read():
            self._frames.put_nowait(frame)
        if self._reader.has_ended:
            self._loop.remove_reader(self._socket.fileno())

    def _write(self) -> bool:
        """Sends what the socket takes. Returns whether that was all."""
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:  # the process is gone, and `receive` is about to say so
            self._unsent.clear()
        return not self._unsent

    def _write_rest(self) -> None:
        if self._write():
            self._loop.remove_writer(self._socket.fileno())


def _describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    return f"died of signal {-status}" if status < 0 else f"exited with status {status}"
