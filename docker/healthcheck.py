"""The image's health check: succeeds if the server's /health does.

Usage: healthcheck.py [PID], where PID is the server or an ancestor, and by default the container's first process.

A health check can't see the server's flags or config file, so this one finds the address from the listening socket.
"""

import ssl
import sys
from http.client import HTTPConnection, HTTPException, HTTPSConnection

import psutil

TIMEOUT_S = 5
EVERY_ADDRESS = ("0.0.0.0", "::")  # both take IPv4, and a container may have no ::1


def address_of(first: psutil.Process) -> tuple[str, int]:
    for process in (first, *first.children(recursive=True)):
        if listening := [each for each in process.net_connections("tcp") if each.status == psutil.CONN_LISTEN]:
            host, port = min(listening, key=lambda each: each.fd).laddr
            return "127.0.0.1" if host in EVERY_ADDRESS else host, port
    raise ConnectionError("The server is not listening.")


def health_at(host: str, port: int) -> int:
    try:
        return status_from(HTTPConnection(host, port, timeout=TIMEOUT_S))
    except (ConnectionResetError, HTTPException):  # how a TLS port answers plain text
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False  # the certificate names the public host, and we know whose socket this is
        context.verify_mode = ssl.CERT_NONE
        return status_from(HTTPSConnection(host, port, timeout=TIMEOUT_S, context=context))


def status_from(connection: HTTPConnection) -> int:
    connection.request("GET", "/health", headers={"Connection": "close"})
    return connection.getresponse().status


def main(pid: str = "1") -> None:
    try:
        status = health_at(*address_of(psutil.Process(int(pid))))
    except (OSError, HTTPException, psutil.Error) as error:
        sys.exit(f"No answer from /health: {error}")
    if status != 200:
        sys.exit(f"/health answered {status}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
