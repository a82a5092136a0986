"""Validates a large grammar in a child process, which can be paused and killed. A thread inside llguidance can't."""

import contextlib
import json
import os
import selectors
import signal
import subprocess
import sys
from collections import deque

from headway import turns
from headway.sampling import compiling

TURN_S = 0.004
SECONDS_PER_CHARACTER = 2e-5  # a generous guess


class ValidatorProcess:
    """A child that runs `compiling.validate`. It ends when its standard input does."""

    def __init__(self) -> None:
        # In a group of its own, it gets no Ctrl-C, and the kernel ends it if we die while it is stopped.
        command = [sys.executable, "-P", compiling.__file__]
        self.child = subprocess.Popen(
            command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0
        )
        assert self.child.stdin
        assert self.child.stdout
        self._input, self._output = self.child.stdin.fileno(), self.child.stdout.fileno()
        os.set_blocking(self._input, False)

    def validate(self, grammar: str, to_first_byte: bool) -> compiling.Validation:
        """The child runs only during this thread's turns. Raises `BrokenPipeError` if it dies."""
        question, answer = memoryview(json.dumps([grammar, to_first_byte]).encode() + b"\n"), b""
        while question:
            self._wait_for(self._input, selectors.EVENT_WRITE)
            question = question[os.write(self._input, question) :]
        while not answer.endswith(b"\n"):
            self._wait_for(self._output, selectors.EVENT_READ)
            if not (more := os.read(self._output, 2**16)):
                raise BrokenPipeError
            answer += more
        problem, cpu_s = json.loads(answer)
        return problem, cpu_s

    def close(self) -> None:
        with self.child:
            self.child.kill()

    def _wait_for(self, file: int, event: int) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(file, event)
            while not selector.select(TURN_S):
                self.child.send_signal(signal.SIGSTOP)
                turns.give_way()
                self.child.send_signal(signal.SIGCONT)


_spare: deque[ValidatorProcess] = deque()  # a start takes tens of ms, and a schema may need many validations


def validate_in_turns(grammar: str, to_first_byte: bool) -> compiling.Validation:
    turns.expect(len(grammar) * SECONDS_PER_CHARACTER)  # so that a burst of them queues, and starts no child for each
    process = _take_spare() or ValidatorProcess()
    try:
        validation = process.validate(grammar, to_first_byte)
    except BaseException:
        process.close()
        raise
    if _spare:
        process.close()
    else:
        _spare.append(process)
    return validation


def _take_spare() -> ValidatorProcess | None:
    with contextlib.suppress(IndexError):
        while (process := _spare.pop()).child.poll() is not None:
            process.close()
        return process
    return None
