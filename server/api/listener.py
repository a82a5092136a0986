"""The listening socket, and the connections that the open-file limit allows."""

import asyncio
import resource
import socket
from collections.abc import Callable, Sized

from headway.errors import StartupError

BACKLOG = 4096
OWN_FILES = 64  # for the engine's socket, imports and the key file
RETRY_S = 0.02


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise StartupError(f"Can't listen on {host}, port {port}: {reason}. See --host and --port.") from error


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def most_connections() -> int:
    return max(1, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - OWN_FILES)


class Acceptor:
    """Leaves connections in the kernel's backlog while files are short. uvloop's own server would close them."""

    def __init__(self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol], connections: Sized) -> None:
        self._listener = listener
        self._protocol = protocol
        self._connections = connections
        self._most = most_connections()
        self._connecting: set[asyncio.Task[object]] = set()
        self._loop = asyncio.get_running_loop()
        listener.setblocking(False)
        self._retry = self._loop.call_later(0, self._watch)

    def stop(self) -> None:
        self._retry.cancel()
        self._loop.remove_reader(self._listener)

    def _watch(self) -> None:
        self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        try:
            while len(self._connections) + len(self._connecting) < self._most:
                connection, _ = self._listener.accept()
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                task = asyncio.create_task(self._loop.connect_accepted_socket(self._protocol, connection))
                self._connecting.add(task)
                task.add_done_callback(self._connecting.discard)
        except BlockingIOError:
            return
        except OSError:  # out of files or memory after all
            pass
        self._loop.remove_reader(self._listener)
        self._retry = self._loop.call_later(RETRY_S, self._watch)
