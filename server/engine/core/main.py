"""The engine process. `EngineProcess` starts it, with the settings on its standard input."""

import contextlib
import faulthandler
import gc
import os
import select
import socket
import sys
import threading
import time
import traceback
from typing import TYPE_CHECKING

import msgspec

from headway import host
from headway.engine.config import EngineConfig
from headway.engine.core.grammar_compiler import GrammarCompiler
from headway.engine.core.inbox import Inbox
from headway.engine.process import messages
from headway.engine.process.framing import FrameReader, framed
from headway.engine.process.heartbeat import SharedHeartbeat
from headway.engine.process.messages import EngineCoreRequest, FromEngine, ToEngine
from headway.errors import StartupError, starting
from headway.garbage import keep_collections_short
from headway.scheduling.listing import list_queue

if TYPE_CHECKING:
    from headway.engine.core.engine_core import EngineCore

COMPILER_POLL_MS = 1
DELIVERY_S = 0.0015  # about what a first token takes through the frontend and a client on the same machine


class FrontendConnection:
    """The engine process's socket to the frontend, and a step's `StepCallbacks`."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._reader = FrameReader(connection)
        self._incoming = select.poll()
        self._incoming.register(connection, select.POLLIN)
        self._inbox = Inbox()

    def send(self, message: FromEngine) -> None:
        """Waits if the frontend is far behind, so that the engine never runs away from it."""
        self._socket.sendall(framed(msgspec.msgpack.encode(message)))

    def poll(self, within_ms: int | None) -> bool:
        """Whether there is a message. It may return early."""
        self._fill_inbox(0 if self._inbox else within_ms)
        return bool(self._inbox)

    def receive(self) -> list[ToEngine]:
        self._fill_inbox()
        return self._inbox.take()

    def note_started(self, request_ids: tuple[int, ...]) -> None:
        self.send(messages.Started(request_ids))

    def has_arrival_better_than(self, priority: float, left_s: float) -> bool:
        self._fill_inbox()
        return self._inbox.has_arrival_better_than(priority, left_s)

    def _fill_inbox(self, within_ms: int | None = 0) -> None:
        for frame in self._reader.read() if self._incoming.poll(within_ms) else ():
            self._inbox.put(frame)
        if self._reader.has_ended:
            raise ConnectionError("The frontend has gone.")


def run(core: "EngineCore", frontend: FrontendConnection, heartbeat: SharedHeartbeat) -> None:
    core.record_in(heartbeat)
    while True:
        if not (core.has_work or frontend.poll(within_ms=COMPILER_POLL_MS if core.is_compiling else None)):
            continue
        for message in frontend.receive():
            handle_message(message, core, frontend, heartbeat)
        frontend.send(core.step(frontend))
        if core.gave_urgent_first_token:  # beside the next step's threads, they might wait a whole tick for a core
            time.sleep(DELIVERY_S)


def handle_message(
    message: ToEngine, core: "EngineCore", frontend: FrontendConnection, heartbeat: SharedHeartbeat
) -> None:
    match message:
        case messages.Vocabulary():
            core.compiler = GrammarCompiler(message, heartbeat)
            host.release_freed_memory()
        case messages.SetLora(lora_id, weights):
            core.set_lora(lora_id, weights)
        case messages.AddChoices():
            for choice in message.unpack():
                heartbeat.note_work([choice.request_id])
                add(choice, core, frontend)
            heartbeat.note_work([])
        case messages.Abort(request_id):
            core.abort(request_id)
        case messages.EndToolWait(request_id):
            core.scheduler.end_tool_wait(request_id)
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


def end_with_the_frontend() -> None:
    """Makes sure that this process doesn't outlive the frontend, even if that is killed."""

    def exit_when_input_ends() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    threading.Thread(target=exit_when_input_ends, daemon=True).start()
    host.die_with_parent()  # that thread can't run in a process that is stopped, or stuck with the GIL


def main() -> None:
    heartbeat, connection = SharedHeartbeat(int(sys.argv[1])), socket.socket(fileno=int(sys.argv[2]))
    connection.set_inheritable(False)
    host.give_way_to_wakers()
    faulthandler.enable()  # a crash in native code then says where it was
    settings = sys.stdin.buffer.readline()
    end_with_the_frontend()
    frontend = FrontendConnection(connection)
    gc.disable()  # imports make millions of objects that stay, and collecting among them is slow
    try:
        with starting("import torch and transformers"):
            from headway.engine.core.startup.loading import load_core
        gc.freeze()
        gc.enable()
        config = msgspec.json.decode(settings, type=EngineConfig)
        core, ready = load_core(config, supervised=True, on_fetched=lambda at: frontend.send(messages.Fetched(at)))
    except StartupError as error:
        frontend.send(messages.Failed(str(error)))
        threading.Event().wait()  # the frontend ends us once it has the reason
    keep_collections_short(lambda: len(core.scheduler.sequences))
    frontend.send(ready)
    try:
        run(core, frontend, heartbeat)
    except Exception:
        with contextlib.suppress(ConnectionError):
            frontend.send(messages.Fault(traceback.format_exc()))
        os._exit(1)  # without waiting for other threads, or for a GPU in a bad state


if __name__ == "__main__":
    main()
