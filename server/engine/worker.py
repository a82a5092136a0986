"""The engine process. `EngineProcess` starts it, with the settings on its standard input."""

import gc
import math
import os
import shutil
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import zmq

from headway.engine import host
from headway.engine.compiler import GrammarCompiler
from headway.engine.config import EngineConfig
from headway.engine.messages import (
    Abort,
    AddChoices,
    Failed,
    FromEngine,
    Inspect,
    Listing,
    Reprioritise,
    SetPaused,
    Started,
    ToEngine,
    Vocabulary,
)
from headway.errors import StartupError, starting
from headway.scheduling.listing import list_standings

if TYPE_CHECKING:
    from headway.engine.core import EngineCore

COMPILER_POLL_MS = 1


class Frontend:
    def __init__(self, socket_path: Path) -> None:
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self._socket.set_hwm(0)  # never block and never drop
        self._socket.connect(f"ipc://{socket_path}")
        self._decoder = msgspec.msgpack.Decoder(ToEngine)
        self._inbox: list[ToEngine] = []  # what came in during a step
        self._best_arrival = math.inf

    def send(self, message: FromEngine) -> None:
        self._socket.send(msgspec.msgpack.encode(message))

    def has_mail(self, within_ms: int | None) -> bool:
        return bool(self._inbox or self._socket.poll(within_ms))

    def receive(self) -> list[ToEngine]:
        self._fill_inbox()
        messages, self._inbox, self._best_arrival = self._inbox, [], math.inf
        return messages

    def note_started(self, request_ids: tuple[int, ...]) -> None:
        self.send(Started(request_ids))

    def has_arrival_better_than(self, priority: float) -> bool:
        self._fill_inbox()
        return self._best_arrival < priority

    def _fill_inbox(self) -> None:
        while self._socket.poll(timeout=0):
            self._inbox.append(message := self._decoder.decode(self._socket.recv()))
            if isinstance(message, AddChoices):
                self._best_arrival = min(self._best_arrival, message.choices[0].priority)


def run(core: "EngineCore", frontend: Frontend) -> None:
    while True:
        if not (core.has_work or frontend.has_mail(within_ms=COMPILER_POLL_MS if core.is_compiling else None)):
            continue
        for message in frontend.receive():
            match message:
                case Vocabulary():
                    core.compiler = GrammarCompiler(message)
                    host.release_freed_memory()
                case AddChoices():
                    for choice in message.unpack():
                        core.add(choice)
                case Abort(request_id):
                    core.abort(request_id)
                case Reprioritise(request_id, priority):
                    core.reprioritise(request_id, priority)
                case SetPaused(request_id, paused):
                    core.scheduler.set_paused(request_id, paused)
                case Inspect(request_ids, offset, limit):
                    frontend.send(Listing(list_standings(core.scheduler, request_ids, offset, limit)))
        frontend.send(core.step(frontend))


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
