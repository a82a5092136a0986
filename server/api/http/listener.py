"""The listening socket, its TLS context, and the connections that the open-file limit allows."""

import asyncio
import contextlib
import logging
import resource
import socket
import ssl
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from pathlib import Path

from uvicorn.protocols.http.h11_impl import H11Protocol

from headway.errors import StartupError

logger = logging.getLogger(__name__)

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
    """Checks that the server could listen on the host, as far as that is possible without binding."""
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
    """uvicorn's HTTP/1.1 protocol, but it closes a connection that never finishes a request's headers."""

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
    """Accepts connections, but leaves them in the backlog while files are short, where uvloop would close them."""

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


def tls_context(
    ssl_certfile: Path | None,
    ssl_keyfile: Path | None,
    ssl_keyfile_password: str | None,
    ssl_ca_certs: Path | None,
    ssl_cert_reqs: int,
    ssl_ciphers: str | None,
) -> ssl.SSLContext | None:
    """The context for the --ssl flags. uvicorn's own builder doesn't say which file is at fault, and may prompt."""
    if ssl_certfile is None:
        others = {
            "--ssl-keyfile": ssl_keyfile,
            "--ssl-keyfile-password": ssl_keyfile_password,
            "--ssl-ca-certs": ssl_ca_certs,
            "--ssl-cert-reqs": ssl_cert_reqs,
            "--ssl-ciphers": ssl_ciphers,
        }
        if flag := next(filter(others.get, others), None):
            raise StartupError(f"{flag} needs --ssl-certfile.")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    _load_identity(context, ssl_certfile, ssl_keyfile, ssl_keyfile_password)
    _verify_clients(context, ssl_ca_certs, ssl.VerifyMode(ssl_cert_reqs))
    if ssl_ciphers:
        with _using("--ssl-ciphers", ssl_ciphers, "it selects no cipher"):
            context.set_ciphers(ssl_ciphers)
    return context


def _load_identity(context: ssl.SSLContext, certfile: Path, keyfile: Path | None, password: str | None) -> None:
    def give_password() -> str:
        if password is None:
            raise StartupError(f"The key in {str(keyfile or certfile)!r} is encrypted. Give --ssl-keyfile-password.")
        return password

    with _using("--ssl-certfile", certfile, "it holds no certificate in PEM format"):
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_verify_locations(certfile)
    problem = "it holds no private key in PEM format" + ("" if keyfile else ", and there is no --ssl-keyfile")
    problem += "" if password is None else ", or --ssl-keyfile-password is wrong"
    with _using("--ssl-keyfile" if keyfile else "--ssl-certfile", keyfile or certfile, problem):
        try:
            context.load_cert_chain(certfile, keyfile, give_password)
        except ssl.SSLError as error:
            if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                raise ValueError("its key doesn't belong to the first certificate in --ssl-certfile") from error
            if error.reason and error.reason.endswith(("TOO_SMALL", "TOO_WEAK")):
                raise ValueError("OpenSSL finds the key or the certificate too weak") from error
            raise


def _verify_clients(context: ssl.SSLContext, ca_certs: Path | None, mode: ssl.VerifyMode) -> None:
    context.verify_mode = mode
    if ca_certs:
        with _using("--ssl-ca-certs", ca_certs, "it holds no certificate in PEM format"):
            context.load_verify_locations(ca_certs)
        if mode == ssl.CERT_NONE:
            logger.warning("Clients' certificates aren't checked: --ssl-ca-certs needs --ssl-cert-reqs 1 or 2")
    elif mode != ssl.CERT_NONE:
        raise StartupError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients' certificates against.")


@contextmanager
def _using(flag: str, value: Path | str, problem: str) -> Iterator[None]:
    """`problem` stands in for OpenSSL's own words, which are no more than "PEM lib"."""
    try:
        yield
    except (OSError, ValueError) as error:
        reason = problem if isinstance(error, ssl.SSLError) else getattr(error, "strerror", None) or error
        raise StartupError(f"Can't use {flag} {str(value)!r}: {reason}.") from error
