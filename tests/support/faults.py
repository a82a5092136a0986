"""Makes a real engine process misbehave, for requests with these seeds."""

import ctypes
import os
import signal
import socket
import sys
import time
from pathlib import Path

POISON = 666  # it raises the first time, and then crashes in native code
SLOW = 777  # its step goes from layer to layer as the test says, at the socket `layers` in the folder
STALL = 888  # the process stops when this is about to get its twentieth token
CRAWL_S = 0.05  # every step takes this much longer while the folder has a file `crawl`


def path_with_faults(folder):
    """The PYTHONPATH that gives an engine process these faults."""
    Path(folder, "sitecustomize.py").write_text(f"import faults; faults.install({str(folder)!r})")
    paths = folder, Path(__file__).parent, os.environ.get("PYTHONPATH")
    return ":".join(str(path) for path in paths if path)


def install(folder):
    if "headway.engine.core.main" not in sys.orig_argv:
        return
    from headway.engine.runner.cpu import CpuRunner

    def submit(self, plan, draws, scorings, between_layers, submit=CpuRunner.submit):
        tokens_by_seed = {
            each.sequence.seed: each.position - each.sequence.prompt_length for each, *_ in draws.values()
        }
        if Path(folder, "crawl").exists():
            time.sleep(CRAWL_S)
        if POISON in tokens_by_seed:
            if not (marker := Path(folder, "raised")).exists():
                marker.touch()
                raise ZeroDivisionError
            ctypes.string_at(0)
        if SLOW in tokens_by_seed:
            with socket.socket(socket.AF_UNIX) as test:
                test.connect(f"{folder}/layers")
                while test.recv(1):
                    between_layers()
                    test.send(b".")
        if tokens_by_seed.get(STALL) == 19:
            os.kill(os.getpid(), signal.SIGSTOP)
        submit(self, plan, draws, scorings, between_layers)

    CpuRunner.submit = submit
