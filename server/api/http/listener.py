"""The listening socket, and the connections that the open-file limit allows."""

import asyncio
import contextlib
import resource
import socket
import ssl
from collections.abc import Callable, Sized

from uvicorn.protocols.http.h11_impl import H11Protocol

from headway.errors import StartupError

BACKLOG = 4096
OWN_FILES = 64  # for the engine's socket, imports and the key file
RETRY_S = 0.02
HANDSHAKE_S = 30
HEADERS_S = 120


def listen(host: str, port: int) -> socket.socket:
    try:
        family = _family_of(host)
        dual_stack = family == socket.AF_INET6 and socket.has_dualstack_ipv6()  # so that :: takes IPv4 too
        return socket.create_server((host, port), family=family, backlog=BACKLOG, dualstack_ipv6=dual_stack)
    except (OSError, TypeError) as error:
        raise StartupError(f"Can't listen on {host}, port {port}: {_reason(error)}. See --host and --port.") from error


def check_host(host: str) -> None:
    """As far as that is possible without binding."""
    try:
        socket.getaddrinfo(host or None, 0, _family_of(host))
    except (OSError, ValueError) as error:
        raise StartupError(f"Can't listen on --host {host!r}: {_reason(error)}.") from error


def _family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _reason(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error).partition(" (while")[0]


def url_of(listener: socket.socket, tls: ssl.SSLContext | None) -> str:
    host, port = listener.getsockname()[:2]
    scheme = "https" if tls else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def max_connections() -> int:
    return max(1, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - OWN_FILES)


class HeaderTimeoutProtocol(H11Protocol):
    """uvicorn's own would keep a connection for ever that never finishes a request's headers."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._check = self.loop.call_later(HEADERS_S, self._close_if_still_after, None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._check.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._check.cancel()
        self._check = self.loop.call_later(HEADERS_S, self._close_if_still_after, self.cycle)
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        if self.cycle and not self.cycle.response_complete:
            self.cycle.disconnected = True  # else the app's own answer fails, and looks like a fault of ours
        super().send_400_response(msg)

    def _unsupported_upgrade_warning(self) -> None:
        """Java's client offers HTTP/2 with every request, and is content without."""

    def _close_if_still_after(self, last_request: object) -> None:
        if self.cycle is last_request:
            self.transport.close()


class AcceptLoop:
    """Leaves connections in the kernel's backlog while files are short. uvloop's own server would close them."""

    def __init__(
        self,
        listener: socket.socket,
        protocol: Callable[[], asyncio.Protocol],
        connections: Sized,
        tls: ssl.SSLContext | None,
    ) -> None:
        self._listener = listener
        self._protocol = protocol
        self._connections = connections
        self._tls = tls
        self._max_connections = max_connections()
        self._connecting: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()
        listener.setblocking(False)
        self._retry = self._loop.call_later(0, self._watch)

    def stop(self) -> None:
        self._retry.cancel()
        self._loop.remove_reader(self._listener)
        for task in self._connecting:
            task.cancel()

    def _watch(self) -> None:
        self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        try:
            while len(self._connections) + len(self._connecting) < self._max_connections:
                connection, _ = self._listener.accept()
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                task = asyncio.create_task(self._connect(connection))
                self._connecting.add(task)
                task.add_done_callback(self._connecting.discard)
        except BlockingIOError:
            return
        except OSError:  # out of files or memory after all
            pass
        self._loop.remove_reader(self._listener)
        self._retry = self._loop.call_later(RETRY_S, self._watch)

    async def _connect(self, connection: socket.socket) -> None:
        # A failed handshake is the client's to report. Probes and scanners would fill the log with them.
        with contextlib.suppress(OSError):
            await self._loop.connect_accepted_socket(
                self._protocol, connection, ssl=self._tls, ssl_handshake_timeout=HANDSHAKE_S if self._tls else None
            )
