"""The frontend's handle on the engine process."""

import asyncio
import contextlib
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from typing import Self

import msgspec
import zmq
import zmq.asyncio

from headway.engine.config import EngineConfig
from headway.engine.messages import FromEngine, ToEngine
from headway.errors import EngineUnavailableError

LONGEST_TEMP_PATH = 70  # a socket's whole path must fit in about 100 bytes


class EngineProcess:
    @classmethod
    async def spawn(cls, config: EngineConfig) -> Self:
        settings = msgspec.json.encode(config)
        parent = None if len(tempfile.gettempdirb()) <= LONGEST_TEMP_PATH else "/tmp"
        socket_path = Path(tempfile.mkdtemp(prefix="headway-", dir=parent)) / "engine"  # only our user may enter
        # Not multiprocessing, which would run the caller's script again. A session of its own keeps Ctrl-C from it.
        command = [sys.executable, "-P", "-m", "headway.engine.worker", str(socket_path)]
        child = await asyncio.create_subprocess_exec(*command, stdin=asyncio.subprocess.PIPE, start_new_session=True)
        assert child.stdin
        child.stdin.write(settings + b"\n")
        return cls(child, socket_path)

    def __init__(self, child: asyncio.subprocess.Process, socket_path: Path) -> None:
        self._child = child
        self._folder = socket_path.parent
        self._context = zmq.asyncio.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.set_hwm(0)  # never block and never drop
        self._socket.bind(f"ipc://{socket_path}")
        self._decoder = msgspec.msgpack.Decoder(FromEngine)
        self._exit = asyncio.create_task(child.wait())

    def send(self, message: ToEngine) -> None:
        self._socket.send(msgspec.msgpack.encode(message))

    async def receive(self) -> FromEngine:
        """The next message. Raises `EngineUnavailableError` as soon as the process is gone."""
        frame = asyncio.ensure_future(self._socket.recv())
        try:
            await asyncio.wait([frame, self._exit], return_when=asyncio.FIRST_COMPLETED)
            if not frame.done():
                raise EngineUnavailableError(f"The engine process {_describe_exit(self._exit.result())}.")
        finally:
            frame.cancel()
        message: FromEngine = self._decoder.decode(frame.result())
        return message

    async def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._child.kill()  # it holds nothing worth saving
        self._context.destroy(linger=0)
        shutil.rmtree(self._folder, ignore_errors=True)
        await asyncio.shield(self._exit)


def _describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    return f"died of signal {-status}" if status < 0 else f"exited with status {status}"
