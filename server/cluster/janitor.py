"""A script that clears away a local Ray when its input ends, so even if the server was killed.

Most of Ray's processes die with the server, but its agents linger, and its sockets and logs stay.
"""

import contextlib
import select
import shutil
import sys

import psutil

LOOK_S = 1


def _is_rays(command: list[str], folder: str) -> bool:
    """Whether the process is Ray's own, and not, say, someone's pager that shows one of its logs."""
    return any(word.startswith("--") and f"={folder}" in word for word in command)


def main() -> None:
    processes: set[psutil.Process] = set()
    with contextlib.suppress(psutil.NoSuchProcess):
        server = psutil.Process(int(sys.argv[1]))
        while not select.select([sys.stdin], [], [], LOOK_S)[0]:
            processes = {each for each in (*processes, *server.children(recursive=True)) if each.is_running()}
    folder = sys.argv[2]
    # Those born since the last look still name the folder: it takes them seconds to change their titles.
    processes |= {each for each in psutil.process_iter(["cmdline"]) if _is_rays(each.info["cmdline"] or [], folder)}
    processes.discard(psutil.Process())
    for process in processes:
        with contextlib.suppress(psutil.Error):  # also if its id has gone to another since
            process.kill()
    psutil.wait_procs(processes, timeout=LOOK_S)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
