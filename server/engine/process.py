"""The frontend's handle on the engine process."""

import asyncio
import contextlib
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
import zmq

from headway.engine.config import EngineConfig
from headway.engine.messages import FromEngine, ToEngine
from headway.errors import EngineUnavailableError

LONGEST_TEMP_PATH = 70  # a socket's whole path must fit in about 100 bytes
POLLIN = int(zmq.POLLIN)  # arithmetic on an enum runs in Python


class EngineProcess:
    """Call `close` in any case, even if `start` failed or was cancelled."""

    def __init__(self) -> None:
        parent = None if len(tempfile.gettempdirb()) <= LONGEST_TEMP_PATH else "/tmp"
        self._folder = Path(tempfile.mkdtemp(prefix="headway-", dir=parent))  # only our user may enter
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.set_hwm(0)  # no limit on what may wait for the other side
        self._decoder = msgspec.msgpack.Decoder(FromEngine)
        self._frames: asyncio.Queue[bytes | None] = asyncio.Queue()  # None once the process is gone
        # Not zmq.asyncio, whose futures and polling cost more for each message than all our own work on it.
        asyncio.get_running_loop().add_reader(self._socket.fileno(), self._read)
        self._child: asyncio.subprocess.Process | None = None

    async def start(self, config: EngineConfig) -> None:
        socket_path = self._folder / "engine"
        self._socket.bind(f"ipc://{socket_path}")
        # Not multiprocessing, which would run the caller's script again. A session of its own keeps Ctrl-C from it.
        command = [sys.executable, "-P", "-m", "headway.engine.worker", str(socket_path)]
        self._child = await asyncio.create_subprocess_exec(*command, stdin=subprocess.PIPE, start_new_session=True)
        self._exit = asyncio.create_task(self._child.wait())
        self._exit.add_done_callback(lambda _: self._frames.put_nowait(None))
        assert self._child.stdin
        self._child.stdin.write(msgspec.json.encode(config) + b"\n")

    def send(self, message: ToEngine) -> None:
        with contextlib.suppress(zmq.Again):  # the process is gone, and `receive` is about to say so
            self._socket.send(msgspec.msgpack.encode(message), zmq.NOBLOCK)
        self._read()  # sending may have used up the signal of a message that came in

    async def receive(self) -> FromEngine:
        """The next message. Raises `EngineUnavailableError` as soon as the process is gone."""
        if (frame := await self._frames.get()) is None:
            raise EngineUnavailableError(f"The engine process {_describe_exit(self._exit.result())}.")
        message: FromEngine = self._decoder.decode(frame)
        return message

    async def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._socket.fileno())
        self._context.destroy(linger=0)
        shutil.rmtree(self._folder, ignore_errors=True)
        if self._child:
            with contextlib.suppress(ProcessLookupError):
                self._child.kill()  # it holds nothing worth saving
            await asyncio.shield(self._exit)

    def _read(self) -> None:
        """ZeroMQ signals a change only once, so this takes all that there is."""
        while self._socket.get(zmq.EVENTS) & POLLIN:  # type: ignore[operator]
            self._frames.put_nowait(self._socket.recv())


def _describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    return f"died of signal {-status}" if status < 0 else f"exited with status {status}"
