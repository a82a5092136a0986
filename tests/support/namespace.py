"""Runs a command in a network namespace that has nothing but loopback: `unshare -rn python namespace.py COMMAND`."""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

PREFIX = ["unshare", "--map-root-user", "--net", sys.executable, __file__]
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def why_there_is_none():
    try:
        return subprocess.run([*PREFIX, "true"], capture_output=True, text=True).stderr
    except OSError as error:
        return str(error)


def is_inside():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def attempts_to_leave():
    """The kernel counts each connection or packet that it had no route for."""
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    words = Path("/proc/net/snmp6").read_text().split() if Path("/proc/net/snmp6").exists() else []
    return int(values[names.index("OutNoRoutes")]) + int(words[words.index("Ip6OutNoRoutes") + 1] if words else 0)


if __name__ == "__main__":
    fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    os.execvp(sys.argv[1], sys.argv[1:])
