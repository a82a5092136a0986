"""A script that clears away a local Ray when its input ends, so even if the server was killed.

Most of Ray's processes die with the server, but its agents linger, and its sockets and logs stay.
"""

import contextlib
import select
import shutil
import sys

import psutil

LOOK_S = 1


def main() -> None:
    processes: set[psutil.Process] = set()
    with contextlib.suppress(psutil.NoSuchProcess):
        server = psutil.Process(int(sys.argv[1]))
        while not select.select([sys.stdin], [], [], LOOK_S)[0]:
            processes = {each for each in (*processes, *server.children(recursive=True)) if each.is_running()}
    processes.discard(psutil.Process())
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):  # also if its id has gone to another since
            process.kill()
    shutil.rmtree(sys.argv[2], ignore_errors=True)


if __name__ == "__main__":
    main()
