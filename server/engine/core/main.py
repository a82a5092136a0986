"""The engine process. `EngineProcess` starts it, with the settings on its standard input."""

import ctypes
import faulthandler
import gc
import math
import os
import shutil
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import zmq

from headway import host
from headway.engine.config import EngineConfig
from headway.engine.core.grammar_compiler import GrammarCompiler
from headway.engine.process import messages
from headway.engine.process.heartbeat import SharedHeartbeat
from headway.engine.process.messages import EngineCoreRequest, FromEngine, ToEngine
from headway.errors import StartupError, starting
from headway.scheduling.listing import list_queue

if TYPE_CHECKING:
    from headway.engine.core.engine_core import EngineCore

COMPILER_POLL_MS = 1
LINGER_MS = 1000
PR_SET_PDEATHSIG = 1


class FrontendConnection:
    """The engine process's socket to the frontend, and a step's `StepCallbacks`."""

    def __init__(self, socket_path: Path) -> None:
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self._socket.set_hwm(0)  # never block and never drop
        self._socket.set(zmq.IMMEDIATE, 1)  # so it is writable only once it is connected
        self._socket.connect(f"ipc://{socket_path}")
        self._socket.poll(flags=zmq.POLLOUT)
        self._decoder = msgspec.msgpack.Decoder(ToEngine)
        self._inbox: list[ToEngine] = []  # what came in during a step
        self._best_arrival = math.inf

    def send(self, message: FromEngine) -> None:
        self._socket.send(msgspec.msgpack.encode(message))

    def close(self) -> None:
        self._socket.context.destroy(linger=LINGER_MS)

    def poll(self, within_ms: int | None) -> bool:
        return bool(self._inbox or self._socket.poll(within_ms))

    def receive(self) -> list[ToEngine]:
        self._fill_inbox()
        received, self._inbox, self._best_arrival = self._inbox, [], math.inf
        return received

    def note_started(self, request_ids: tuple[int, ...]) -> None:
        self.send(messages.Started(request_ids))

    def has_arrival_better_than(self, priority: float) -> bool:
        self._fill_inbox()
        return self._best_arrival < priority

    def _fill_inbox(self) -> None:
        while self._socket.poll(timeout=0):
            self._inbox.append(message := self._decoder.decode(self._socket.recv()))
            if isinstance(message, messages.AddChoices):
                self._best_arrival = min(self._best_arrival, message.choices[0].priority)


def run(core: "EngineCore", frontend: FrontendConnection, heartbeat: SharedHeartbeat) -> None:
    core.record_in(heartbeat)
    while True:
        if not (core.has_work or frontend.poll(within_ms=COMPILER_POLL_MS if core.is_compiling else None)):
            continue
        for message in frontend.receive():
            handle_message(message, core, frontend, heartbeat)
        frontend.send(core.step(frontend))


def handle_message(
    message: ToEngine, core: "EngineCore", frontend: FrontendConnection, heartbeat: SharedHeartbeat
) -> None:
    match message:
        case messages.Vocabulary():
            core.compiler = GrammarCompiler(message, heartbeat)
            host.release_freed_memory()
        case messages.AddChoices():
            for choice in message.unpack():
                heartbeat.note_work([choice.request_id])
                add(choice, core, frontend)
            heartbeat.note_work([])
        case messages.Abort(request_id):
            core.abort(request_id)
        case messages.Reprioritise(request_id, priority):
            core.reprioritise(request_id, priority)
        case messages.SetPaused(request_id, paused):
            core.scheduler.set_paused(request_id, paused)
        case messages.SetClock(offset_s):
            core.clock_offset_s = offset_s
        case messages.Inspect(request_ids, offset, limit):
            frontend.send(messages.Listing(list_queue(core.scheduler, request_ids, offset, limit)))


def add(choice: EngineCoreRequest, core: "EngineCore", frontend: FrontendConnection) -> None:
    try:
        core.add(choice)
    except Exception:
        frontend.send(messages.Fault(traceback.format_exc(), choice.request_id))
        core.abort(choice.request_id)


def connect(socket_path: Path) -> FrontendConnection:
    """Connects to the frontend. Then neither this process nor the socket's file outlives it, even if it is killed."""

    def exit_when_input_ends() -> None:
        os.read(sys.stdin.fileno(), 1)
        shutil.rmtree(socket_path.parent, ignore_errors=True)
        os._exit(0)

    threading.Thread(target=exit_when_input_ends, daemon=True).start()
    frontend = FrontendConnection(socket_path)
    shutil.rmtree(socket_path.parent, ignore_errors=True)
    if sys.platform == "linux":  # that thread can't run in a process that is stopped, or stuck with the GIL
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    return frontend


def main() -> None:
    heartbeat, socket_path = SharedHeartbeat(int(sys.argv[1])), Path(sys.argv[2])
    faulthandler.enable()  # a crash in native code then says where it was
    settings = sys.stdin.buffer.readline()
    frontend = connect(socket_path)
    try:
        with starting("import torch and transformers"):
            from headway.engine.core.loading import load_core
        core, ready = load_core(msgspec.json.decode(settings, type=EngineConfig), supervised=True)
    except StartupError as error:
        frontend.send(messages.Failed(str(error)))
        threading.Event().wait()  # the frontend ends us once it has the reason
    gc.freeze()  # else every full collection walks all of torch, and stalls a step
    frontend.send(ready)
    try:
        run(core, frontend, heartbeat)
    except Exception:
        frontend.send(messages.Fault(traceback.format_exc()))
        frontend.close()
        os._exit(1)  # without waiting for other threads, or for a GPU in a bad state


if __name__ == "__main__":
    main()
