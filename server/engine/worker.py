"""The engine process. `EngineProcess` starts it, with the settings on its standard input."""

import gc
import os
import shutil
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import zmq

from headway.engine.config import EngineConfig
from headway.engine.messages import Add, Failed, FromEngine, ToEngine
from headway.errors import StartupError, starting

if TYPE_CHECKING:
    from headway.engine.core import EngineCore


class Frontend:
    def __init__(self, socket_path: Path) -> None:
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self._socket.set_hwm(0)  # never block and never drop
        self._socket.connect(f"ipc://{socket_path}")
        self._decoder = msgspec.msgpack.Decoder(ToEngine)

    def send(self, message: FromEngine) -> None:
        self._socket.send(msgspec.msgpack.encode(message))

    def receive(self, *, wait: bool) -> Iterator[ToEngine]:
        if wait:
            self._socket.poll()
        while self._socket.poll(timeout=0):
            yield self._decoder.decode(self._socket.recv())


def run(core: "EngineCore", frontend: Frontend) -> None:
    while True:
        for message in frontend.receive(wait=not core.has_work):
            if isinstance(message, Add):
                core.add(message)
            else:
                core.abort(message.request_id)
        frontend.send(core.step())


def exit_with_frontend(socket_path: Path) -> None:
    """Standard input ends when the frontend does, even if it was killed and couldn't clean up."""
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(socket_path.parent, ignore_errors=True)
    os._exit(0)


def main() -> None:
    socket_path = Path(sys.argv[1])
    config = msgspec.json.decode(sys.stdin.buffer.readline(), type=EngineConfig)
    threading.Thread(target=exit_with_frontend, args=[socket_path], daemon=True).start()
    frontend = Frontend(socket_path)
    try:
        with starting("import torch and transformers"):
            from headway.engine.loading import load_core
        core, ready = load_core(config)
    except StartupError as error:
        frontend.send(Failed(str(error)))
        threading.Event().wait()  # the frontend ends us once it has the reason
    else:
        gc.freeze()  # else every full collection walks all of torch, and stalls a step
        frontend.send(ready)
        run(core, frontend)


if __name__ == "__main__":
    main()
